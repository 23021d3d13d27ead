// From a consumer warp's registers to the result.
//
// A warp owns 16 rows of the tile. Lane l holds sums[4 * i + 2 * h + j] for row l / 4 + 8 * h and column
// 8 * i + 2 * (l % 4) + j. The rows leave in patches of PATCH_N columns, through the warp's own swizzled buffers in
// shared memory, so warps never wait for each other. TMA stores a patch if it can, and the warp's lanes otherwise.

constexpr int SUMS = TILE_N / 2, PATCHES = TILE_N / PATCH_N, PATCH_SUMS = PATCH_N / 2;

DEVICE int swizzled(int row, int byte) {
    const int offset = row * PATCH_ROW_BYTES + byte;
    return offset ^ (offset >> 3 & (PATCH_ROW_BYTES - 16));
}

DEVICE void write_patch(char* buffer, const Work (&values)[PATCH_SUMS], int lane) {
    if constexpr (sizeof(Out) == 2) {
#pragma unroll
        for (int i = 0; i < PATCH_N / 16; ++i) {
            u32 pairs[4];
#pragma unroll
            for (int j = 0; j < 4; ++j) pairs[j] = narrow_pair<Out>(values[8 * i + 2 * j], values[8 * i + 2 * j + 1]);
            store_matrices(shared_address(buffer) + swizzled(lane % 16, 32 * i + lane / 16 * 16), pairs);
        }
    } else {
#pragma unroll
        for (int i = 0; i < PATCH_SUMS / 2; ++i) {
            const int offset = swizzled(lane / 4 + i % 2 * 8, (i / 2 * 8 + lane % 4 * 2) * sizeof(Out));
            *(Vector<Out, 2>*)(buffer + offset) = {narrow<Out>(values[2 * i]), narrow<Out>(values[2 * i + 1])};
        }
    }
}

// Stores the top left corner of a patch, with neighbouring lanes on neighbouring addresses.
DEVICE void copy_patch(const char* buffer, const View& out, char* target, int rows, int columns, int lane) {
    using Unit = Vector<u8, STORE_BYTES>;
    constexpr int UNIT_COLUMNS = STORE_BYTES / sizeof(Out), UNITS = PATCH_N / UNIT_COLUMNS;
    constexpr int ROW_LANES = UNITS < 32 ? UNITS : 32, ROWS_AT_ONCE = 32 / ROW_LANES;
    const i64 column_stride = OUT_ROW_MAJOR ? sizeof(Out) : out.column_stride;
    const int first_column = lane % ROW_LANES * UNIT_COLUMNS;
    target += lane / ROW_LANES * out.row_stride + first_column * column_stride;
#pragma unroll
    for (int first_row = 0; first_row < 16; first_row += ROWS_AT_ONCE, target += ROWS_AT_ONCE * out.row_stride) {
        const int row = first_row + lane / ROW_LANES;
#pragma unroll
        for (int shift = 0; shift < PATCH_N; shift += ROW_LANES * UNIT_COLUMNS) {
            const Unit unit = *(const Unit*)(buffer + swizzled(row % 16, (first_column + shift) * sizeof(Out)));
            if (row < rows && first_column + shift < columns) *(Unit*)(target + shift * column_stride) = unit;
        }
    }
}

// Adds up the sums of the blocks of a cluster that divide K. The patches are dealt out among the blocks. Every other
// block posts its sums for a patch into the owner's stages, and the owner adds them to its own in rank order.
struct Mail {
    static constexpr int LETTER_BYTES = 32 * PATCH_SUMS * sizeof(Sum);
    Divisor parts;
    int rank, warp, lane;

    static DEVICE u32 barrier(int warp) { return shared_address(shared) + MAIL_BARRIERS + 8 * warp; }

    DEVICE const char* letters(int patch) const {
        return shared + STAGES_START + 16 * lane + parts.quotient(warp * PATCHES + patch) * (parts.value - 1) * LETTER_BYTES;
    }

    // Returns a mask of the patches that this warp owns, once their letters have come.
    DEVICE u32 exchange(const Sum (&sums)[SUMS], bool has_rows) const {
        meet_cluster();  // no block needs its stages any more
        if (!has_rows) return 0;
        u32 owned = 0;
#pragma unroll
        for (int patch = 0; patch < PATCHES; ++patch) {
            int number = warp * PATCHES + patch;
            const int owner = parts.peel(number);
            owned |= u32(owner == rank) << patch;
            if (owner == rank) continue;
            const u32 letter = in_block(owner, shared_address(letters(patch)) + (rank - (rank > owner)) * LETTER_BYTES);
#pragma unroll
            for (int i = 0; i < PATCH_SUMS; i += 4) {
                post(letter + 128 * i, sums + patch * PATCH_SUMS + i, in_block(owner, barrier(warp)));
            }
        }
        if (lane == 0) barrier_expect(barrier(warp), __popc(owned) * (parts.value - 1) * LETTER_BYTES);
        barrier_wait(barrier(warp), 0);
        return owned;
    }

    DEVICE void add_letters(Sum (&totals)[PATCH_SUMS], int patch) const {
        const char* letter = letters(patch);
#pragma unroll 1
        for (int sender = 1; sender < parts.value; ++sender, letter += LETTER_BYTES) {
#pragma unroll
            for (int i = 0; i < PATCH_SUMS; i += 4) {
                const auto four = *(const Vector<Sum, 4>*)(letter + 128 * i);
#pragma unroll
                for (int j = 0; j < 4; ++j) add_to(totals[i + j], four.items[j]);
            }
        }
    }
};

struct Writer {
    int warp, lane;
    int next_buffer = 0;

    DEVICE void store(const Sum (&sums)[SUMS], const Mail& mail, const Tile& tile, int n, const Result& result,
                      const TensorMap& out_map) {
        const int row = tile.row + 16 * warp, rows = tile.row_end - row;
        const u32 patches = MAY_DIVIDE_K && mail.parts.value > 1 ? mail.exchange(sums, rows > 0) : ~0u;
        if (rows <= 0) return;
#pragma unroll
        for (int patch = 0; patch < PATCHES; ++patch) {
            const int column = tile.column + patch * PATCH_N;
            if (column >= n || !(patches >> patch & 1)) continue;

            OperandPairs operands[PATCH_SUMS / 2];
#pragma unroll
            for (int i = 0; i < PATCH_SUMS / 2; ++i) {
                operands[i] = result.load(tile.result_outer, tile.result_inner, row + min(lane / 4 + i % 2 * 8, rows - 1),
                                          column + i / 2 * 8 + lane % 4 * 2, n);
            }
            Sum totals[PATCH_SUMS];
#pragma unroll
            for (int i = 0; i < PATCH_SUMS; ++i) totals[i] = sums[patch * PATCH_SUMS + i];
            if (MAY_DIVIDE_K) mail.add_letters(totals, patch);
            Work values[PATCH_SUMS];
#pragma unroll
            for (int i = 0; i < PATCH_SUMS; ++i) values[i] = result.finish(totals[i], operands[i / 2], i % 2);

            char* buffer = shared + PATCHES_START + (warp * PATCH_BUFFERS + next_buffer) * PATCH_BYTES;
            if (++next_buffer == PATCH_BUFFERS) next_buffer = 0;
            if (STORES_BY_TMA) wait_for_stores<PATCH_BUFFERS - 1>();
            __syncwarp();
            write_patch(buffer, values, lane);
            if (STORES_BY_TMA) publish_shared();
            __syncwarp();
            // TMA clips at the edge of the result, but not at the end of a group.
            if (!STORES_BY_TMA || (GROUPED && rows < 16)) {
                char* target = result.out.row(tile.result_outer, tile.result_inner, row);
                copy_patch(buffer, result.out, target + column * result.out.column_stride, rows, n - column, lane);
            } else if (is_leader()) {
                store_box(out_map, make_int4(column, row, tile.result_inner, tile.result_outer), shared_address(buffer));
            }
            if (STORES_BY_TMA) commit_stores();
        }
    }
};
