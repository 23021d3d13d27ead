// A consumer warp's side of the ring of stages. Reader::step multiplies one stage, and has five versions:
//
//     ROUNDS_ROWS       A is float8 weights and B is rounded to float8, each with a scale for each line and step
//     PARTIAL_N         float8 and split products, which sum each step from zero and add it to the totals
//     CODED             A is quantised weights, which the warps decode into registers
//     A_IN_REGISTERS    a tf32 A with contiguous columns, which the warps transpose into registers
//     otherwise         wgmma reads both operands from shared memory
//
// `accumulate` is false for a tile's first step, and `end_tile` follows its last. Addresses of tiles in shared memory
// are in the descriptors' units of 16 bytes.

#if !A_IN_REGISTERS
// Starts the four wgmma instructions that multiply one stage.
template <int COUNT>
DEVICE void multiply_stage(Sum (&sums)[COUNT], u32 a, u32 b, bool accumulate) {
    const u64 a_start = TileOfA::descriptor(a), b_start = ReadB::descriptor(b);
#pragma unroll
    for (int k = 0; k < STEP_BYTES / 32; ++k) {
        multiply(sums, a_start + k * TileOfA::NEXT_K, b_start + k * ReadB::NEXT_K, accumulate || k > 0);
    }
}
#endif

struct Reader {
    Stage stage;  // its `start` is the address of this warpgroup's rows of A
    u32 to_b;  // the offset from there to the tile of B
    u32 to_empty;  // the offset from a full barrier to its empty barrier in the block that this lane signals
    bool signals;  // whether this lane signals any block
    u32 normed;  // with NORMED_ROWS, the address of the next step's part of them

    // Returns the address of this step's B. Each step calls this once.
    DEVICE u32 next_b() {
        constexpr u32 STEP_UNITS = DEPTHS * NormedTile::PANEL_BYTES / 16;
        return NORMED_ROWS ? (normed += STEP_UNITS) - STEP_UNITS : stage.start + to_b;
    }

    DEVICE void await_stage() const {
        barrier_wait(stage.full, stage.parity);
        if (PICKED) publish_shared();  // wgmma reads through the same proxy as TMA, and gathered rows come by another
    }

    // Tells the producers that the stage with this full barrier may be filled again.
    DEVICE void release(u32 full) const {
        if (signals) barrier_arrive(full + to_empty);
    }

    // Passes over a stage. The warpgroup's warps meet first, because one of them may release it for all.
    DEVICE void skip(int warpgroup) {
        barrier_wait(stage.full, stage.parity);
        meet_warpgroup(warpgroup);
        release(stage.full);
        stage.advance();
    }

#if ROUNDS_ROWS
    // As with any float8, each step's sums start from zero. They are multiplied by the weights' scales as they are
    // added to the totals. A quad of the weights is already one of wgmma's registers, as round.cu orders B to match.
    //
    // A lane holds many columns, and applying a scale to each in every step would take a third of the time. So their
    // scales are applied once, by `scale_columns`, and a step applies round.cu's ratios only where some are not 1.
    struct Sums {
        f32 totals[SUMS], partial[PARTIAL_N / 2];
        f32 line_scales[2];
        u32 has_ratios;  // a bit for each 8 columns
    };

    u32 previous;  // the full barrier of the stage whose last columns are still being multiplied
    u32 previous_b;  // that stage's tile of B, ahead of which its ratios lie

    // A step leaves its last columns for the next step to add up, while that one loads its weights.
    DEVICE void step(Sums& sums, bool accumulate) {
        const int lane = threadIdx.x % 32;
        const char* block = shared + 16 * (stage.start - descriptor_units(shared)) + threadIdx.x / 32 * BLOCK_BYTES;
        await_stage();
        if (accumulate) await_columns(sums, TILE_N - PARTIAL_N);
        i32 a[16];
#pragma unroll
        for (int i = 0; i < 16; ++i) a[i] = quad_of(block, i / 2, lane / 4 + i % 2 * 8, lane % 4);
        if (accumulate) add_columns(sums, TILE_N - PARTIAL_N);
        pin(a);
        previous = stage.full, previous_b = stage.start + to_b;
#pragma unroll
        for (int column = 0; column < TILE_N; column += PARTIAL_N) {
            const u64 b = TileOfB::descriptor(stage.start + to_b + column * STEP_BYTES / 16);
            if (column) await_columns(sums, column - PARTIAL_N), add_columns(sums, column - PARTIAL_N);
            pin(sums.partial);
            begin_products();
#pragma unroll
            for (int k = 0; k < 4; ++k) multiply(sums.partial, a + 4 * k, b + k * TileOfB::NEXT_K, k > 0);
            commit_products();
            const Factor* factors = (const Factor*)(block + SCALES_AT) + lane / 4;
            if (!column) sums.line_scales[0] = factor_from(factors[0]), sums.line_scales[1] = factor_from(factors[8]);
        }
        stage.advance();
    }

    // Waits for the partial sums of the columns from `column` on, and applies any ratios, to 32 columns at a time.
    DEVICE void await_columns(Sums& sums, int column) const {
        wait_for_products<0>();
        pin(sums.partial);
        if (sums.has_ratios) {
            const char* start = shared + 16 * (previous_b - descriptor_units(shared)) - RATIO_BYTES;
            const auto* ratios = (const Vector<f32, 2>*)start + column / 2 + threadIdx.x % 4;
#pragma unroll
            for (int first = 0; first < PARTIAL_N / 2; first += 16) {
                if (!(sums.has_ratios >> column / 8 + first / 4 & 15)) continue;
#pragma unroll
                for (int i = first; i < first + 16 && i < PARTIAL_N / 2; ++i) {
                    sums.partial[i] *= ratios[i / 4 * 4].items[i % 2];
                }
            }
            pin(sums.partial);
        }
        if (column + PARTIAL_N == TILE_N) release(previous);
    }

    static DEVICE void add_columns(Sums& sums, int column) {
#pragma unroll
        for (int i = 0; i < PARTIAL_N / 2; ++i) {
            f32& total = sums.totals[column / 2 + i];
            total = fmaf(sums.partial[i], sums.line_scales[i / 2 % 2], total);
            pin(total);
        }
    }

    DEVICE void end_tile(Sums& sums) const {
        await_columns(sums, TILE_N - PARTIAL_N);
        add_columns(sums, TILE_N - PARTIAL_N);
    }

    // Returns round.cu's scales for COUNT columns of a tile, or any others past the result's `n` columns.
    template <int COUNT>
    static DEVICE Vector<f32, COUNT> scales_at(const View& scales, const Tile& tile, int column, int n) {
        const auto* row = (const Vector<f32, COUNT>*)scales.row(tile.outer, tile.inner, 0);
        return row[u32(min(tile.column + column, n - 1)) / COUNT];
    }

    static DEVICE void find_ratios(Sums& sums, const View& scales, const Tile& tile, int n) {
        const auto eight = scales_at<8>(scales, tile, min(threadIdx.x % 32 * 8, TILE_N - 8), n);
        u32 signs = 0;
#pragma unroll
        for (int i = 0; i < 8; ++i) signs |= bits_of(eight.items[i]);
        sums.has_ratios = __ballot_sync(~0u, signs >> 31);
    }

    // A lane's sum i lies in column i / 4 * 8 + lane % 4 * 2 + i % 2 of the tile.
    static DEVICE void scale_columns(Sums& sums, const View& scales, const Tile& tile, int n) {
#pragma unroll
        for (int i = 0; i < SUMS; ++i) {
            sums.totals[i] *= fabsf(scales_at<2>(scales, tile, i / 4 * 8 + threadIdx.x % 4 * 2, n).items[i % 2]);
        }
    }
#elif PARTIAL_N
    // Tensor cores truncate their sums, and keep few bits of float8's. So each step's sums start from zero and are
    // added up in ordinary registers, PARTIAL_N columns at a time, while the other warpgroup multiplies.
    struct Sums {
        // `cross` is for a split product's cross terms, low * high + high * low.
        f32 totals[SUMS], partial[PARTIAL_N / 2], cross[PARTIAL_N / 2];
    };

    DEVICE void step(Sums& sums, bool accumulate) {
        const u32 a = stage.start, b = a + to_b, to_low = stage.stride / 2;
        await_stage();
#pragma unroll
        for (int column = 0; column < TILE_N; column += PARTIAL_N) {
            pin(sums.partial);
            begin_products();
            multiply_stage(sums.partial, a, b + column * STEP_BYTES / 16, false);
            commit_products();
            // The cross terms weigh only 2^-11 as much, so they accumulate across steps: truncating them does no harm.
            if constexpr (SPLIT) {
                multiply_stage(sums.cross, a + to_low, b, accumulate);
                multiply_stage(sums.cross, a, b + to_low, true);
                commit_products();
            }
            wait_for_products<SPLIT>();
            pin(sums.partial);
            if (!SPLIT && column + PARTIAL_N == TILE_N) release(stage.full);
#pragma unroll
            for (int i = 0; i < PARTIAL_N / 2; ++i) sums.totals[column / 2 + i] += sums.partial[i];
        }
        if constexpr (SPLIT) {
            pin(sums.totals);
            wait_for_products<0>();
            pin(sums.cross);
            release(stage.full);
        }
        stage.advance();
    }

    DEVICE void end_tile(Sums& sums) const {
#pragma unroll
        for (int i = 0; SPLIT && i < SUMS; ++i) sums.totals[i] += sums.cross[i] * 0x1p-11f;
    }
#else
#if CODED
    // Half a block is 64 weights of a line: 4 slabs of 16, in GROUPS groups that each have a scale.
    static constexpr int SLABS = 4, GROUPS = GROUP < 64 ? 64 / GROUP : 1;
    static constexpr bool SCALES_SUMS = SCALING == ON_SUMS;
#else
    static constexpr int GROUPS = 1;
#endif

    struct Sums {
        Sum totals[SUMS], lower[SUMS];  // `lower` is for rows 64 to 127, if the warpgroups ALTERNATE
        i32 fragments[2][16];  // the decoded weights for each half of a step, if A is CODED
        Sum unscaled[GROUPS][SUMS];  // the sums of each of the latest groups of weights, if SCALES_SUMS
        f32 scales[GROUPS][2];  // those groups' scales, for the lane's two lines of A
        f32 squares[(TILE_N + 127) / 128];  // with SQUARES, a thread's sums for every 128th line of B
    };

    u32 previous;  // the full barrier of the stage whose products may still be running

#if CODED
    f32 level = level_of_lane();

    // Scales the latest groups' sums and adds them to the totals. Without `has_any`, no group has been multiplied yet,
    // and it clears the totals.
    static DEVICE void add_scaled(Sums& sums, bool has_any) {
        wait_for_products<0>();
        pin(sums.unscaled);
#pragma unroll
        for (int i = 0; i < SUMS; ++i) {
            f32 total = sums.totals[i];
#pragma unroll
            for (int j = 0; j < GROUPS; ++j) total = fmaf(sums.unscaled[j][i], sums.scales[j][i / 2 % 2], total);
            sums.totals[i] = has_any ? total : 0;
        }
    }

    // Each warp decodes its own 16 lines of weights into registers, half a block at a time, while the other half is
    // multiplied. A narrow tile has fewer sums than weights, so it applies the scales to the sums (SCALES_SUMS).
    DEVICE void step(Sums& sums, bool accumulate) {
        const int lane = threadIdx.x % 32;
        const char* panels = shared + 16 * (stage.start - descriptor_units(shared));
        const u64 b = ReadB::descriptor(next_b());
        await_stage();
#pragma unroll
        for (int half = 0; half < 2; ++half) {
            wait_for_products<1>();
            if (half && accumulate) release(previous);
            f32 scales[2 * GROUPS];
            i32(&a)[4 * SLABS] = sums.fragments[half];
            pin(a);
#pragma unroll
            for (int i = 0; i < 2 * GROUPS; ++i) {
                const char* block = panels + TileOfA::panel_of(i % 2) * BLOCK_BYTES;
                const int line = TileOfA::line_of(i % 2), first = i / 2 * SLABS / GROUPS;
                const Decoder decoder(block, (half * SLABS + first) * 16 / GROUP, line, level);
#pragma unroll
                for (int slab = first; slab < first + SLABS / GROUPS; ++slab) {
#pragma unroll
                    for (int j = 0; j < 2; ++j) {
                        a[4 * slab + i % 2 + 2 * j] = decoder.pair(block, half * SLABS + slab, line, lane % 4, j);
                    }
                }
                scales[i] = decoder.scale;
            }
            pin(a);
            const bool starts_group = half == 0 || GROUP < 128;
            if (SCALES_SUMS && starts_group) {
                add_scaled(sums, accumulate || half);
#pragma unroll
                for (int i = 0; i < 2 * GROUPS; ++i) sums.scales[i / 2][i % 2] = scales[i];
            }
            if (SCALING == BY_NESTED_HALF) sums.scales[0][0] = scales[0], sums.scales[0][1] = scales[1];
            begin_products();
#pragma unroll
            for (int k = 0; k < SLABS; ++k) {
                const u64 place = b + half * ReadB::PANEL_BYTES / 16 + k * ReadB::NEXT_K;
                const bool is_first = starts_group && k * GROUPS % SLABS == 0;
                if (SCALES_SUMS) multiply(sums.unscaled[k * GROUPS / SLABS], a + 4 * k, place, !is_first);
                else multiply(sums.totals, a + 4 * k, place, accumulate || half || k > 0);
            }
            commit_products();
        }
        previous = stage.full;
        stage.advance();
    }
#elif A_IN_REGISTERS
    // wgmma transposes only 16-bit types, so a tf32 A with contiguous columns goes through registers. Those registers
    // are busy until the products end, and the other warpgroup multiplies while they are refilled.
    DEVICE void step(Sums& sums, bool accumulate) {
        const int lane = threadIdx.x % 32, line = threadIdx.x / 32 % 4 * 16 + lane / 4;
        const char* panel = shared + 16 * (stage.start - descriptor_units(shared)) + line / 32 * TileOfA::PANEL_BYTES;
        wait_for_products<0>();
        if (accumulate) release(previous);
        await_stage();
        i32 a[16];
#pragma unroll
        for (int i = 0; i < 16; ++i) {
            const int k = i / 2 * 4 + lane % 4;
            // The XOR follows the swizzle with which TMA wrote the panel.
            a[i] = *(const i32*)(panel + 128 * k + (4 * (line % 32 + i % 2 * 8) ^ 16 * (k % 8)));
        }
        pin(a);
        begin_products();
        const u64 b = TileOfB::descriptor(stage.start + to_b);
#pragma unroll
        for (int k = 0; k < 4; ++k) multiply(sums.totals, a + 4 * k, b + k * TileOfB::NEXT_K, accumulate || k > 0);
        commit_products();
        previous = stage.full;
        stage.advance();
    }
#else
#if SQUARES
    // Adds the stage's share to the sums of the squares of B's lines. The order of a line's chunks does not matter, so
    // each thread starts with another, which avoids bank conflicts.
    DEVICE void add_squares(Sums& sums, bool accumulate) const {
        const char* tile = shared + 16 * (stage.start + to_b - descriptor_units(shared));
#pragma unroll
        for (int i = 0; i < (TILE_N + 127) / 128; ++i) {
            const int line = min(128 * i + threadIdx.x % 128, TILE_N - 1);
            f32 totals[2] = {accumulate ? sums.squares[i] : 0, 0};
#pragma unroll
            for (int chunk = 0; chunk < 8; ++chunk) {
                const auto values = ((const Vector<Item, 8>*)tile)[8 * line + (chunk ^ line % 8)];
#pragma unroll
                for (int j = 0; j < 8; ++j) totals[j % 2] = fmaf(widen(values.items[j]), widen(values.items[j]), totals[j % 2]);
            }
            sums.squares[i] = totals[0] + totals[1];
        }
        meet_warpgroup(threadIdx.x / 128);  // one warp will release the stage for all
    }

    // Stores a tile's sums of squares where the epilogue reads them. Each warpgroup stores the same values.
    static DEVICE void store_squares(const Sums& sums, const View& squares, int column, int n) {
#pragma unroll
        for (int i = 0; i < (TILE_N + 127) / 128; ++i) {
            const int line = 128 * i + threadIdx.x % 128;
            if (line < TILE_N && column + line < n) *(f32*)squares.element(0, 0, 0, column + line) = sums.squares[i];
        }
        meet_warpgroup(threadIdx.x / 128);
    }
#endif

    // Starts this step's products before it waits for the last step's, so the tensor cores always have work queued.
    DEVICE void step(Sums& sums, bool accumulate) {
        const u32 start = stage.start, b = next_b(), finished = previous;
        await_stage();
#if SQUARES
        add_squares(sums, accumulate);
#endif
        begin_products();
        multiply_stage(sums.totals, start, b, accumulate);
        if (ALTERNATE) multiply_stage(sums.lower, start + 64 * STEP_BYTES / 16, b, accumulate);
        commit_products();
        previous = stage.full;
        stage.advance();
        wait_for_products<1>();
        if (accumulate) release(finished);
    }
#endif

    DEVICE void end_tile(Sums& sums) const {
        wait_for_products<0>();
        pin(sums.totals);
        release(previous);
#if CODED
        if (SCALES_SUMS) add_scaled(sums, true);
#pragma unroll
        for (int i = 0; SCALING == BY_NESTED_HALF && i < SUMS; ++i) sums.totals[i] *= sums.scales[0][i / 2 % 2];
#endif
    }
#endif
};
