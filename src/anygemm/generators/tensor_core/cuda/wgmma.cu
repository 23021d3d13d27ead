// A persistent, warp-specialised matrix product for Hopper. wgmma.py sets its parameters.
//
// A thread block computes TILE_M x TILE_N tiles of the result, one after another. One step of the loop over K covers
// 128 bytes of each line, where a line is a row of A or a column of B.
//
//     producer warp for A --TMA--+     a ring of stages in       +--wgmma--> consumer warpgroup 0: rows 0 to 63
//                                +-->  shared memory, each    ---+--wgmma--> consumer warpgroup 1: rows 64 to 127
//     producer warp for B --TMA--+     one step of A and B       +--wgmma--> consumer warpgroup 2: rows 128 to 191
//
// There are TILE_M / 64 consumer warpgroups, which hold their sums in registers and store them. The producers keep the
// ring full, and run ahead into the next tile while this one is being stored. With ALTERNATE, each of two warpgroups
// instead multiplies all 128 rows of every other tile. The ring is in wgmma_pipeline.cuh, a consumer's step in
// wgmma_sum.cuh, and the stores in wgmma_store.cuh.
//
// The blocks of a cluster either share loads between neighbouring tiles, or divide K between them for a single tile.
// The grid is one cluster along x and y, and its z counts the clusters, so a block finds its place with no division.
//
// A small product lasts a few thousand cycles, and each dependent instruction before the first load adds ten cycles. So
// the producers work out their first tile while the consumers initialise the barriers.

constexpr int BLOCK_THREADS = 32 * (CONSUMER_WARPS + PRODUCER_WARPS);

// The schedule reads the groups' ends from global memory. If those and the experts are SETTLED, the launch ahead of this
// one writes neither, so the experts start to load while it still runs.
constexpr bool WAITS_FOR_ENDS = (GROUPED || GROUP_STEP) && !SETTLED;

// The first steps of an operand, which the whole grid prefetches into L2: each thread asks for one 128-byte cache line.
struct Lookahead {
    const char* base;
    i64 row_stride;
    int rows, row_bytes;
    int line_bits;  // a row has 2^line_bits threads

    DEVICE void prefetch(u32 thread) const {
        const u32 row = thread >> line_bits, byte = thread - (row << line_bits) << 7;
        if (row < rows && byte < row_bytes) asm volatile("prefetch.global.L2 [%0];" ::"l"(base + row * row_stride + byte));
    }
};

struct Arguments {
    // A split product has maps for the high and for the low float16 parts. With ROUNDS_ROWS, B's ratios have a map too.
    TensorMap a[HALVES], b[HALVES + ROUNDS_ROWS];
    ResultMaps out[RESULTS];
#if PARTS > 1
    // The weights lie in several arrays, and no tile spans two. Their map in `a` or `b` is that of the first.
    TensorMap part_maps[PARTS];
    int part_starts[PARTS];  // the first line of each
#endif
    Pipeline pipeline;
    Lookahead lookahead[1 + PARTS];
    Jobs jobs;
    Divisor parts;  // the blocks of a cluster that divide K
    Result result;
#if SPLIT
    Unsplit split;
#elif ROUNDS_ROWS
    View column_scales;
#elif PICKED
    PickedRows picked;
#elif NORMED_ROWS
    RawRows raw;
#endif
};

// This block's position in its cluster, along M, N and K.
DEVICE int rank_down() { return CLUSTER_M > 1 ? blockIdx.x : 0; }
DEVICE int rank_across() { return CLUSTER_N > 1 ? blockIdx.y : 0; }
DEVICE int rank_along_k() { return DIVIDES_K ? blockIdx.x : 0; }

DEVICE Schedule schedule_of_block() {
    return {int(blockIdx.z), int(gridDim.z), rank_along_k(), rank_down() * TILE_M, rank_across() * TILE_N};
}

// Bit masks of the cluster's blocks that need the same tile of A, or of B, as this block. A block's bit is its rank in
// the cluster, rank_down() + CLUSTER_M * rank_across().
constexpr u32 FIRST_COLUMN = (1 << CLUSTER_M) - 1, FIRST_ROW = ((1 << CLUSTER_M * CLUSTER_N) - 1) / FIRST_COLUMN;
DEVICE u32 sharers_of_a() { return FIRST_ROW << rank_down(); }
DEVICE u32 sharers_of_b() { return FIRST_COLUMN << rank_across() * CLUSTER_M; }

// No warp may touch an mbarrier, its own block's or a neighbour's, before the mbarrier is initialised. So every warp
// calls announce_barriers when it has done its share of that, if any, and await_barriers before it first uses one.
DEVICE void announce_barriers() {
    if (SHARES_LOADS) arrive_at_cluster();
}

DEVICE void await_barriers() { SHARES_LOADS ? wait_for_cluster() : __syncthreads(); }

// A producer warp's loop, which loads one operand's tiles. The blocks that need the same tile each load a part of it,
// and multicast that part to the others. The whole warp runs the loop although one lane issues the copies, because TMA
// takes its arguments from uniform registers. Several warps may gather picked rows, and `warp` numbers them.
template <bool IS_B>
DEVICE void produce(const Arguments& arguments, int warp) {
    constexpr bool GATHERS = PICKED && IS_B == SWAPPED, IS_IN_PARTS = PARTS > 1 && IS_B != SWAPPED;
    using OperandTile = typename Either<IS_B, TileOfB, TileOfA>::Type;
    const TensorMap* maps = IS_B ? arguments.b : arguments.a;
    const Pipeline& pipeline = arguments.pipeline;
    const Feed& feed = IS_B ? pipeline.b : pipeline.a;
    const int shift = (IS_B ? rank_down() : rank_across()) * feed.box_rows;
    const u32 start = STAGES_START + (IS_B ? pipeline.a_bytes : 0) + shift * OperandTile::ROW_BYTES;
    Stage stage{shared_address(shared) + start, u32(pipeline.stage_bytes), pipeline.stages};
    const auto load = [&](u32 target, const TensorMap& map, int4 at) {
        if ((IS_B ? CLUSTER_M : CLUSTER_N) > 1) multicast_box(target, map, at, stage.full, IS_B ? sharers_of_b() : sharers_of_a());
        else if (IS_B ? STREAMS_B : STREAMS_A) stream_box(target, map, at, stage.full);
        else load_box(target, map, at, stage.full);
    };

    Schedule schedule = schedule_of_block();
    Tile tile;
    if (WAITS_FOR_ENDS) wait_for_earlier_launch();
    bool more = schedule.next(arguments.jobs, tile);
    pin(stage.start), pin(stage.full);
    await_barriers();
    if (!SETTLED || IS_B == SWAPPED) wait_for_earlier_launch();
    for (int direction = 1; more; more = schedule.next(arguments.jobs, tile), direction *= pipeline.turn) {
        int line = IS_B ? tile.column : tile.row;
#if PARTS > 1
        if constexpr (IS_IN_PARTS) {
            int part = 0;
#pragma unroll
            for (int next = 1; next < PARTS && !GATE; ++next) part += line >= arguments.part_starts[next];
            maps = arguments.part_maps + part, line -= arguments.part_starts[part];
        }
#endif
        const int4 origin = OperandTile::origin(feed, shift, tile, line);
        int step = tile.first_step + (direction < 0 ? tile.steps - 1 : 0);
        __builtin_assume(GROUPED || tile.steps > 0);
#if PICKED
        const Gatherer<IS_B ? TILE_N : TILE_M, OperandTile::PANEL_BYTES> gatherer(
            arguments.picked, IS_B ? tile.column : tile.row, IS_B ? tile.column_end : tile.row_end, warp);
#endif
#pragma unroll 1
        for (int left = tile.steps; left > 0; --left, step += direction, stage.advance()) {
            barrier_wait(stage.empty(), stage.parity ^ 1);  // passes at once on the first trip round the ring
#if PICKED
            if constexpr (GATHERS) {
                gatherer.load(stage.start, step);
                arrive_after_chunks(stage.full);
                continue;
            }
#endif
            if (!is_leader()) continue;
            // The gate's lines and the up lines come from their own arrays, in turn. See `row_of` in wgmma_store.cuh.
            constexpr int GATED_LOADS = IS_IN_PARTS && GATE ? TILE_M / GATED_LINES : 0;
#pragma unroll
            for (int i = 0; i < GATED_LOADS; ++i) {
                const int4 at = CODED ? origin : make_int4(0, line / 2 + i / 2 * GATED_LINES, 0, 0);
                load(stage.start + i * (feed.landing_bytes / max(GATED_LOADS, 1)), maps[i % 2], OperandTile::box(at, 0, step));
            }
#pragma unroll
            for (int i = 0; !GATED_LOADS && i < HALVES * OperandTile::PANELS; ++i) {
                const int half = i / OperandTile::PANELS, panel = i % OperandTile::PANELS;
                const u32 offset = half * stage.stride / 2 + panel * OperandTile::PANEL_BYTES;
                load(stage.start + offset, maps[half], OperandTile::box(origin, panel, step));
            }
            if constexpr (IS_B && ROUNDS_ROWS) {
                load_box(stage.start - RATIO_BYTES, maps[1], make_int4(tile.column, step, origin.z, origin.w), stage.full);
            }
            barrier_expect(stage.full, feed.landing_bytes);
        }
    }
    if (GATHERS) asm volatile("cp.async.wait_all;" ::: "memory");
    if (PICKED ? GATHERS : IS_B) return;
    if (SETTLED) wait_for_earlier_launch();  // the next launch may count on that one's having ended
    let_next_launch_start();

    // Neighbouring blocks arrive on this block's empty barriers, so it must not exit before their last arrivals.
#pragma unroll 1
    for (int i = 0; SHARES_LOADS && i < pipeline.stages; ++i, stage.advance()) barrier_wait(stage.empty(), stage.parity ^ 1);
}

// Prepares a consumer warp for its first tile: initialises its share of the mbarriers, starts the prefetches, and
// returns its Reader. `first_row` is the first row of the tile that its warpgroup multiplies.
DEVICE Reader set_up(const Arguments& arguments, int first_row, int warp, int lane) {
    const Pipeline& pipeline = arguments.pipeline;
    if (is_leader()) {
        if (DIVIDES_K) barrier_init(Mail::barrier(warp), 1);
#pragma unroll
        for (int stage = 0; stage < MAX_STAGES; stage += CONSUMER_WARPS) {
            if (stage >= 16 && pipeline.stages <= 16) break;
            if (MAX_STAGES % CONSUMER_WARPS && stage + warp >= MAX_STAGES) break;
            barrier_init(full_barrier(stage + warp), FILLS);
            barrier_init(full_barrier(stage + warp) + EMPTY_BARRIERS, RELEASES);
        }
        publish_barriers();
    }
    __syncwarp();
    announce_barriers();

    // L2 is coherent, so it may be filled while the launch ahead of this one is still running.
    const u32 block = (blockIdx.z * gridDim.y + blockIdx.y) * gridDim.x + blockIdx.x;
    const u32 thread = (warp * gridDim.z * gridDim.y * gridDim.x + block) * 32 + lane;
#pragma unroll
    for (int i = 0; i <= PARTS; ++i) arguments.lookahead[i].prefetch(thread);
    if (STORES_BY_TMA && warp < RESULTS && is_leader()) arguments.out[RESULTS > 1 ? warp : 0].prefetch();
#if PARTS > 1
    if (warp < PARTS && is_leader()) prefetch_map(arguments.part_maps[warp]);
#endif

    // A consumer releases a stage to every block that fills it, and each lane signals at most one block, `rank`. A
    // warpgroup's products end together, so one lane of the warpgroup signals each block. If A_IN_REGISTERS, each warp
    // reads A for itself, so one lane of every warp does. A cluster has at most 8 blocks.
    const u32 rank = A_IN_REGISTERS ? lane : 4 * lane + warp % 4;
    const u32 fillers = (sharers_of_a() | sharers_of_b()) << rank_along_k();
    const bool signals = rank < 8 && fillers >> rank & 1;
    const u32 empty = in_block(signals ? rank : 0, full_barrier(0) + EMPTY_BARRIERS);
    const int skipped = CODED ? 0 : first_row * STEP_BYTES;
    const Stage first{descriptor_units(shared + STAGES_START + skipped), u32(pipeline.stage_bytes) / 16, pipeline.stages};
    return {first, u32(pipeline.a_bytes - skipped >> 4), empty - full_barrier(0), signals};
}

#if ALTERNATE
// A consumer warp's loop, for an epilogue that is too long to fit between steps. Each warpgroup takes every other tile,
// whole, and runs its epilogue while the other warpgroup has the tensor cores.
DEVICE void consume(const Arguments& arguments, int warp, int lane) {
    const Jobs& jobs = arguments.jobs;
    Reader reader = set_up(arguments, 0, warp, lane);
    Schedule schedule = schedule_of_block();
    const int group = warp / 4, clusters = schedule.stride;
    Writer writer{arguments.result, arguments.out, jobs.n, warp, lane};
    schedule.job += group * clusters;
    schedule.stride *= 2;
    schedule.is_first = false;
    await_barriers();
    wait_for_earlier_launch();
    Tile tile;
    for (bool waits = group; schedule.next(jobs, tile); waits = true) {
        const int row = min(tile.row + int(threadIdx.x % 128), tile.row_end - 1);
        arguments.result.prefetch<TILE_N>(tile.result_outer, tile.result_inner, row, tile.column, jobs.n);
        writer.start(tile, 16 * (warp % 4));
        if (waits) {
#pragma unroll 1
            for (int step = 0; step < tile.steps; ++step) reader.stage.advance();  // skips the other warpgroup's tile
            await_turn(group);
        }
        Reader::Sums sums;
        pin(sums.totals), pin(sums.lower);
        reader.step(sums, false);
#pragma unroll 1
        for (int step = 1; step < tile.steps; ++step) reader.step(sums, true);
        if (schedule.job - clusters < jobs.count) give_turn(1 - group);  // if the other warpgroup has a tile left
        reader.end_tile(sums);
        pin(sums.lower);
        writer.take(sums.totals, {}, tile, 16 * (warp % 4));
        writer.take(sums.lower, {}, tile, 16 * (warp % 4), 1);
    }
    wait_for_stores<0>();
}
#else
// A consumer warp's loop, which multiplies and stores 16 rows of each tile.
DEVICE void consume(const Arguments& arguments, int warp, int lane) {
    // The next tile is found while the tensor cores work, unless there are no registers to hold it.
    constexpr bool LOOKS_AHEAD = !ROUNDS_ROWS && !(GROUPED && RESIDENT_BLOCKS > 2);
    const Jobs& jobs = arguments.jobs;
    Reader reader = set_up(arguments, warp / 4 * 64, warp, lane);
    Schedule schedule = schedule_of_block();
    Writer writer{arguments.result, arguments.out, jobs.n, warp, lane};
    Tile next;
    if (WAITS_FOR_ENDS) wait_for_earlier_launch();
    bool more = schedule.next(jobs, next);
#if NORMED_ROWS
    Normaliser{arguments.raw}.prefetch();
#endif
    await_barriers();
    wait_for_earlier_launch();
#if NORMED_ROWS
    Normaliser{arguments.raw}.run();
#endif
    while (more) {
        const Tile tile = next;
        reader.normed = descriptor_units(shared + NORMED_START) + tile.first_step * DEPTHS * NormedTile::PANEL_BYTES / 16;
        writer.start(tile, 16 * warp);
        if (const int row = tile.row + 16 * warp + lane; lane < 16 && row < tile.row_end) {
            if (!GROUPS_ACROSS && !SQUARES) arguments.result.prefetch<TILE_N>(tile.result_outer, tile.result_inner, row, tile.column, jobs.n);
        }
        Reader::Sums sums;
#pragma unroll
        for (int i = 0; (GROUPED || PARTIAL_N) && i < SUMS; ++i) sums.totals[i] = 0;
#if ROUNDS_ROWS
        Reader::find_ratios(sums, arguments.column_scales, tile, jobs.n);
#endif
        // A warpgroup has nothing to multiply in the extra group, or if its rows lie past the end of a group.
        if (GROUPED && (tile.steps == 0 || (!SWAPPED && tile.row + warp / 4 * 64 >= tile.row_end))) {
#pragma unroll 1
            for (int step = 0; step < tile.steps; ++step) reader.skip(warp / 4);
            if (LOOKS_AHEAD) more = schedule.next(jobs, next);
        } else {
            pin(sums.totals);
            reader.step(sums, false);
            if (LOOKS_AHEAD) more = schedule.next(jobs, next);
            // The steps run in stretches. Between two of them, the warp stores a patch held over from the last tile.
#pragma unroll 1
            for (int step = 1;; writer.resume()) {
#pragma unroll 1
                for (const int due = writer.due(tile.steps); step < due; ++step) reader.step(sums, true);
                if (!HELD_PATCHES || !writer.waiting) break;
            }
            reader.end_tile(sums);
        }
#if SPLIT
        if (tile.steps > 0) unsplit(sums.totals, arguments.split, tile, jobs.n, warp, lane);
#elif ROUNDS_ROWS
        Reader::scale_columns(sums, arguments.column_scales, tile, jobs.n);
#elif SQUARES
        Reader::store_squares(sums, arguments.result.operand0, tile.column, jobs.n);
#endif
        writer.take(sums.totals, {arguments.parts, rank_along_k(), warp, lane}, tile, 16 * warp);
        if (!LOOKS_AHEAD) more = schedule.next(jobs, next);
        // After the last tile there are no steps to hide the held patches behind, so they are stored at once.
#pragma unroll 1
        while (HELD_PATCHES && writer.waiting && !more) writer.resume();
    }
    wait_for_stores<0>();
}
#endif

extern "C" __global__ void __launch_bounds__(BLOCK_THREADS, RESIDENT_BLOCKS)
#if CLUSTER_M * CLUSTER_N > 1
__cluster_dims__(CLUSTER_M, CLUSTER_N, 1)
#endif
wgmma(const __grid_constant__ Arguments arguments) {
    // The shuffle lets the compiler see that `warp` is the same in all lanes.
    const int warp = __shfl_sync(~0u, threadIdx.x / 32, 0), lane = threadIdx.x % 32;
    // For large tiles the producers are a whole warpgroup, so that setmaxnreg can hand its registers to the consumers.
    // The last two producer warps then load nothing, unless there are rows to gather. Normalised rows need no producer.
    if (warp >= CONSUMER_WARPS) {
        if (is_leader()) prefetch_map(warp % 2 ? arguments.b[0] : arguments.a[0]);
        announce_barriers();
        if constexpr (PRODUCER_WARPS == 4) asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(PRODUCER_REGISTERS));
        const int producer = warp - CONSUMER_WARPS, gatherer = max(producer - 1, 0);
        if (NORMED_ROWS ? producer > 0 : PRODUCER_WARPS == 4 && !PICKED && producer > 1) await_barriers();
        else if (producer > 1 ? SWAPPED : producer) produce<true>(arguments, gatherer);
        else produce<false>(arguments, gatherer);
        __syncwarp();
        if (DIVIDES_K) meet_cluster();  // matches the consumers' cluster barrier in Mail::exchange
    } else {
        if constexpr (PRODUCER_WARPS == 4) asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(CONSUMER_REGISTERS));
        consume(arguments, warp, lane);
    }
}
