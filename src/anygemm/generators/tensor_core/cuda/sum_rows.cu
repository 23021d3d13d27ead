// Adds up rows that a list picks: target[row] = sum over j of weights[row, j] * source[picks[row, j]], in the order of j.
//
// A thread takes WIDTH neighbouring elements of each of ROWS rows, and loads their TERMS terms together.

struct RowSums {
    View source, picks, weights, target;
    int rows, columns;
    Divisor blocks_in_row;
};

extern "C" __global__ void sum_rows(const RowSums job) {
    int block = blockIdx.x;
    const int column = (job.blocks_in_row.peel(block) * blockDim.x + threadIdx.x) * WIDTH, first_row = block * ROWS;
    wait_for_earlier_launch();
    let_next_launch_start();
    if (column >= job.columns) return;

    Work totals[ROWS][WIDTH] = {};
#pragma unroll
    for (int y = 0; y < ROWS; ++y) {
        const int row = min(first_row + y, job.rows - 1);
#pragma unroll 8
        for (int term = 0; term < TERMS; ++term) {
            const int pick = *(const int*)job.picks.element(0, 0, row, term);
            const Work weight = HAS_WEIGHTS ? Work(widen(*(const Weight*)job.weights.element(0, 0, row, term))) : 1;
            const auto items = *(const Vector<Item, WIDTH>*)job.source.element(0, 0, pick, column);
#pragma unroll
            for (int i = 0; i < WIDTH; ++i) totals[y][i] += weight * widen(items.items[i]);
        }
    }
#pragma unroll
    for (int y = 0; y < ROWS; ++y) {
        Vector<Item, WIDTH> results;
#pragma unroll
        for (int i = 0; i < WIDTH; ++i) results.items[i] = narrow<Item>(totals[y][i]);
        if (first_row + y < job.rows) *(decltype(results)*)job.target.element(0, 0, first_row + y, column) = results;
    }
}
