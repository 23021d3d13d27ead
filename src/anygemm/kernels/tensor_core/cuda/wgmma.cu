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
    if (!pipeline.late) let_next_launch_start();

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
    for (; more; more = schedule.next(arguments.jobs, tile)) {
#pragma unroll 1
        for (int step = tile.first_step; step < tile.first_step + tile.steps; ++step, stage.advance(pipeline)) {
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

// A consumer warp's end of the pipeline.
struct Reader {
    int a_offset;
    u32 empty_barriers;  // of the block that this lane signals
    bool signals;
    Stage stage;

    DEVICE void release(int index) const {
        if (signals) barrier_arrive(empty_barriers + 8 * index);
    }

    // Sums a tile. `meanwhile` is other work, to be done while products run.
    template <class Work>
    DEVICE void sum(Sum (&sums)[SUMS], int steps, const Pipeline& pipeline, Work meanwhile) {
        if (GROUPED || PARTIAL_N) {
#pragma unroll
            for (Sum& sum : sums) sum = 0;
        }
        if (GROUPED && steps == 0) return meanwhile();
        __builtin_assume(steps > 0);
#if !PARTIAL_N
        int previous = 0;
        pin(sums);
#pragma unroll 1
        for (int step = 0; step < steps; ++step, stage.advance(pipeline)) {
            const u32 start = stage.start(pipeline);
            barrier_wait(stage.full(), stage.parity);
            begin_products();
            multiply_stage(sums, start + a_offset, start + pipeline.a_bytes, step > 0);
            commit_products();
            if (step == 0) meanwhile();
            wait_for_products<1>();
            if (step > 0) release(previous);
            previous = stage.index;
        }
        wait_for_products<0>();
        pin(sums);
        release(previous);
#else
        // Tensor cores truncate their sums, and keep few bits of float8's. So each step's sums start from zero and
        // are added up in ordinary registers, PARTIAL_N columns at a time, while the other warpgroup multiplies.
        f32 partial[PARTIAL_N / 2], cross[PARTIAL_N / 2];
#pragma unroll 1
        for (int step = 0; step < steps; ++step, stage.advance(pipeline)) {
            const u32 a = stage.start(pipeline) + a_offset, b = stage.start(pipeline) + pipeline.a_bytes;
            barrier_wait(stage.full(), stage.parity);
#pragma unroll
            for (int column = 0; column < TILE_N; column += PARTIAL_N) {
                pin(partial);
                begin_products();
                multiply_stage(partial, a, b + column * STEP_BYTES, false);
                commit_products();
                if constexpr (SPLIT) {  // the cross terms count 2^-11 as much, so their truncation does no harm
                    multiply_stage(cross, a + pipeline.half_bytes(), b, step > 0);
                    multiply_stage(cross, a, b + pipeline.half_bytes(), true);
                    commit_products();
                }
                wait_for_products<SPLIT>();
                pin(partial);
                if (!SPLIT && column + PARTIAL_N == TILE_N) release(stage.index);
#pragma unroll
                for (int i = 0; i < PARTIAL_N / 2; ++i) sums[column / 2 + i] += partial[i];
            }
            if constexpr (SPLIT) {
                pin(sums);
                wait_for_products<0>();
                pin(cross);
                release(stage.index);
            }
        }
#pragma unroll
        for (int i = 0; SPLIT && i < SUMS; ++i) sums[i] += cross[i] * 0x1p-11f;
        meanwhile();
#endif
    }
};

DEVICE void consume(const Arguments& arguments, Schedule schedule, const Seat& seat, int warp, int lane) {
    const Jobs& jobs = arguments.jobs;
    const int sharers = arguments.pipeline.sharers();
    Reader reader{warp / 4 * 64 * STEP_BYTES, in_block(sharers > 1 ? lane & sharers - 1 : seat.rank, Stage().empty()), lane < sharers};
    Writer writer{warp, lane};
    Tile next;
    if (GROUPED) wait_for_earlier_launch();
    bool more = schedule.next(jobs, next);
    wait_for_earlier_launch();
    while (more) {
        const Tile tile = next;
        const int row = tile.row + 16 * warp;
        if (lane < 16 && row + lane < tile.row_end) {
            arguments.result.prefetch(tile.result_outer, tile.result_inner, row + lane, tile.column, min(tile.column + TILE_N, jobs.n));
        }
        Sum sums[SUMS];
        reader.sum(sums, tile.steps, arguments.pipeline, [&] { more = schedule.next(jobs, next); });
#if SPLIT
        unsplit(sums, arguments.split, tile, jobs.n, warp, lane);
#endif
        writer.store(sums, {arguments.parts, seat.rank, warp, lane}, tile, jobs.n, arguments.result, arguments.out);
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
