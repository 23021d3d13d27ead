// A persistent, warp-specialised product for Hopper.
//
// A block computes TILE_M x TILE_N tiles, one after another. One producer warp keeps the ring of stages full with
// TMA, and runs ahead into the next tile while this one is being stored. Each consumer warpgroup multiplies 64 rows.
// (With ALTERNATE, each multiplies all 128 rows of every other tile.)
// The blocks of a cluster either share loads between neighbouring tiles, or divide K between them for a single tile.

constexpr int BLOCK_THREADS = 32 * (CONSUMER_WARPS + PRODUCER_WARPS);

struct Arguments {
    TensorMap a, b, out;
#if SPLIT
    Unsplit split;
#endif
    Jobs jobs;
    Pipeline pipeline;
    Divisor parts, ranks_down;
    Result result;
};

// Where this block stands in its cluster.
struct Seat {
    int rank, down, across;
};

// Loads this block's part of one operand's tiles.
template <class OperandTile>
struct Loader {
    const Feed& feed;
    int part;
    u16 sharers;  // a mask of ranks
    int offset;  // of the tile in a stage
    int part_offset = offset + part * feed.box_rows * OperandTile::ROW_BYTES;
    int4 origin;

    DEVICE void aim(const Tile& tile, int line) { origin = OperandTile::origin(feed, part, tile, line); }

    DEVICE void warm(const TensorMap& map, int step) const {
#pragma unroll
        for (int panel = 0; panel < OperandTile::PANELS; ++panel) {
            prefetch_box(map, OperandTile::box(origin, panel, step));
        }
    }

    template <bool PLAIN>
    DEVICE void load(const TensorMap& map, int step, u32 stage, u32 barrier) const {
#pragma unroll
        for (int panel = 0; panel < OperandTile::PANELS; ++panel) {
            const u32 target = stage + part_offset + panel * OperandTile::PANEL_BYTES;
            const int4 at = OperandTile::box(origin, panel, step);
            if (!PLAIN && feed.sharers > 1) multicast_box(target, map, at, barrier, sharers);
            else if (!PLAIN && feed.streams) stream_box(target, map, at, barrier);
            else load_box(target, map, at, barrier);
        }
    }
};

// Small tiles are only as fast as this loop, so it has a PLAIN form, with no branches for multicast or streaming.
template <bool PLAIN>
DEVICE void load_tile(const Arguments& arguments, const Loader<TileOfA>& a, const Loader<TileOfB>& b, const Tile& tile,
                      int direction, Stage& stage) {
    int step = tile.first_step + (direction < 0 ? tile.steps - 1 : 0);
#pragma unroll 1
    for (int left = tile.steps; left > 0; --left, step += direction, stage.advance()) {
        barrier_wait(stage.empty(), stage.parity ^ 1);  // passes at once on the first lap
        if (!is_leader()) continue;
        barrier_expect(stage.full, CODED ? arguments.pipeline.landing_bytes : stage.stride);
        a.load<PLAIN>(arguments.a, step, stage.start, stage.full);
        b.load<PLAIN>(arguments.b, step, stage.start, stage.full);
#if SPLIT
        a.load<PLAIN>(arguments.split.a_low, step, stage.start + stage.stride / 2, stage.full);
        b.load<PLAIN>(arguments.split.b_low, step, stage.start + stage.stride / 2, stage.full);
#endif
    }
}

// The whole warp runs this, though one lane issues the copies: TMA takes its arguments from uniform registers.
DEVICE void produce(const Arguments& arguments, Schedule schedule, const Seat& seat) {
    const Pipeline& pipeline = arguments.pipeline;
    const int ranks_down = pipeline.b.sharers, whole_cluster = (1 << pipeline.sharers()) - 1;
    const int top_ranks = (ranks_down == 1 ? 0xff : ranks_down == 2 ? 0x55 : 0x11) & whole_cluster;
    Loader<TileOfA> a{pipeline.a, seat.across, u16(top_ranks << seat.down), 0};
    Loader<TileOfB> b{pipeline.b, seat.down, u16((1 << ranks_down) - 1 << seat.across * ranks_down), pipeline.a_bytes};
    Tile tile;
    if (GROUPED) wait_for_earlier_launch();
    bool more = schedule.next(arguments.jobs, tile);

    // L2 is coherent, so it may be warmed while the launch ahead of this one is still running.
#pragma unroll 1
    for (int i = 0; more && i < min(tile.steps, pipeline.warm_steps); ++i) {
        a.aim(tile, tile.row), b.aim(tile, tile.column);
        if (is_leader()) a.warm(arguments.a, tile.first_step + i), b.warm(arguments.b, tile.first_step + i);
    }
    wait_for_earlier_launch();

    Stage stage{shared_address(shared) + STAGES_START, u32(HALVES * pipeline.half_bytes()),
                full_barrier(pipeline.stages - 1)};
    const bool is_plain = pipeline.sharers() == 1 && !pipeline.a.streams && !pipeline.b.streams;
    for (int direction = 1; more; more = schedule.next(arguments.jobs, tile), direction *= pipeline.turn) {
        a.aim(tile, tile.row), b.aim(tile, tile.column);
        if (is_plain) load_tile<true>(arguments, a, b, tile, direction, stage);
        else load_tile<false>(arguments, a, b, tile, direction, stage);
    }
    let_next_launch_start();

    // The block must outlive the last signals from its neighbours.
#pragma unroll 1
    for (int i = 0; pipeline.sharers() > 1 && i < pipeline.stages; ++i, stage.advance()) {
        barrier_wait(stage.empty(), stage.parity ^ 1);
    }
}

DEVICE Reader reader_of(const Pipeline& pipeline, const Seat& seat, int first_row, int lane) {
    const int sharers = pipeline.sharers(), skipped = CODED ? 0 : first_row * STEP_BYTES;
    const u32 empty = in_block(sharers > 1 ? lane & sharers - 1 : seat.rank, full_barrier(0) + EMPTY_BARRIERS);
    const Stage first{descriptor_units(shared + STAGES_START + skipped), u32(HALVES * pipeline.half_bytes() / 16),
                      full_barrier(pipeline.stages - 1)};
    return {first, u32((pipeline.a_bytes - skipped) / 16), empty - full_barrier(0), lane < sharers};
}

#if ALTERNATE
// For an epilogue too long to fit between steps. Each warpgroup takes every other tile, whole, and finishes it while
// the other has the tensor cores.
DEVICE void consume(const Arguments& arguments, Schedule schedule, const Seat& seat, int warp, int lane) {
    const Jobs& jobs = arguments.jobs;
    const int group = warp / 4, clusters = schedule.stride;
    Reader reader = reader_of(arguments.pipeline, seat, 0, lane);
    Writer writer{arguments.result, arguments.out, jobs.n, warp, lane};
    schedule.job += group * clusters;
    schedule.stride *= 2;
    wait_for_earlier_launch();
    Tile tile;
    for (bool waits = group; schedule.next(jobs, tile); waits = true) {
        const int row = min(tile.row + int(threadIdx.x % 128), tile.row_end - 1);
        arguments.result.prefetch<TILE_N>(tile.result_outer, tile.result_inner, row, tile.column, jobs.n);
        if (waits) {
#pragma unroll 1
            for (int step = 0; step < tile.steps; ++step) reader.stage.advance();  // past the other's tile
            await_turn(group);
        }
        Reader::Sums sums;
        pin(sums.totals), pin(sums.lower);
        reader.step(sums, false);
#pragma unroll 1
        for (int step = 1; step < tile.steps; ++step) reader.step(sums, true);
        if (schedule.job - clusters < jobs.count) give_turn(1 - group);
        reader.end_tile(sums);
        pin(sums.lower);
        writer.take(sums.totals, {}, tile, 16 * (warp % 4));
        writer.take(sums.lower, {}, tile, 16 * (warp % 4) + 64);
    }
    wait_for_stores<0>();
}
#else
DEVICE void consume(const Arguments& arguments, Schedule schedule, const Seat& seat, int warp, int lane) {
    const Jobs& jobs = arguments.jobs;
    Reader reader = reader_of(arguments.pipeline, seat, warp / 4 * 64, lane);
    Writer writer{arguments.result, arguments.out, jobs.n, warp, lane};
    Tile next;
    if (GROUPED) wait_for_earlier_launch();
    bool more = schedule.next(jobs, next);
    wait_for_earlier_launch();
    while (more) {
        const Tile tile = next;
        if (const int row = tile.row + 16 * warp + lane; lane < 16 && row < tile.row_end) {
            arguments.result.prefetch<TILE_N>(tile.result_outer, tile.result_inner, row, tile.column, jobs.n);
        }
        Reader::Sums sums;
#pragma unroll
        for (int i = 0; (GROUPED || PARTIAL_N) && i < SUMS; ++i) sums.totals[i] = 0;
        if (GROUPED && tile.steps == 0) {
            more = schedule.next(jobs, next);
        } else {
            pin(sums.totals);
            reader.step(sums, false);
            more = schedule.next(jobs, next);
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
#endif
        writer.take(sums.totals, {arguments.parts, seat.rank, warp, lane}, tile, 16 * warp);
#pragma unroll 1
        while (HELD_PATCHES && writer.waiting && !more) writer.resume();
    }
    wait_for_stores<0>();
}
#endif

extern "C" __global__ void __launch_bounds__(BLOCK_THREADS, RESIDENT_BLOCKS)
wgmma(const __grid_constant__ Arguments arguments) {
    const int warp = __shfl_sync(~0u, threadIdx.x / 32, 0), lane = threadIdx.x % 32;
    const Pipeline& pipeline = arguments.pipeline;
    if (is_leader()) {
        if (warp < 2 + STORES_BY_TMA) prefetch_map((&arguments.a)[warp]);
        if (MAY_DIVIDE_K) barrier_init(Mail::barrier(warp), 1);
#pragma unroll 1
        for (int stage = warp; stage < pipeline.stages; stage += BLOCK_THREADS / 32) {
            barrier_init(full_barrier(stage), 1);
            barrier_init(full_barrier(stage) + EMPTY_BARRIERS, (ALTERNATE ? 4 : CONSUMER_WARPS) * pipeline.sharers());
        }
        publish_barriers();
    }
    __syncthreads();
    if (pipeline.sharers() > 1) meet_cluster();

    const bool divides_k = MAY_DIVIDE_K && arguments.jobs.parts > 1;
    Seat seat{rank_in_cluster()};
    seat.across = divides_k ? 0 : seat.rank;
    seat.down = arguments.ranks_down.peel(seat.across);
    const Schedule schedule{cluster_index(), cluster_count(), divides_k ? seat.rank : 0,
                            seat.down * TILE_M, seat.across * TILE_N};

    // For large tiles the producer brings a whole warpgroup, so that it can hand its registers to the consumers.
    if (warp >= CONSUMER_WARPS) {
        if constexpr (PRODUCER_WARPS > 1) asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(PRODUCER_REGISTERS));
        if (warp == CONSUMER_WARPS) produce(arguments, schedule, seat);
        __syncwarp();
        if (divides_k) meet_cluster();  // in Mail::exchange
    } else {
        if constexpr (PRODUCER_WARPS > 1) asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(CONSUMER_REGISTERS));
        consume(arguments, schedule, seat, warp, lane);
    }
}
