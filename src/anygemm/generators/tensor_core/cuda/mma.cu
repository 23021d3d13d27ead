// A product on mma.sync, for compute capability 8.0 and later.
//
// A block computes a TILE_M x TILE_N tile, and each of its warps a WARP_M x WARP_N part. All threads fill a ring of
// STAGES stages with cp.async, each holding 128 bytes of K, and one barrier a step both publishes the oldest stage and
// frees the one before it. Fragments are read one instruction's depth ahead of the products that use them.

constexpr int STEP_BYTES = 128, STEP = STEP_BYTES / sizeof(Item);
constexpr int STAGE_BYTES = (TILE_M + TILE_N) * STEP_BYTES;
constexpr int WARPS_ACROSS = TILE_N / WARP_N, THREADS = 32 * TILE_M / WARP_M * WARPS_ACROSS;
extern __shared__ __align__(128) char shared[];

// An operand's tile of LINES lines (rows of A, columns of B), in a stage just as it lies in memory.
template <int LINES, bool K_MAJOR, bool IS_B>
struct OperandTile {
    static constexpr int ROWS = K_MAJOR ? LINES : STEP, ROW_BYTES = K_MAJOR ? STEP_BYTES : LINES * sizeof(Item);
    static constexpr int ROW_THREADS = ROW_BYTES / 16, ROWS_AT_ONCE = THREADS / ROW_THREADS;
    static constexpr bool BY_LDMATRIX = sizeof(Register) == 4 && (K_MAJOR || sizeof(Item) == 2);

    // Rows are swizzled, so that a read of eight rows by 16 bytes, or of four by 32, meets no bank twice.
    static DEVICE int swizzled(int row, int byte) {
        constexpr bool FOUR_ROWS = sizeof(Item) == 8 || (sizeof(Item) == 4 && !K_MAJOR);
        return row * ROW_BYTES + (byte ^ (FOUR_ROWS ? row % 4u * 32 : row % 8u * 16) % ROW_BYTES);
    }

    const char* source;  // this thread's first chunk of the next step
    i64 row_stride;
    int rows_left, items_left;  // from there to the operand's edges

    DEVICE OperandTile(const View& view, const Tile& tile, int line, int lines, int k) : row_stride(view.row_stride) {
        const int first_k = tile.first_step * STEP;
        const int row = (K_MAJOR ? line : first_k) + threadIdx.x / ROW_THREADS;
        const int item = (K_MAJOR ? first_k : line) + threadIdx.x % ROW_THREADS * (16 / sizeof(Item));
        source = view.row(tile.outer, tile.inner, row) + i64(item) * sizeof(Item);
        rows_left = (K_MAJOR ? lines : k) - row;
        items_left = (K_MAJOR ? k : lines) - item;
    }

    // Starts the copy of the next step. What lies past an edge is not read, and arrives as zeros.
    DEVICE void fetch(const char* start) {
        const int bytes = min(max(items_left, 0), int(16 / sizeof(Item))) * sizeof(Item);
#pragma unroll
        for (int row = 0; row < ROWS; row += ROWS_AT_ONCE) {
            const int offset = swizzled(row + threadIdx.x / ROW_THREADS, threadIdx.x % ROW_THREADS * 16);
            asm volatile("cp.async.cg.shared.global.L2::128B [%0], [%1], 16, %2;"
                         ::"r"(shared_address(start) + offset), "l"(source + row * row_stride),
                           "r"(row < rows_left ? bytes : 0) : "memory");
        }
        source += K_MAJOR ? STEP_BYTES : STEP * row_stride;
        (K_MAJOR ? items_left : rows_left) -= STEP;
    }

    // Reads 16 lines by DEPTH as four quarters. A wants the two halves of the lines side by side, B those of K.
    static DEVICE void read(Register (&quarters)[4], const char* start, int line, int k, int lane) {
        const auto line_of = [&](int quarter) { return line + 8 * (IS_B ? quarter / 2 : quarter % 2); };
        const auto k_of = [&](int quarter) { return k + DEPTH / 2 * (IS_B ? quarter % 2 : quarter / 2); };
        const auto place = [&](int line, int k) {
            return start + (K_MAJOR ? swizzled(line, k * sizeof(Item)) : swizzled(k, line * sizeof(Item)));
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
        } else {
#pragma unroll
            for (int i = 0; i < 4; ++i) {
                const char* item = place(line_of(i) + lane / 4, k_of(i) + lane % 4);
                quarters[i] = sizeof(Item) == sizeof(Register) ? *(const Register*)item : Register(*(const f32*)item);
            }
        }
#pragma unroll
        for (int i = 0; ROUNDS_TO_TF32 && i < 4; ++i) {
            asm("cvt.rna.tf32.f32 %0, %1;" : "=r"(words[i]) : "f"(from_bits(words[i])));
        }
    }
};

using TileOfA = OperandTile<TILE_M, A_K_MAJOR, false>;
using TileOfB = OperandTile<TILE_N, B_K_MAJOR, true>;

struct Fragments {
    Register a[WARP_M / 16][4], b[WARP_N / 16][4];

    DEVICE void read(const char* stage, int row, int column, int k, int lane) {
#pragma unroll
        for (int i = 0; i < WARP_M / 16; ++i) TileOfA::read(a[i], stage, row + 16 * i, k, lane);
#pragma unroll
        for (int j = 0; j < WARP_N / 16; ++j) {
            TileOfB::read(b[j], stage + TILE_M * STEP_BYTES, column + 16 * j, k, lane);
        }
    }
};

DEVICE void compute(const Tile& tile, const View& a_view, const View& b_view, int k, int n, const Result& result) {
    const int warp = threadIdx.x / 32, lane = threadIdx.x % 32;
    const int row = warp / WARPS_ACROSS * WARP_M, column = warp % WARPS_ACROSS * WARP_N;
    k = min(k, (tile.first_step + tile.steps) * STEP);  // so that the last fetches read nothing, and need no branch
    TileOfA a(a_view, tile, tile.row, tile.row_end, k);
    TileOfB b(b_view, tile, tile.column, n, k);
    const auto fetch = [&](int stage) {
        a.fetch(shared + stage * STAGE_BYTES);
        b.fetch(shared + stage * STAGE_BYTES + TILE_M * STEP_BYTES);
        asm volatile("cp.async.commit_group;" ::: "memory");
    };
    const auto await_oldest = [] {
        asm volatile("cp.async.wait_group %0;" ::"n"(STAGES - 2) : "memory");
        __syncthreads();
    };
#pragma unroll
    for (int stage = 0; stage < STAGES - 1; ++stage) fetch(stage);
    await_oldest();

    constexpr int TURNS = STEP / DEPTH;
    Sum sums[WARP_M / 16][WARP_N / 8][4] = {};
    Fragments fragments[2];
    fragments[0].read(shared, row, column, 0, lane);
#pragma unroll 1
    for (int step = 0, stage = 0, spare = STAGES - 1; step < tile.steps; ++step) {
#pragma unroll
        for (int turn = 0; turn < TURNS; ++turn) {
            if (turn == TURNS - 1) {
                await_oldest();
                spare = stage;
                stage = stage == STAGES - 1 ? 0 : stage + 1;
            }
            const int next_k = (turn + 1) % TURNS * DEPTH;
            fragments[1 - turn % 2].read(shared + stage * STAGE_BYTES, row, column, next_k, lane);
            const Fragments& ready = fragments[turn % 2];
#pragma unroll
            for (int i = 0; i < WARP_M / 16; ++i) {
#pragma unroll
                for (int j = 0; j < WARP_N / 8; ++j) {
                    multiply(sums[i][j], ready.a[i], ready.b[j / 2][j % 2 * 2], ready.b[j / 2][j % 2 * 2 + 1]);
                }
            }
            if (turn == 0) fetch(spare);
        }
    }
    asm volatile("cp.async.wait_group 0;" ::: "memory");

#pragma unroll
    for (int i = 0; i < WARP_M / 8; ++i) {
        const int result_row = tile.row + row + 8 * i + lane / 4;
#pragma unroll
        for (int j = 0; j < WARP_N / 8; ++j) {
            const int result_column = tile.column + column + 8 * j + lane % 4 * 2;
            const Sum* pair = sums[i / 2][j] + i % 2 * 2;
            if (result_row < tile.row_end && result_column < n) {
                result.store_pair(pair[0], pair[1], tile.result_outer, tile.result_inner, result_row, result_column, n);
            }
        }
    }
}

// sm_120 has shared memory for two blocks at most. Unless told so, ptxas spills to leave registers for four.
extern "C" __global__ void __launch_bounds__(THREADS, __CUDA_ARCH__ >= 1200)
mma(const View a, const View b, int k, const __grid_constant__ Jobs jobs, const __grid_constant__ Result result) {
    wait_for_earlier_launch();
    Schedule schedule{int(blockIdx.x)};
    Tile tile;
    if (schedule.next(jobs, tile)) compute(tile, a, b, k, jobs.n, result);
}
