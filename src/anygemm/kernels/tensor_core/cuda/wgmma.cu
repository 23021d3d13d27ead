// A persistent, warp-specialised product for Hopper.
//
// A block computes TILE_M x TILE_N tiles, one after another. One producer thread keeps the ring of stages full with
// TMA, and runs ahead into the next tile while this one is being stored. Each consumer warpgroup multiplies 64 rows.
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

DEVICE void produce(const Arguments& arguments, Schedule schedule, const Seat& seat) {
    const Pipeline& pipeline = arguments.pipeline;
    const int ranks_down = pipeline.b.sharers;
    const u16 a_mask = (ranks_down == 1 ? 0xff : ranks_down == 2 ? 0x55 : 0x11) << seat.down & (1 << pipeline.sharers()) - 1;
    const u16 b_mask = (1 << ranks_down) - 1 << seat.across * ranks_down;
    Tile tile;
    if (GROUPED) wait_for_earlier_launch();
    bool more = schedule.next(arguments.jobs, tile);

    // L2 is coherent, so it may be warmed while the launch ahead of this one is still running.
    for (int step = tile.first_step; more && step < tile.first_step + min(tile.steps, pipeline.warm_steps); ++step) {
        TileOfA::for_boxes(pipeline.a, seat.across, tile, tile.row, step, [&](int, int4 at) { prefetch_box(arguments.a, at); });
        TileOfB::for_boxes(pipeline.b, seat.down, tile, tile.column, step, [&](int, int4 at) { prefetch_box(arguments.b, at); });
    }
    wait_for_earlier_launch();

    Stage stage;
    const auto load = [&](const TensorMap& a, const TensorMap& b, int step, u32 start) {
        TileOfA::for_boxes(pipeline.a, seat.across, tile, tile.row, step, [&](int offset, int4 at) {
            if (pipeline.a.sharers == 1) load_box(start + offset, a, at, stage.full());
            else multicast_box(start + offset, a, at, stage.full(), a_mask);
        });
        TileOfB::for_boxes(pipeline.b, seat.down, tile, tile.column, step, [&](int offset, int4 at) {
            if (pipeline.b.sharers == 1) load_box(start + pipeline.a_bytes + offset, b, at, stage.full());
            else multicast_box(start + pipeline.a_bytes + offset, b, at, stage.full(), b_mask);
        });
    };
    for (int backwards = 0; more; more = schedule.next(arguments.jobs, tile), backwards ^= pipeline.turns_back) {
#pragma unroll 1
        for (int i = 0; i < tile.steps; ++i, stage.advance(pipeline)) {
            const int step = tile.first_step + (backwards ? tile.steps - 1 - i : i);
            barrier_wait(stage.empty(), stage.parity ^ 1);  // passes at once on the first lap
            barrier_expect(stage.full(), HALVES * pipeline.half_bytes());
            load(arguments.a, arguments.b, step, stage.start(pipeline));
#if SPLIT
            load(arguments.split.a_low, arguments.split.b_low, step, stage.start(pipeline) + pipeline.half_bytes());
#endif
        }
    }
    let_next_launch_start();

    // The block must outlive the last signals from its neighbours.
    for (int i = 0; pipeline.sharers() > 1 && i < pipeline.stages; ++i, stage.advance(pipeline)) {
        barrier_wait(stage.empty(), stage.parity ^ 1);
    }
}

DEVICE void consume(const Arguments& arguments, Schedule schedule, const Seat& seat, int warp, int lane) {
    const Jobs& jobs = arguments.jobs;
    const int sharers = arguments.pipeline.sharers();
    Reader reader{warp / 4 * 64 * STEP_BYTES, in_block(sharers > 1 ? lane & sharers - 1 : seat.rank, Stage().empty()), lane < sharers};
    Writer writer{arguments.result, arguments.out, jobs.n, warp, lane};
    Tile next;
    if (GROUPED) wait_for_earlier_launch();
    bool more = schedule.next(jobs, next);
    wait_for_earlier_launch();
    while (more) {
        const Tile tile = next;
        const int row = tile.row + 16 * warp;
        if (lane < 16 && row + lane < tile.row_end) {
            arguments.result.prefetch<TILE_N>(tile.result_outer, tile.result_inner, row + lane, tile.column, jobs.n);
        }
        Sum sums[SUMS];
#pragma unroll
        for (int i = 0; (GROUPED || PARTIAL_N) && i < SUMS; ++i) sums[i] = 0;
        if (GROUPED && tile.steps == 0) {
            more = schedule.next(jobs, next);
        } else {
            __builtin_assume(tile.steps > 0);
            reader.sum(sums, tile.steps, arguments.pipeline, [&](int step) {
                if (step == 0) more = schedule.next(jobs, next);
                if (writer.waiting && writer.is_due(tile.steps - step, tile.steps)) writer.resume();
            });
        }
#if SPLIT
        unsplit(sums, arguments.split, tile, jobs.n, warp, lane);
#endif
        writer.take(sums, {arguments.parts, seat.rank, warp, lane}, tile);
#pragma unroll 1
        while (HELD_PATCHES && writer.waiting > (more ? next.steps : 0)) writer.resume();
    }
    wait_for_stores<0>();
}

extern "C" __global__ void __launch_bounds__(BLOCK_THREADS, RESIDENT_BLOCKS)
wgmma(const __grid_constant__ Arguments arguments) {
    const int warp = __shfl_sync(~0u, threadIdx.x / 32, 0), lane = threadIdx.x % 32;
    const Pipeline& pipeline = arguments.pipeline;
    if (is_leader()) {
        if (warp < 2 + STORES_BY_TMA) prefetch_map((&arguments.a)[warp]);
        if (MAY_DIVIDE_K) barrier_init(Mail::barrier(warp), 1);
#pragma unroll 1
        for (Stage stage{warp}; stage.index < pipeline.stages; stage.index += BLOCK_THREADS / 32) {
            barrier_init(stage.full(), 1);
            barrier_init(stage.empty(), CONSUMER_WARPS * pipeline.sharers());
        }
        publish_barriers();
    }
    __syncthreads();
    if (pipeline.sharers() > 1) meet_cluster();

    const bool divides_k = MAY_DIVIDE_K && arguments.jobs.parts > 1;
    Seat seat{rank_in_cluster()};
    seat.across = divides_k ? 0 : seat.rank;
    seat.down = arguments.ranks_down.peel(seat.across);
    const Schedule schedule{cluster_index(), cluster_count(), divides_k ? seat.rank : 0, seat.down * TILE_M, seat.across * TILE_N};

    // For large tiles the producer brings a whole warpgroup, so that it can hand its registers to the consumers.
    if (warp >= CONSUMER_WARPS) {
        if constexpr (PRODUCER_WARPS > 1) asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(PRODUCER_REGISTERS));
        if (warp == CONSUMER_WARPS && is_leader()) produce(arguments, schedule, seat);
        __syncwarp();
        if (divides_k) meet_cluster();  // in Mail::exchange
    } else {
        if constexpr (PRODUCER_WARPS > 1) asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(CONSUMER_REGISTERS));
        consume(arguments, schedule, seat, warp, lane);
    }
}
