// Stores a consumer warp's sums, through the epilogue and shared memory, to the result.
//
// A warp owns 16 rows. Lane l holds sums[4 * i + 2 * h + j] for row l / 4 + 8 * h and column 8 * i + 2 * (l % 4) + j.
// The warp stores its rows in patches of 16 x PATCH_N:
//
//     sums in registers --epilogue--> Patch, in registers --> Buffer, in shared memory --TMA or the lanes--> result
//
// Each warp has its own swizzled buffers, so warps need not wait for each other. TMA stores a patch if it can, and the
// warp's lanes do otherwise. If the operands were SWAPPED, the tile's columns are contiguous in the result, so a buffer
// holds its patch column by column. One warp's columns may be too short for TMA, so STORE_WARPS warps share a buffer.
//
// With a GATE, a lane holds both sums of each of its outputs: in its two rows if SWAPPED, and otherwise in neighbouring
// columns. A patch of 16 x PATCH_N sums then gives half as many rows, or half as many columns.
constexpr int ROWS_IN_ONE = GATE && SWAPPED ? 2 : 1, COLUMNS_IN_ONE = GATE && !SWAPPED ? 2 : 1;
constexpr int OUT_ROWS = 16 / ROWS_IN_ONE;

// SUMS and PATCH_SUMS are the sums that one lane holds for a tile and for a patch.
constexpr int SUMS = TILE_N / 2, PATCHES = (TILE_N + PATCH_N - 1) / PATCH_N, PATCH_SUMS = PATCH_N / 2;

// The last patch is narrower if PATCH_N does not divide the tile.
DEVICE constexpr int columns_of(int patch) { return patch < TILE_N / PATCH_N ? PATCH_N : TILE_N % PATCH_N; }

// The result's tensor maps: one whose box is a whole patch, and one for a narrower last patch if there is any.
struct ResultMaps {
    TensorMap whole;
#if TILE_N % PATCH_N
    TensorMap narrower;

    DEVICE const TensorMap& of(int patch) const { return patch < TILE_N / PATCH_N ? whole : narrower; }
    DEVICE void prefetch() const { prefetch_map(whole), prefetch_map(narrower); }
#else
    DEVICE const TensorMap& of(int) const { return whole; }
    DEVICE void prefetch() const { prefetch_map(whole); }
#endif
};

// A patch in shared memory. Its contiguous rows, or columns if SWAPPED, are swizzled as TMA expects if their length in
// bytes is a power of two.
struct Buffer {
    char* start;
    int columns;
    int first_row;  // where this warp's rows start, if several warps share the buffer

    DEVICE char* at(int row, int column) const {
        const int line_bytes = (SWAPPED ? OUT_ROWS * STORE_WARPS : STORES_BY_TMA ? columns : PATCH_N) * sizeof(Out);
        const int offset = SWAPPED ? column * line_bytes + (first_row + row) * sizeof(Out)
                                   : row * line_bytes + column * sizeof(Out);
        return start + (line_bytes & line_bytes - 1 ? offset : offset ^ (offset >> 3 & line_bytes - 16));
    }
};

// A lane's part of a patch, after the epilogue and in the result's type.
template <int BYTES = GATE ? 0 : sizeof(Out)>
struct Patch {
    Vector<Out, 2> pairs[PATCH_SUMS / 2];

    DEVICE void set(int i, Work first, Work second) { pairs[i] = {narrow<Out>(first), narrow<Out>(second)}; }

    DEVICE void write(const Buffer& buffer, int lane) const {
#pragma unroll
        for (int i = 0; i < PATCH_SUMS / 2; ++i) {
            if (4 * i >= buffer.columns) break;
            const int row = lane / 4 + i % 2 * 8, column = i / 2 * 8 + lane % 4 * 2;
            if constexpr (SWAPPED) {
                *(Out*)buffer.at(row, column) = pairs[i].items[0];
                *(Out*)buffer.at(row, column + 1) = pairs[i].items[1];
            } else {
                *(Vector<Out, 2>*)buffer.at(row, column) = pairs[i];
            }
        }
    }
};

// Two-byte results are packed in pairs, and written with stmatrix.
template <>
struct Patch<2> {
    u32 pairs[PATCH_SUMS / 2];

    template <class T>
    DEVICE void set(int i, T first, T second) { pairs[i] = narrow_pair<Out>(first, second); }

    DEVICE void write(const Buffer& buffer, int lane) const {
        const int row = SWAPPED ? lane & 8 : lane % 16, column = SWAPPED ? lane % 8 : 0;
#pragma unroll
        for (int first = 0; first < PATCH_N; first += 16) {
            if (first + 16 <= buffer.columns) {
                store_matrices<SWAPPED, 4>(shared_address(buffer.at(row, first + lane / 16 * 8 + column)), pairs + first / 4);
            } else if (first < buffer.columns) {
                store_matrices<SWAPPED, 2>(shared_address(buffer.at(row, first + column)), pairs + first / 4);
            }
        }
    }
};

// Gated results are written one by one.
template <>
struct Patch<0> {
    Out values[PATCH_SUMS / 2];

    DEVICE void write(const Buffer& buffer, int lane) const {
#pragma unroll
        for (int i = 0; i < PATCH_SUMS / 2; ++i) {
            const int first = i / 2 * 8 / COLUMNS_IN_ONE, row = lane / 4 + (SWAPPED ? 0 : i % 2 * 8);
            if (first < buffer.columns) *(Out*)buffer.at(row, first + (SWAPPED ? lane % 4 * 2 + i % 2 : lane % 4)) = values[i];
        }
    }
};

// A lane's part of the same patch of each result.
struct Finished {
    Patch<> results[RESULTS];
};

// Stores a SWAPPED patch with ordinary stores instead of TMA, clipped to `rows` by `columns`. The warps that share the
// buffer all take part, and `target` and `rows` are those of the first.
DEVICE void copy_columns(Buffer buffer, char* target, i64 column_stride, int rows, int columns) {
    using Unit = Vector<u8, 16>;
    constexpr int UNIT_ROWS = 16 / sizeof(Out), UNITS = OUT_ROWS * STORE_WARPS / UNIT_ROWS, THREADS = 32 * STORE_WARPS;
    const int row = threadIdx.x % UNITS * UNIT_ROWS;
    buffer.first_row = 0;
#pragma unroll 1
    for (int column = threadIdx.x % THREADS / UNITS; column < columns && row < rows; column += THREADS / UNITS) {
        *(Unit*)(target + column * column_stride + row * sizeof(Out)) = *(const Unit*)buffer.at(row, column);
    }
}

// Stores COUNT adjacent patches with ordinary stores instead of TMA, clipped to `rows` by `columns`. Their buffers
// follow one another in shared memory. Neighbouring lanes write neighbouring addresses.
template <int COUNT>
DEVICE void copy_patches(const Buffer& buffer, const View& out, char* target, int rows, int columns, int lane) {
    using Unit = Vector<u8, STORE_BYTES>;
    // Without the pin, the compiler computes the lane's many offsets just once, and they crowd the sums out of
    // registers.
    pin(lane);
    constexpr int UNIT_COLUMNS = STORE_BYTES / sizeof(Out), UNITS = (COUNT == 3 ? 4 : COUNT) * PATCH_N / UNIT_COLUMNS;
    constexpr int ROW_LANES = UNITS < 32 ? UNITS : 32, ROWS_AT_ONCE = 32 / ROW_LANES;
    const i64 column_stride = OUT_ROW_MAJOR ? sizeof(Out) : out.column_stride;
    const int first_column = lane % ROW_LANES * UNIT_COLUMNS;
    target += lane / ROW_LANES * out.row_stride + first_column * column_stride;
#pragma unroll
    for (int first_row = 0; first_row < 16; first_row += ROWS_AT_ONCE, target += ROWS_AT_ONCE * out.row_stride) {
        const int row = first_row + lane / ROW_LANES;
#pragma unroll
        for (int shift = 0; shift < COUNT * PATCH_N; shift += ROW_LANES * UNIT_COLUMNS) {
            const u32 column = first_column + shift;
            const Unit unit = *(const Unit*)(buffer.at(row % 16, column % PATCH_N) + column / PATCH_N * PATCH_BYTES);
            if (row < min(rows, 16) && int(column) < columns) *(Unit*)(target + shift * column_stride) = unit;
        }
    }
}

// Stores the results of a patch that are on or under the diagonal at their transposed positions. Neighbouring lanes
// take neighbouring rows of the patch, and so write neighbouring addresses.
DEVICE void mirror_patch(const Buffer& buffer, const View& out, int outer, int inner, int first_row, int first_column,
                         int n, int lane) {
    pin(lane);
    const int row = first_row + lane % 16;
    char* target = out.element(outer, inner, first_column + lane / 16, row);
    const int columns = row < n ? min(row + 1 - first_column, buffer.columns) : 0;
#pragma unroll 8
    for (int column = lane / 16; column < PATCH_N; column += 2, target += 2 * out.row_stride) {
        const Out value = *(const Out*)buffer.at(lane % 16, column);
        if (column < columns) *(Out*)target = value;
    }
}

// Adds up the partial sums of the blocks of a cluster that divide K, through distributed shared memory.
//
// The tile's patches are dealt out in turn among the blocks, so each patch has one owner. Every other block writes its
// partial sums for that patch, which are called a letter, into the memory of the owner's stages. The owner adds the
// letters to its own sums, in the order of the senders' ranks, and stores the patch.
struct Mail {
    static constexpr int LETTER_BYTES = 32 * PATCH_SUMS * sizeof(Sum);
    Divisor parts;  // the blocks in the cluster
    int rank, warp, lane;

    // Returns the mbarrier that counts the bytes of a warp's incoming letters.
    static DEVICE u32 barrier(int warp) { return shared_address(shared) + MAIL_BARRIERS + 8 * warp; }

    // Returns the address of this lane's part of a patch's first letter, which is the same in whichever block owns it.
    DEVICE const char* letters(int patch) const {
        const int mailbox = parts.quotient(warp * PATCHES + patch);
        return shared + STAGES_START + 16 * lane + mailbox * (parts.value - 1) * LETTER_BYTES;
    }

    // Sends this warp's letters and waits for those addressed to it. Returns a bit mask of the patches that it owns.
    DEVICE u32 exchange(const Sum (&sums)[SUMS], bool has_rows) const {
        meet_cluster();  // after this no block reads its stages, so letters may overwrite them
        if (!has_rows) return 0;
        u32 owned = 0, owned_columns = 0;
#pragma unroll
        for (int patch = 0; patch < PATCHES; ++patch) {
            int number = warp * PATCHES + patch;
            const int owner = parts.peel(number);
            owned |= u32(owner == rank) << patch;
            owned_columns += owner == rank ? columns_of(patch) : 0;
            if (owner == rank) continue;
            const u32 letter = in_block(owner, shared_address(letters(patch)) + (rank - (rank > owner)) * LETTER_BYTES);
#pragma unroll
            for (int i = 0; i < PATCH_SUMS; i += 4) {
                if (2 * i < columns_of(patch)) post(letter + 128 * i, sums + patch * PATCH_SUMS + i, in_block(owner, barrier(warp)));
            }
        }
        if (lane == 0) barrier_expect(barrier(warp), owned_columns * (parts.value - 1) * 16 * sizeof(Sum));
        barrier_wait(barrier(warp), 0);
        return owned;
    }

    DEVICE void add_letters(Sum (&totals)[PATCH_SUMS], int patch) const {
        const char* letter = letters(patch);
#pragma unroll 1
        for (int sender = 1; sender < parts.value; ++sender, letter += LETTER_BYTES) {
#pragma unroll
            for (int i = 0; i < PATCH_SUMS; i += 4) {
                if (2 * i >= columns_of(patch)) break;
                const auto four = *(const Vector<Sum, 4>*)(letter + 128 * i);
#pragma unroll
                for (int j = 0; j < 4; ++j) add_to(totals[i + j], four.items[j]);
            }
        }
    }
};

// Applies the epilogue to a warp's sums and stores them.
//
// The tensor cores would idle while a whole tile was stored. So the tile's last HELD_PATCHES patches only move to spare
// registers, and are stored one by one between the next tile's steps. They are held after the epilogue if that halves
// their size (HOLDS_FINISHED), and as sums otherwise. Only a trivial epilogue fits between steps; for the others, see
// ALTERNATE in wgmma.cu.
struct Writer {
    const Result& result;
    const ResultMaps* maps;  // for each result
    int n, warp, lane;  // if the groups lie across the tiles, `n` is where the tile's group ends
    int next_buffer = 0;

    // This warp's part of the tile that is being stored. `rows` counts from `row` to the end of the result or group.
    int outer, inner, row, rows, first_column;
    u32 owned;  // a bit mask of the patches that this warp stores
    int waiting = 0;  // the number of held patches that are not yet stored
#if HOLDS_FINISHED
    Finished held[HELD_PATCHES + 1];
#else
    Vector<Sum, PATCH_SUMS> held[HELD_PATCHES + 1];
#endif

    // Whether this warp stores a patch: it owns the patch, which is in the result and, if MIRRORS, not above the
    // diagonal.
    DEVICE bool stores(int patch) const {
        return first_column + patch * PATCH_N < (MIRRORS ? min(n, row + 16) : n) && owned >> patch & 1;
    }

    // Returns the row of the product that is the lane's upper row (0) or its lower row (1), or one inside the result.
    DEVICE int row_of(int which) const {
        if (!GATE || !SWAPPED) return row + min(lane / 4 + 8 * which, rows - 1);
        const int outputs = (row + rows) / 2, output = min(row / 2 + lane / 4, outputs - 1);
        return GATE == CONCATENATED ? output + which * outputs : 2 * output + which;
    }

    // Applies the epilogue, and any gate, to a patch.
    DEVICE Finished finish(const Vector<Sum, PATCH_SUMS>& sums, int patch, const OperandPatch& buffered = {}) const {
        OperandPairs operands[PATCH_SUMS / 2];
#pragma unroll
        for (int i = 0; i < PATCH_SUMS / 2; ++i) {
            const int column = first_column + patch * PATCH_N + i / 2 * 8 + lane % 4 * 2;
            operands[i] = result.load(outer, inner, row_of(i % 2), column, n);
            Result::use_buffered(operands[i], buffered.pairs, i);
        }
        Finished finished;
#pragma unroll
        for (int i = 0; i < PATCH_SUMS / 2; ++i) {
#pragma unroll
            for (int number = 0; number < RESULTS; ++number) {
                const auto value = [&](int i) { return result.finish(sums.items[i], operands[i / 2], i % 2, number); };
#if GATE
                const int first = SWAPPED ? i / 2 * 4 + i % 2 : 2 * i;
                finished.results[number].values[i] = narrow<Out>(gate(value(first), value(first + ROWS_IN_ONE)));
#else
                finished.results[number].set(i, value(2 * i), value(2 * i + 1));
#endif
            }
        }
        return finished;
    }

    DEVICE void send(const Finished& finished, int patch) {
#pragma unroll
        for (int number = 0; number < RESULTS; ++number) send(finished.results[number], maps[number], patch);
#if SIDE_RECORDS
        const int column = first_column + patch * PATCH_N;
        column + PATCH_N <= n ? store_records_of(finished.results[0], column, true) : store_records_of(finished.results[0], column, false);
#endif
    }

#if SIDE_RECORDS
    // Stores the records of a patch, which is one segment wide. `is_inside` says that all its columns exist.
    DEVICE void store_records_of(const Patch<2>& patch, int column, bool is_inside) const {
#pragma unroll
        for (int half = 0; half < 2; ++half) {
            Work keys[KEYS];
#pragma unroll
            for (int i = 0; i < KEYS; ++i) {
                const Work value = widen(Out{u16(patch.pairs[i / 2 * 2 + half] >> i % 2 * 16)});
                keys[i] = is_inside || place_of(i) < n - column - lane % 4 * 2 ? value : neutral_value();
            }
            const Record record = record_of(keys, 0, lane);
            const int down = lane / 4 + 8 * half;
            if (lane % 4 == 0 && down < rows) ((Record*)result.records.row(outer, inner, row + down))[column / SEGMENT] = record;
        }
    }
#endif

    // Writes a patch to its buffer, and stores it from there. With WHOLE_ROWS, `take` stores all the buffers together.
    // Only TMA stores a second result.
    DEVICE void send(const Patch<>& finished, const ResultMaps& maps, int patch) {
        // Within this function, `row`, `rows`, `column` and `n` count in the stored result, which a gate makes smaller.
        const int row = this->row / ROWS_IN_ONE, rows = this->rows / ROWS_IN_ONE, shift = OUT_ROWS * (warp % STORE_WARPS);
        const int column = (first_column + patch * PATCH_N) / COLUMNS_IN_ONE, n = this->n / COLUMNS_IN_ONE;
        const int inner = GROUPED ? 0 : this->inner;
        const int place = warp / STORE_WARPS * PATCH_BUFFERS + (WHOLE_ROWS ? patch : next_buffer);
        char* const start = shared + PATCHES_START + place * STORE_WARPS * PATCH_BYTES;
        const Buffer buffer{start, columns_of(patch) / COLUMNS_IN_ONE, shift};
        const auto meet_sharers = [&] { STORE_WARPS > 1 ? meet_warpgroup(warp / 4) : __syncwarp(); };
        if (++next_buffer == PATCH_BUFFERS) next_buffer = 0;
        if (STORES_BY_TMA) wait_for_stores<PATCH_BUFFERS - 1>();
        meet_sharers();
        finished.write(buffer, lane);
        if (STORES_BY_TMA) publish_shared();
        meet_sharers();
        if (MIRRORS) mirror_patch(buffer, result.out, outer, inner, row, column, n, lane);
        if (MIRRORS && column + PATCH_N > row) {
            // The patch crosses the diagonal. Mirroring it into a transposed view stores just its lower part, in place.
            const View& out = result.out;
            const View transposed{out.base, out.outer_stride, out.inner_stride, out.column_stride, out.row_stride};
            mirror_patch(buffer, transposed, outer, inner, row, column, n, lane);
        } else if (GROUPS_ACROSS && n - column < buffer.columns) {  // TMA clips at the result's edge, not at a group's end
            char* target = result.out.element(outer, inner, row - shift, column);
            copy_columns(buffer, target, result.out.column_stride, rows + shift, n - column);
        } else if (!STORES_BY_TMA || (GROUPED && !GROUPS_ACROSS && rows < 16)) {
            char* target = result.out.element(outer, inner, row, column);
            if (!WHOLE_ROWS) copy_patches<1>(buffer, result.out, target, rows, min(n - column, buffer.columns), lane);
        } else if (shift == 0 && is_leader()) {
            const int4 at = SWAPPED ? make_int4(row, column, inner, outer) : make_int4(column, row, inner, outer);
            store_box(maps.of(patch), at, shared_address(buffer.start));
        }
        if (STORES_BY_TMA) commit_stores();
    }

    // Starts to fetch the operands of a tile's first patches, long before its sums are complete.
    DEVICE void start(const Tile& tile, int first_row) const {
        const OperandRing ring{result, warp, lane};
        ring.fetch(tile, first_row, n, 0), ring.fetch(tile, first_row, n, 1);
    }

    // Takes a tile's sums, and stores all but the held patches. No patch of the last tile may still be waiting. With
    // ALTERNATE, `half` is 1 for the sums that lie 64 rows further down.
    DEVICE void take(const Sum (&sums)[SUMS], const Mail& mail, const Tile& tile, int first_row, int half = 0) {
#if SEGMENT && !SIDE_RECORDS
        store_records<TILE_N>(result, [&](int i) { return sums[i]; }, tile.result_outer, tile.result_inner,
                              tile.row + first_row, tile.row_end, tile.column, n, lane);
#else
        outer = tile.result_outer, inner = tile.result_inner, first_column = tile.column;
        row = tile.row + first_row + 64 * half, rows = tile.row_end - row;
        if (GROUPS_ACROSS) n = tile.column_end;
        owned = DIVIDES_K ? mail.exchange(sums, rows > 0) : rows + 16 * (warp % STORE_WARPS) > 0 ? ~0u : 0;
        waiting = HELD_PATCHES;
#pragma unroll
        for (int patch = 0; patch < PATCHES; ++patch) {
            Vector<Sum, PATCH_SUMS> totals;
#pragma unroll
            for (int i = 0; i < PATCH_SUMS; ++i) totals.items[i] = 2 * i < columns_of(patch) ? sums[patch * PATCH_SUMS + i] : 0;
            if (DIVIDES_K && stores(patch)) mail.add_letters(totals.items, patch);
            const OperandPatch buffered = OperandRing{result, warp, lane}.take(tile, first_row, n, half * PATCHES + patch);
            if (const int place = patch - (PATCHES - HELD_PATCHES); place >= 0) {
#if HOLDS_FINISHED
                held[place] = finish(totals, patch);
#else
                held[place] = totals;
#endif
            } else if (stores(patch)) {
                send(finish(totals, patch, buffered), patch);
            }
        }
        if (WHOLE_ROWS && stores(0)) {
            const Buffer first{shared + PATCHES_START + warp * PATCHES * PATCH_BYTES, PATCH_N};
            char* target = result.out.element(outer, inner, row, first_column);
            copy_patches<PATCHES>(first, result.out, target, rows, min(n - first_column, TILE_N), lane);
        }
#endif
    }

    // Stores the first of the held patches that are still waiting.
    DEVICE void resume() {
#pragma unroll
        for (int place = 0; place < HELD_PATCHES; ++place) {  // registers cannot be indexed at run time
            const int patch = PATCHES - HELD_PATCHES + place;
            if (waiting != HELD_PATCHES - place || !stores(patch)) continue;
#if HOLDS_FINISHED
            send(held[place], patch);
#else
            send(finish(held[place], patch), patch);
#endif
        }
        --waiting;
    }

    // Returns the step before which to store the next held patch, or `steps` if there is none. The stores are spread
    // over the tile's steps, and the warpgroups take turns, so that one of them always feeds the tensor cores.
    DEVICE int due(int steps) const {
        if (!HELD_PATCHES || !waiting) return steps;
        const int half_turns = 2 * (HELD_PATCHES - waiting) + warp / 4 % 2;
        return 1 + u32(steps) * half_turns / max(2 * HELD_PATCHES, 1);
    }
};
