// The second launch of split-K. It adds up the partial sums of the slices of K, always in the same order, and applies
// the epilogue.
//
// A thread block takes blockDim.x pairs of neighbouring results. Each pair has blockDim.y threads, which each add some
// of its slices and then combine their subtotals through shared memory.

struct Slices {
    View sums;  // the slices lie along the outer batch axis, and rows are padded to whole pairs
    int count, n, pairs;  // the number of slices, of columns, and of pairs in the whole result
    Divisor pairs_in_row, m, inner;
};

extern "C" __global__ void __launch_bounds__(THREADS) reduce(const Slices slices, const Result result) {
    __shared__ Vector<Sum, 2> subtotals[THREADS];
    const int pair = blockIdx.x * blockDim.x + threadIdx.x;
    int outer = min(pair, slices.pairs - 1);
    const int column = 2 * slices.pairs_in_row.peel(outer);
    const int row = slices.m.peel(outer), inner = slices.inner.peel(outer);
    wait_for_earlier_launch();
    let_next_launch_start();

    Vector<Sum, 2> total = {};
    const auto add = [&](Vector<Sum, 2> term) {
        add_to(total.items[0], term.items[0]), add_to(total.items[1], term.items[1]);
    };
    constexpr int BATCH = 8;  // the loads that a thread keeps in flight
    for (int first = threadIdx.y; first < slices.count; first += BATCH * blockDim.y) {
        Vector<Sum, 2> terms[BATCH] = {};
#pragma unroll
        for (int i = 0; i < BATCH; ++i) {
            const int slice = first + i * blockDim.y;
            const Sum* sums = (const Sum*)slices.sums.row(outer * slices.count + slice, inner, row) + column;
            if (slice < slices.count) terms[i] = *(const Vector<Sum, 2>*)sums;
        }
#pragma unroll
        for (int i = 0; i < BATCH; ++i) add(terms[i]);
    }
    subtotals[threadIdx.y * blockDim.x + threadIdx.x] = total;
    __syncthreads();
    if (threadIdx.y > 0 || pair >= slices.pairs) return;
    for (int other = 1; other < blockDim.y; ++other) add(subtotals[other * blockDim.x + threadIdx.x]);
    result.store_pair(total.items[0], total.items[1], outer, inner, row, column, slices.n);
}
