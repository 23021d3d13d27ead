// A consumer warp's end of the pipeline: the loop over K, in the form that the types need.

#if !A_IN_REGISTERS
// Starts the products of one stage.
template <int COUNT>
DEVICE void multiply_stage(Sum (&sums)[COUNT], u32 a, u32 b, bool accumulate) {
    const u64 a_start = TileOfA::descriptor(a), b_start = TileOfB::descriptor(b);
#pragma unroll
    for (int k = 0; k < STEP_BYTES / 32; ++k) {
        multiply(sums, a_start + k * TileOfA::NEXT_K, b_start + k * TileOfB::NEXT_K, accumulate || k > 0);
    }
}
#endif

struct Reader {
    int a_offset;  // of this warpgroup's rows in a stage
    u32 empty_barriers;  // of the block that this lane signals
    bool signals;
    Stage stage;

    DEVICE void release(int index) const {
        if (signals) barrier_arrive(empty_barriers + 8 * index);
    }

    // Each form sums one tile, and calls meanwhile(step) once a step, for other work to be done while products run.
#if PARTIAL_N
    // Tensor cores truncate their sums, and keep few bits of float8's. So each step's sums start from zero and are
    // added up in ordinary registers, PARTIAL_N columns at a time, while the other warpgroup multiplies.
    template <class Meanwhile>
    DEVICE void sum(f32 (&sums)[SUMS], int steps, const Pipeline& pipeline, Meanwhile meanwhile) {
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
            meanwhile(step);
        }
#pragma unroll
        for (int i = 0; SPLIT && i < SUMS; ++i) sums[i] += cross[i] * 0x1p-11f;
    }
#elif A_IN_REGISTERS
    // wgmma transposes only 16-bit types, so a tf32 A with contiguous columns goes through registers. They are busy
    // until the products end, and the other warpgroup multiplies while they are refilled.
    template <class Meanwhile>
    DEVICE void sum(f32 (&sums)[SUMS], int steps, const Pipeline& pipeline, Meanwhile meanwhile) {
        const int lane = threadIdx.x % 32, line = threadIdx.x / 32 * 16 + lane / 4;
        pin(sums);
#pragma unroll 1
        for (int step = 0; step < steps; ++step, stage.advance(pipeline)) {
            const u32 start = stage.start(pipeline);
            const char* panel = shared + (start - shared_address(shared)) + line / 32 * TileOfA::PANEL_BYTES;
            barrier_wait(stage.full(), stage.parity);
            i32 a[16];
#pragma unroll
            for (int i = 0; i < 16; ++i) {
                const int k = i / 2 * 4 + lane % 4;
                a[i] = *(const i32*)(panel + 128 * k + (4 * (line % 32 + i % 2 * 8) ^ 16 * (k % 8)));
            }
            pin(a);
            begin_products();
#pragma unroll
            for (int k = 0; k < 4; ++k) {
                multiply(sums, a + 4 * k, TileOfB::descriptor(start + pipeline.a_bytes) + k * TileOfB::NEXT_K, step + k > 0);
            }
            commit_products();
            meanwhile(step);
            wait_for_products<0>();
            release(stage.index);
        }
        pin(sums);
    }
#else
    // One step's products are always queued behind another's.
    template <class Meanwhile>
    DEVICE void sum(Sum (&sums)[SUMS], int steps, const Pipeline& pipeline, Meanwhile meanwhile) {
        int previous = 0;
        pin(sums);
#pragma unroll 1
        for (int step = 0; step < steps; ++step, stage.advance(pipeline)) {
            const u32 start = stage.start(pipeline);
            barrier_wait(stage.full(), stage.parity);
            begin_products();
            multiply_stage(sums, start + a_offset, start + pipeline.a_bytes, step > 0);
            commit_products();
            wait_for_products<1>();
            if (step > 0) release(previous);
            previous = stage.index;
            meanwhile(step);
        }
        wait_for_products<0>();
        pin(sums);
        release(previous);
    }
#endif
};
