// Sorts the tokens' choices by expert, and writes the lists that `Routes` in ops/experts/layer.py describes.
//
// This is a stable counting sort in one launch. Each thread block places `share` consecutive choices. It first counts
// all the choices for itself, which tells it the row of its own first choice of each expert. A choice of an expert
// that does not exist is counted for one more expert, after the last.

struct Choices {
    View index, table;
    Divisor top;  // the choices of one token
    int count, share, experts;

    DEVICE int expert_of(int choice) const {
        const int place = top.peel(choice);
        const Index expert = *(const Index*)index.element(0, 0, choice, place);
        return expert < 0 || expert > experts ? experts : expert;
    }
};

extern __shared__ int counters[];

extern "C" __global__ void __launch_bounds__(1024) sort(const Choices choices) {
    const int experts = choices.experts, count = choices.count, warp = threadIdx.x / 32, lane = threadIdx.x % 32;
    const int first = blockIdx.x * choices.share, last = min(first + choices.share, count);
    // For each expert, these count the choices before this block's first, and all the others.
    int *before = counters, *others = counters + experts + 1, *ends = (int*)choices.table.base;
    for (int i = threadIdx.x; i < 2 * (experts + 1); i += blockDim.x) counters[i] = 0;
    __syncthreads();
    wait_for_earlier_launch();
    let_next_launch_start();

    constexpr int BATCH = 8;  // the loads that a thread keeps in flight
    int own = first + threadIdx.x < last ? choices.expert_of(first + threadIdx.x) : -1;
    for (int start = threadIdx.x; start < count; start += BATCH * blockDim.x) {
        int found[BATCH];
#pragma unroll
        for (int i = 0, choice = start; i < BATCH; ++i, choice += blockDim.x) found[i] = choice < count ? choices.expert_of(choice) : -1;
#pragma unroll
        for (int i = 0, choice = start; i < BATCH; ++i, choice += blockDim.x) {
            if (found[i] >= 0) atomicAdd((choice < first ? before : others) + found[i], 1);
        }
    }
    __syncthreads();

    // One warp turns the counts into rows. Each of its lanes takes several consecutive experts.
    int* next_rows = before;
    if (warp == 0) {
        const int run = experts / 32 + 1, begin = lane * run, end = min(begin + run, experts + 1);
        int total = 0;
        for (int expert = begin; expert < end; ++expert) total += before[expert] + others[expert];
        int row = running_sum(total) - total;
        for (int expert = begin; expert < end; ++expert) {
            next_rows[expert] = row += before[expert];
            row += others[expert];
            if (blockIdx.x == 0 && expert < experts) ends[expert] = row;
        }
    }

    // The warps take turns, so that each expert's choices keep their order.
    for (int start = first; start < last; start += blockDim.x) {
        const int choice = start + threadIdx.x;
        if (start > first) own = choice < last ? choices.expert_of(choice) : -1;
        const u32 alike = __match_any_sync(~0u, own);
        const int rank = __popc(alike & (1u << lane) - 1);
        int row = 0;
        for (int turn = 0; 32 * turn < min(last - start, int(blockDim.x)); ++turn) {
            __syncthreads();
            if (turn == warp && own >= 0 && rank == 0) row = atomicAdd(next_rows + own, __popc(alike));
        }
        row = __shfl_sync(~0u, row, __ffs(alike) - 1) + rank;
        if (own < 0) continue;
        int* lists = ends + experts;
        lists[row] = choice, lists[count + row] = choices.top.quotient(choice), lists[2 * count + choice] = row;
    }
}
