// A matrix product on mma.sync, for compute capability 7.5 and later. mma.py sets its parameters.
//
// A thread block computes one TILE_M x TILE_N tile of the result, and each of its warps a WARP_M x WARP_N part of that.
// One step of the loop over K covers 128 bytes of each line, where a line is a row of A or a column of B.
//
//     A and B in        cp.async     a ring of STAGES stages      ldmatrix    fragments in    mma.sync    sums in
//     global memory   ----------->   in shared memory, each     ---------->   registers     ---------->   registers
//                     all threads    one step of both tiles      each warp
//
// Each step has one barrier, which both shows that the oldest stage has arrived and frees the stage before it for the
// next copy. Fragments are read one instruction's depth ahead of the products that use them. After the last step, each
// warp passes its sums through shared memory and the epilogue to the result (see Writer).
//
// TURING (7.5) has no cp.async, so there every load waits in registers for one step, and two stages are enough.
// A SHALLOW kernel, for a short K, branches around whatever lies past the end of K. The others multiply zeros there.
//
// A complex product runs as a real one with twice the K and twice the rows. An instruction takes four real parts of B
// and then their imaginary parts. A row that holds (re, -im) of A gives the real parts of the sums, and a row that
// holds (im, re) gives the imaginary parts.

constexpr int PARTS = sizeof(Item) / sizeof(Part);  // 2 if an element (Item) is complex, else 1
constexpr int STEP_BYTES = 128, STEP = STEP_BYTES / sizeof(Item);
constexpr int STAGE_BYTES = (TILE_M + TILE_N) * STEP_BYTES;
constexpr int WARPS_ACROSS = TILE_N / WARP_N, THREADS = 32 * TILE_M / WARP_M * WARPS_ACROSS;
constexpr int A_FRAGMENTS = WARP_M * PARTS / 16, B_FRAGMENTS = WARP_N / 16;  // a fragment is 16 lines by DEPTH
extern __shared__ __align__(128) char shared[];

template <class T>
DEVICE Register widened(T part) {
    if constexpr (sizeof(T) == sizeof(Register)) return reinterpret_cast<const Register&>(part);
    else return Register(widen(part));
}

// Negates a float64 if NEGATED. It flips the sign bit, because a subtraction would compete with the float64 products.
template <bool NEGATED, class T>
DEVICE T signed_as(T value) {
    return NEGATED ? T(__longlong_as_double(__double_as_longlong(value) ^ 1ll << 63)) : value;
}

template <int CHUNK>
using HeldChunk = typename Either<CHUNK == 2, u16, Vector<u32, (CHUNK + 2) / 4>>::Type;

// Reads the first `bytes` of a chunk of CHUNK bytes into registers, and fills the rest with zeros.
template <int CHUNK>
DEVICE HeldChunk<CHUNK> load_chunk(const char* chunk, int bytes) {
    if constexpr (CHUNK == 2) {
        u16 item = 0;
        if (bytes) asm volatile("ld.global.L2::128B.u16 %0, [%1];" : "=h"(item) : "l"(chunk));
        return item;
    } else {
        Vector<u32, CHUNK / 4> words = {};
        if (bytes == CHUNK) words = *(const decltype(words)*)chunk;
#pragma unroll 1
        for (int byte = 0; byte < bytes % CHUNK; ++byte) {
#pragma unroll
            for (int i = 0; i < CHUNK / 4; ++i) words.items[i] |= i == byte / 4 ? u8(chunk[byte]) << byte % 4 * 8 : 0;
        }
        return words;
    }
}

// Starts to copy the first `bytes` of a chunk to shared memory. The rest of the chunk arrives as zeros.
template <int CHUNK>
DEVICE void copy_chunk(char* target, const char* chunk, int bytes) {
    if constexpr (CHUNK == 16) {
        asm volatile("cp.async.cg.shared.global.L2::128B [%0], [%1], 16, %2;"
                     ::"r"(shared_address(target)), "l"(chunk), "r"(bytes) : "memory");
    } else {
        asm volatile("cp.async.ca.shared.global.L2::128B [%0], [%1], %3, %2;"
                     ::"r"(shared_address(target)), "l"(chunk), "r"(bytes), "n"(CHUNK) : "memory");
    }
}

DEVICE void commit_copies() {
    if constexpr (!TURING) asm volatile("cp.async.commit_group;" ::: "memory");
}

template <int PENDING>
DEVICE void wait_for_copies() {
    if constexpr (!TURING) asm volatile("cp.async.wait_group %0;" ::"n"(PENDING) : "memory");
}

// Loads an operand's tile of LINES lines into the stages, and reads fragments from them. A stage keeps the layout of
// global memory, so a "row" here runs along the contiguous axis: it is a line if K_MAJOR, and one k of all the lines
// otherwise. A thread moves CHUNK bytes at a time. Two bytes are too few for cp.async, so such chunks are held in
// registers for one step (IS_HELD).
template <int LINES, bool K_MAJOR, int CHUNK, bool IS_B, int ROW_RUNS, int COLUMN_RUNS>
struct OperandTile {
    using Source = Scattered<ROW_RUNS, COLUMN_RUNS>;
    static constexpr int ROWS = K_MAJOR ? LINES : STEP, ROW_BYTES = K_MAJOR ? STEP_BYTES : LINES * sizeof(Item);
    static constexpr int ROW_THREADS = ROW_BYTES / CHUNK, ROWS_AT_ONCE = THREADS / ROW_THREADS;
    static constexpr int CHUNK_ITEMS = CHUNK / sizeof(Item), OFFSET = IS_B ? TILE_M * STEP_BYTES : 0;
    static constexpr bool BY_LDMATRIX = sizeof(Register) == 4 && (K_MAJOR || sizeof(Item) == 2);
    static constexpr bool IS_HELD = CHUNK < 4 || TURING, IS_RAGGED = IS_B ? B_RAGGED : A_RAGGED;
    using Chunk = HeldChunk<CHUNK>;
    static_assert(ROWS_AT_ONCE >= 1 && ROWS % ROWS_AT_ONCE == 0);

    // Returns the offset in a stage of a row's byte.
    // Rows are swizzled, so that reading SPAN bytes from each of 128 / SPAN rows causes no bank conflict.
    static DEVICE int swizzled(int row, int byte) {
        constexpr u32 SPAN = sizeof(Part) < 4 ? 16 : K_MAJOR ? 4 * sizeof(Item) : 32;
        return OFFSET + row * ROW_BYTES + (byte ^ row % (128 / SPAN) * SPAN % ROW_BYTES);
    }

    const Source& view;
    const char* source;  // this thread's first chunk of the next step, or a scattered operand's first element
    i64 row_stride, step_stride;
    int first_row, first_item;  // the position of that chunk: its row, and its first element in the row
    int rows_left, items_left;  // the distances from that chunk to the operand's edges
    Chunk held[IS_HELD ? ROWS / ROWS_AT_ONCE : 1];

    DEVICE OperandTile(const Source& view, const Tile& tile, int line, int lines, int k) : view(view) {
        const int first_k = tile.first_step * STEP;
        first_row = (K_MAJOR ? line : first_k) + threadIdx.x / ROW_THREADS;
        first_item = (K_MAJOR ? first_k : line) + threadIdx.x % ROW_THREADS * CHUNK_ITEMS;
        if constexpr (ROW_RUNS) {
            source = view.element(tile.outer, tile.inner, 0, 0);
        } else {
            const i64 item_stride = CHUNK_ITEMS > 1 ? sizeof(Item) : view.column_stride;
            row_stride = view.row_stride;
            source = view.row(tile.outer, tile.inner, first_row) + first_item * item_stride;
            step_stride = STEP * (K_MAJOR ? item_stride : row_stride);
        }
        rows_left = (K_MAJOR ? lines : k) - first_row;
        items_left = (K_MAJOR ? k : lines) - first_item;
    }

    // Returns where this thread's chunk goes in a stage, `row` rows below its first chunk.
    static DEVICE char* chunk_in(char* stage, int row) {
        const int offset = swizzled(row % 8 + threadIdx.x / ROW_THREADS, threadIdx.x % ROW_THREADS * CHUNK);
        return stage + offset + row / 8 * 8 * ROW_BYTES;  // the swizzle repeats every 8 rows, so few offsets serve all
    }

    // Starts the copy of the next step. What lies past an edge is not read, and arrives as zeros.
    DEVICE void fetch(char* stage) {
        // Copying part of a chunk takes several more instructions than copying all or nothing. Only an operand whose
        // rows end within a chunk (IS_RAGGED) pays for that.
        const int bytes = IS_RAGGED ? min(max(items_left, 0), CHUNK_ITEMS) * sizeof(Item) : items_left > 0 ? CHUNK : 0;
        const char *chunk = source, *column = source;
        if constexpr (ROW_RUNS) column += view.columns.offset(first_item);
#pragma unroll
        for (int row = 0; row < ROWS; row += ROWS_AT_ONCE) {
            if constexpr (ROW_RUNS) {
                // The empty asm makes the compiler recompute the row's offset, which costs less than keeping it.
                asm volatile("" : "+r"(first_row));
                chunk = column + view.rows.offset(first_row + row);
            } else if (row) {
                chunk += ROWS_AT_ONCE * row_stride;
            }
            // The empty asm stops the compiler from keeping each row's address in registers of its own. Only the
            // float64 kernels with 16-byte chunks, which have few addresses, gain by keeping them.
            if (CHUNK < 16 || sizeof(Register) == 4) asm volatile("" : "+l"(chunk));
            if constexpr (IS_HELD) held[row / ROWS_AT_ONCE] = load_chunk<CHUNK>(chunk, row < rows_left ? bytes : 0);
            else copy_chunk<CHUNK>(chunk_in(stage, row), chunk, row < rows_left ? bytes : 0);
        }
        if constexpr (ROW_RUNS) (K_MAJOR ? first_item : first_row) += STEP;
        else source += step_stride;
        (K_MAJOR ? items_left : rows_left) -= STEP;
    }

    // Writes the chunks that are held in registers to their stage, and starts to load the next step's.
    DEVICE void pass_on(char* stage, bool has_next) {
        if constexpr (IS_HELD) {
#pragma unroll
            for (int row = 0; row < ROWS; row += ROWS_AT_ONCE) *(Chunk*)chunk_in(stage, row) = held[row / ROWS_AT_ONCE];
            if (has_next) fetch(nullptr);
        }
    }

    // Reads a fragment of 16 lines by DEPTH into four registers, each for 8 lines by half of DEPTH. mma.sync takes A's
    // quarters with the two halves of the lines adjacent, and B's with the two halves of K adjacent. A complex fragment
    // of A has only 8 lines, which fill both halves: see the top of this file.
    static DEVICE void read(Register (&quarters)[4], const char* stage, int line, int k, int lane, int = 0) {
        // Where the swizzle repeats from one fragment to the next, all of them share a lane's few offsets.
        if (K_MAJOR || sizeof(Part) == 8) stage += line * (K_MAJOR ? ROW_BYTES : sizeof(Item)), line = 0;
        const auto line_of = [&](int quarter) { return line + 8 * (IS_B ? quarter / 2 : quarter % 2); };
        const auto k_of = [&](int quarter) { return k + DEPTH / 2 * (IS_B ? quarter % 2 : quarter / 2); };
        const auto place = [&](int line, int k) {
            return stage + (K_MAJOR ? swizzled(line, k * sizeof(Item)) : swizzled(k, line * sizeof(Item)));
        };
        u32* words = (u32*)quarters;
        if constexpr (BY_LDMATRIX && K_MAJOR) {
            asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                         : "=r"(words[0]), "=r"(words[1]), "=r"(words[2]), "=r"(words[3])
                         : "r"(shared_address(place(line_of(lane / 8) + lane % 8, k_of(lane / 8)))) : "memory");
        } else if constexpr (BY_LDMATRIX) {
            asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
                         : "=r"(words[0]), "=r"(words[1]), "=r"(words[2]), "=r"(words[3])
                         : "r"(shared_address(place(line_of(lane / 8), k_of(lane / 8) + lane % 8))) : "memory");
        } else if constexpr (PARTS == 2) {
#pragma unroll
            for (int i = 0; i < (IS_B ? 2 : 1); ++i) {
                const auto item = *(const Vector<Part, 2>*)place(line + 8 * i + lane / 4, k / 2 + lane % 4);
                const Register real = widened(item.items[0]), imaginary = widened(item.items[1]);
                if (IS_B) {
                    quarters[2 * i] = real, quarters[2 * i + 1] = imaginary;
                } else {
                    quarters[0] = real, quarters[1] = signed_as<A_CONJUGATE>(imaginary);
                    quarters[2] = signed_as<A_CONJUGATE == B_CONJUGATE>(imaginary), quarters[3] = signed_as<B_CONJUGATE>(real);
                }
            }
        } else {
#pragma unroll
            for (int i = 0; i < 4; ++i) {
                quarters[i] = widened(*(const Part*)place(line_of(i) + lane / 4, k_of(i) + lane % 4));
            }
        }
#pragma unroll
        for (int i = 0; ROUNDS_TO_TF32 && i < 4; ++i) {
            asm("cvt.rna.tf32.f32 %0, %1;" : "=r"(words[i]) : "f"(from_bits(words[i])));
        }
    }
};

using TileOfA = OperandTile<TILE_M, A_K_MAJOR, A_CHUNK, false, A_ROW_RUNS, A_COLUMN_RUNS>;

#if CODED
// Takes OperandTile's place when B is quantised weights, laid out as core/encoding.py says. A step is half a block of
// weights. For each panel of 16 lines, a stage holds that half of the block's codes and then all of the block's fields
// (its scales, zero points and minima).
struct TileOfB {
    using Source = Scattered<0, 0>;
    static constexpr bool IS_HELD = TURING;
    static constexpr int PANEL_BYTES = BLOCK_BYTES - CODE_BYTES / 2, CHUNKS = TILE_N / 16 * PANEL_BYTES / 16;
    const char* source;
    i64 panel_stride;
    int lines_left, k, k_end;
    f32 level = level_of_lane();
    Vector<u32, 4> held[(CHUNKS + THREADS - 1) / THREADS];

    DEVICE TileOfB(const View& view, const Tile& tile, int line, int lines, int k_end)
        : source(view.row(0, tile.inner, line)), panel_stride(16 * view.row_stride), lines_left(lines - line),
          k(tile.first_step * STEP), k_end(k_end) {}

    DEVICE void fetch(char* stage) {
#pragma unroll
        for (int first = 0; first < CHUNKS; first += THREADS) {
            const int chunk = first + threadIdx.x, panel = chunk / (PANEL_BYTES / 16), byte = chunk * 16 % PANEL_BYTES;
            // The fields, and the codes of an odd step, lie half of the codes further on in the block than in the
            // stage.
            const int skipped = byte >= CODE_BYTES / 2 || k & STEP ? CODE_BYTES / 2 : 0;
            if (chunk >= CHUNKS) break;
            const char* at = source + panel * panel_stride + (i64(k / 128) * BLOCK_BYTES + skipped + byte);
            const int bytes = k < k_end && 16 * panel < lines_left ? 16 : 0;
            if (IS_HELD) held[first / THREADS] = load_chunk<16>(at, bytes);
            else copy_chunk<16>(stage + TILE_M * STEP_BYTES + 16 * chunk, at, bytes);
        }
        k += STEP;
    }

    DEVICE void pass_on(char* stage, bool has_next) {
#pragma unroll
        for (int first = 0; IS_HELD && first < CHUNKS; first += THREADS) {
            const int chunk = first + threadIdx.x;
            if (chunk < CHUNKS) ((Vector<u32, 4>*)(stage + TILE_M * STEP_BYTES))[chunk] = held[first / THREADS];
        }
        if (IS_HELD && has_next) fetch(nullptr);
    }

    // Decodes a fragment of 16 lines by DEPTH.
    DEVICE void read(u32 (&quarters)[4], const char* stage, int line, int k, int lane, int step) const {
        const char* panel = stage + TILE_M * STEP_BYTES + line / 16 * PANEL_BYTES;
#pragma unroll
        for (int i = 0; i < 2; ++i) {
            const Decoder decoder(panel - CODE_BYTES / 2, ((step & 1) * STEP + k) / GROUP, 8 * i + lane / 4, level);
#pragma unroll
            for (int j = 0; j < 2; ++j) {
                quarters[2 * i + j] = decoder.pair(panel, k / 16, 8 * i + lane / 4, lane % 4, j);
            }
        }
    }
};
#else
using TileOfB = OperandTile<TILE_N, B_K_MAJOR, B_CHUNK, true, B_ROW_RUNS, B_COLUMN_RUNS>;
#endif

struct Fragments {
    Register a[A_FRAGMENTS][4], b[B_FRAGMENTS][4];

    DEVICE void read_b(const TileOfB& tile, const char* stage, int column, int k, int lane, int step) {
#pragma unroll
        for (int j = 0; j < B_FRAGMENTS; ++j) tile.read(b[j], stage, column + 16 * j, k, lane, step);
    }
};

// A lane's four sums for each 16 x 8 instruction of the warp's tile.
using Sums = PartSum[A_FRAGMENTS][2 * B_FRAGMENTS][4];

// Stores a warp's sums, 16 rows at a time. The rows pass through the warp's own patch of shared memory, so that
// neighbouring lanes store neighbouring results. The patches reuse the memory of the stages.
struct Writer {
    static constexpr int UNIT = !MIRRORS && STORE_BYTES >= 2 * sizeof(Out) ? 2 : 1;  // the results in one store
    static constexpr int ROW_LANES = WARP_N / UNIT < 32 ? WARP_N / UNIT : 32, ROWS_AT_ONCE = 32 / ROW_LANES;
    static constexpr int BATCH = 4;  // the rows whose epilogue operands a lane loads together
    const Result& result;
    int outer, inner, first_row, first_column, row_end, n;
    int lane = threadIdx.x % 32;
    Sum (*patch)[WARP_N + 2] = (Sum(*)[WARP_N + 2])shared + threadIdx.x / 32 * 16;

    // Writes to the patch the 16 rows of sums that start with the given fragment of A.
    DEVICE void take(const Sums& sums, int fragment) const {
#pragma unroll
        for (int j = 0; j < WARP_N / 4; ++j) {
            Vector<PartSum, 2 * PARTS> pair;
#pragma unroll
            for (int i = 0; i < 2 * PARTS; ++i) {
                pair.items[i] = PARTS == 2 ? sums[fragment + j % 2][j / 2][i % 2 * 2 + i / 2] : sums[fragment][j / 2][j % 2 * 2 + i];
            }
            *(decltype(pair)*)&patch[lane / 4 + j % 2 * 8][j / 2 * 8 + lane % 4 * 2] = pair;
        }
    }

    // Applies the epilogue to this lane's rows of UNIT columns of the patch, from column x, and stores them. If the
    // kernel MIRRORS, results above the diagonal are left to `mirror`.
    DEVICE void store_column(int x) const {
        const int column = first_column + x, top = lane / ROW_LANES;
        const int rows = column < n ? row_end - first_row - top : 0, above = MIRRORS ? column - first_row - top : 0;
        char* target = result.out.element(outer, inner, first_row + top, column);
#if OUT_ROW_RUNS
        char* const top_of_column = result.out.element(outer, inner, 0, column);
#endif
#pragma unroll
        for (int first = 0; first < 16; first += BATCH * ROWS_AT_ONCE) {
            OperandPairs operands[BATCH];
#pragma unroll
            for (int i = 0; i < BATCH; ++i) {
                const int row = min(first_row + top + first + i * ROWS_AT_ONCE, row_end - 1);
                operands[i] = result.load(outer, inner, row, column & ~1, n);
            }
#pragma unroll
            for (int i = 0, y = first; i < BATCH; ++i, y += ROWS_AT_ONCE) {
                auto sums = *(const Vector<Sum, UNIT>*)&patch[top + y][x];
                Vector<Out, UNIT> values;
#pragma unroll
                for (int j = 0; j < UNIT; ++j) {
                    values.items[j] = narrow<Out>(result.finish(sums.items[j], operands[i], UNIT == 2 ? j : x % 2));
                }
                if (y < rows && y >= above) *(decltype(values)*)target = values;
#if OUT_ROW_RUNS
                target = top_of_column + result.out.rows.offset(first_row + top + y + ROWS_AT_ONCE);
#else
                target += ROWS_AT_ONCE * result.out.row_stride;
#endif
            }
        }
    }

    // Stores each result under the diagonal at its transposed position too. A symmetric product's epilogue has no
    // operands, so none is loaded.
    DEVICE void mirror() const {
#if MIRRORS
        const int row = first_row + lane % 16, columns = row < n ? row - first_column : 0;
        char* target = result.out.element(outer, inner, first_column + lane / 16, row);
#pragma unroll
        for (int x = lane / 16, i = 0; i < WARP_N / 2; ++i, x += 2, target += 2 * result.out.row_stride) {
            const Out value = narrow<Out>(result.finish(patch[lane % 16][x], {}, 0));
            if (x < columns) *(Out*)target = value;
        }
#endif
    }

    DEVICE void store(const Sums& sums) {
#pragma unroll
        for (int i = 0; i < WARP_M / 16; ++i, first_row += 16) {
            if (first_row >= row_end || first_column >= n) return;
#if SEGMENT
            store_records<WARP_N>(result, [&](int j) { return sums[i][j / 4][j % 4]; }, outer, inner, first_row, row_end,
                                  first_column, n, lane);
#else
            __syncwarp();
            take(sums, i * PARTS);
            __syncwarp();
#pragma unroll 1
            for (int x = 0; x < WARP_N; x += ROW_LANES * UNIT) store_column(x + lane % ROW_LANES * UNIT);
            mirror();
#endif
        }
    }
};

// Computes and stores one tile.
DEVICE void compute(const Tile& tile, const TileOfA::Source& a_view, const TileOfB::Source& b_view, int k, int n,
                    const Result& result) {
    const int warp = threadIdx.x / 32, lane = threadIdx.x % 32;
    const int row = warp / WARPS_ACROSS * WARP_M, column = warp % WARPS_ACROSS * WARP_N;
    k = min(k, (tile.first_step + tile.steps) * STEP);  // so that the last fetches read nothing, and need no branch
    TileOfA a(a_view, tile, tile.row, tile.row_end, k);
    TileOfB b(b_view, tile, tile.column, n, k);
    // Starts to load a step into a stage. After its first step, an operand that IS_HELD is loaded by `pass_on` instead.
    const auto fetch = [&](int stage, int step, bool is_first) {
        if (!SHALLOW || is_first || step < tile.steps) {
            if (is_first || !a.IS_HELD) a.fetch(shared + stage * STAGE_BYTES);
            if (is_first || !b.IS_HELD) b.fetch(shared + stage * STAGE_BYTES);
        }
        commit_copies();
    };
    // Waits until the oldest stage is complete for the whole thread block.
    const auto await_oldest = [&](int stage, int step) {
        const bool has_next = !SHALLOW || step + 1 < tile.steps;
        a.pass_on(shared + stage * STAGE_BYTES, has_next), b.pass_on(shared + stage * STAGE_BYTES, has_next);
        wait_for_copies<STAGES - 2>();
        __syncthreads();
    };
#pragma unroll
    for (int stage = 0; stage < STAGES - 1; ++stage) fetch(stage, stage, stage == 0);
    if (threadIdx.x < TILE_M) {
        const int own_row = min(tile.row + int(threadIdx.x), tile.row_end - 1);
        result.prefetch<TILE_N>(tile.result_outer, tile.result_inner, own_row, tile.column, n);
    }
    await_oldest(0, 0);

    constexpr int TURNS = STEP * PARTS / DEPTH;  // the instructions along K in one step
    Sums sums = {};
    Fragments fragments[2];
    fragments[0].read_b(b, shared, column, 0, lane, tile.first_step);
#pragma unroll
    for (int i = 0; i < A_FRAGMENTS; ++i) TileOfA::read(fragments[0].a[i], shared, row + 16 / PARTS * i, 0, lane);
#pragma unroll 1
    for (int step = 0, stage = 0, spare = STAGES - 1; step < tile.steps; ++step) {
        // Tensor cores keep few bits of a sum of float8 products, so each step's 128 terms are summed from zero and
        // then added to the totals in ordinary arithmetic.
        Sums step_sums = {};
        Sums& target = SUMS_STEPS_APART ? step_sums : sums;
#pragma unroll
        for (int turn = 0; turn < TURNS; ++turn) {
            if (SHALLOW && turn && (tile.first_step + step) * STEP + turn * DEPTH / PARTS >= k) break;
            if (turn == TURNS - 1) {
                spare = stage;
                stage = stage == STAGES - 1 ? 0 : stage + 1;
                if (!SHALLOW || step + 1 < tile.steps) await_oldest(stage, step + 1);
            }
            const int next_k = (turn + 1) % TURNS * DEPTH;
            Fragments &ready = fragments[turn % 2], &next = fragments[1 - turn % 2];
            next.read_b(b, shared + stage * STAGE_BYTES, column, next_k, lane, tile.first_step + step + !next_k);
#pragma unroll
            for (int i = 0; i < A_FRAGMENTS; ++i) {  // each new fragment of A can reuse a spent one's registers
                TileOfA::read(next.a[i], shared + stage * STAGE_BYTES, row + 16 / PARTS * i, next_k, lane);
#pragma unroll
                for (int j = 0; j < 2 * B_FRAGMENTS; ++j) {
                    multiply(target[i][j], ready.a[i], ready.b[j / 2][j % 2 * 2], ready.b[j / 2][j % 2 * 2 + 1]);
                }
            }
            if (turn == 0) fetch(spare, step + STAGES - 1, false);
        }
#pragma unroll
        for (int i = 0; SUMS_STEPS_APART && i < WARP_M * WARP_N / 32; ++i) (&sums[0][0][0])[i] += (&step_sums[0][0][0])[i];
    }
    wait_for_copies<0>();
    let_next_launch_start();
    __syncthreads();
    Writer{result, tile.result_outer, tile.result_inner, tile.row + row, tile.column + column, tile.row_end, n}
        .store(sums);
}

// This kernel is not launched early, while the launch ahead of it still runs. It has no set-up to overlap, and its
// blocks would crowd onto the SMs that happened to be free.
// RESIDENT_BLOCKS tells ptxas how many blocks are to share an SM. Without it, ptxas spills to make room for one more.
extern "C" __global__ void __launch_bounds__(THREADS, RESIDENT_BLOCKS)
mma(const __grid_constant__ TileOfA::Source a, const __grid_constant__ TileOfB::Source b, int k,
    const __grid_constant__ Jobs jobs, const __grid_constant__ Result result, const __grid_constant__ View marks) {
    Schedule schedule{int(blockIdx.x)};
    Tile tile;
    if (!schedule.next(jobs, tile)) return;
#if MARKED_SIDE
    // A marked product computes only those squares of the result whose entry in `marks` is not 0.
    static_assert(MARKED_SIDE % TILE_M == 0 && MARKED_SIDE % TILE_N == 0);
    if (!*(const int*)marks.element(tile.outer, tile.inner, tile.row / MARKED_SIDE, tile.column / MARKED_SIDE)) return;
#endif
    compute(tile, a, b, GROUP_STEP ? tile.depth : k, jobs.n, result);
}
