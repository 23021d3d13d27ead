// Splits a float32 operand into two float16 matrices, so that x = 2^exponent * (high + low / 2^11). Each line (a row of
// A or a column of B) has its own exponent, which puts its largest element just under 2^15. `high` and `low` keep the
// operand's layout.
//
// A thread block takes whole lines. It first finds each line's largest and smallest magnitudes. It then reads the lines
// again to split them, backwards, because the end that it read last is still in the cache. A thread moves WIDTH
// neighbouring elements at a time: these belong to one line if K_MAJOR, and to WIDTH lines otherwise.

// An element that is up to this many powers of two under the largest of its line still keeps all of its bits. A line
// with a smaller non-zero element is called wide, and wgmma_split.cuh checks the sums that such a line takes part in.
constexpr int EXACT_BINADES = 26;
constexpr int OWN_LINES = K_MAJOR ? 1 : WIDTH;  // the lines that one thread works on

struct Split {
    View source, high, low, scales;  // the rows of the first three run along the contiguous axis
    int lines, k;
    int row_shift;  // 2^row_shift threads of a block share a row
    Divisor blocks, inner;  // the thread blocks for one matrix, and the inner batch size
};

extern "C" __global__ void __launch_bounds__(THREADS) split(const Split job) {
    // Each line's extreme magnitudes, as float32 bits. `smallest` holds the bits minus 1, so a zero wraps and never
    // wins.
    __shared__ u32 largest[THREADS], smallest[THREADS];
    const int row_threads = 1 << job.row_shift, rows = THREADS >> job.row_shift;
    const int along = (threadIdx.x & row_threads - 1) * WIDTH, down = threadIdx.x >> job.row_shift;
    const int slot = K_MAJOR ? down : along, first_k = K_MAJOR ? along : down;
    const int k_stride = K_MAJOR ? row_threads * WIDTH : rows;
    int outer = blockIdx.x;
    const int line = job.blocks.peel(outer) * (K_MAJOR ? rows : row_threads * WIDTH) + slot;
    const int inner = job.inner.peel(outer);
    const int turns = line < job.lines ? (job.k - first_k + k_stride - 1) / k_stride : 0;
    const auto place = [&](const View& view, int turn) {
        const int k = first_k + turn * k_stride;
        return view.row(outer, inner, K_MAJOR ? line : k) + (K_MAJOR ? k : line) * view.column_stride;
    };
    largest[threadIdx.x] = 0, smallest[threadIdx.x] = ~0u;
    __syncthreads();
    wait_for_earlier_launch();
    let_next_launch_start();

    u32 top[OWN_LINES], bottom[OWN_LINES];
#pragma unroll
    for (int i = 0; i < OWN_LINES; ++i) top[i] = 0, bottom[i] = ~0u;
#pragma unroll 4
    for (int turn = 0; turn < turns; ++turn) {
        const auto values = *(const Vector<u32, WIDTH>*)place(job.source, turn);
#pragma unroll
        for (int i = 0; i < WIDTH; ++i) {
            const u32 magnitude = values.items[i] & 0x7fffffff;
            top[i % OWN_LINES] = max(top[i % OWN_LINES], magnitude);
            bottom[i % OWN_LINES] = min(bottom[i % OWN_LINES], magnitude - 1);
        }
    }
#pragma unroll
    for (int i = 0; i < OWN_LINES; ++i) {
        atomicMax(largest + slot + i, top[i]);
        atomicMin(smallest + slot + i, bottom[i]);
    }
    __syncthreads();

    f32 factors[OWN_LINES][2];  // 2^-exponent as two factors, since it may be outside float32's range
#pragma unroll
    for (int i = 0; i < OWN_LINES; ++i) {
        // 127 is float32's exponent bias, and 14 scales the largest element to between 2^14 and 2^15.
        const int binade = largest[slot + i] >> 23, exponent = binade - 127 - 14;
        const bool wide = int(smallest[slot + i] >> 23) < binade - EXACT_BINADES;
        if (first_k == 0 && line < job.lines) *(int*)job.scales.row(outer, inner, line + i) = 2 * exponent + wide;
        factors[i][0] = from_bits(127 - exponent / 2 << 23);
        factors[i][1] = from_bits(127 - (exponent - exponent / 2) << 23);
    }
    constexpr int BATCH = 4;  // the loads that a thread keeps in flight
    for (int last = turns - 1; last >= 0; last -= BATCH) {
        Vector<f32, WIDTH> values[BATCH];
#pragma unroll
        for (int j = 0; j < BATCH; ++j) values[j] = *(const Vector<f32, WIDTH>*)place(job.source, max(last - j, 0));
#pragma unroll
        for (int j = 0; j < BATCH; ++j) {
            Vector<f16, WIDTH> high, low;
#pragma unroll
            for (int i = 0; i < WIDTH; ++i) {
                const f32 scaled = values[j].items[i] * factors[i % OWN_LINES][0] * factors[i % OWN_LINES][1];
                high.items[i] = narrow<f16>(scaled);
                low.items[i] = narrow<f16>((scaled - widen(high.items[i])) * 0x1p11f);
            }
            if (j > last) break;
            *(Vector<f16, WIDTH>*)place(job.high, last - j) = high;
            *(Vector<f16, WIDTH>*)place(job.low, last - j) = low;
        }
    }
}
