// Copies up to two operands into the form that tensor cores read: converted, perhaps transposed, with aligned rows.
//
// A thread writes one chunk of 16 bytes. A thread block covers 2^row_shift chunks of each of THREADS >> row_shift rows,
// a shape that staging.py chooses so that neighbouring threads follow the source's contiguous axis as far as they can.
// The first `first_blocks` blocks copy the first operand, and the rest the second.

struct Copy {
    View source, target;
    int rows, columns;
    int row_shift;  // 2^row_shift threads of a block share a row
    Divisor blocks_across, blocks_down, inner;  // the blocks across and down a matrix, and the inner batch size
};

// Copies this thread's chunk. CONTIGUOUS means that the source's rows are contiguous and need no conversion.
template <class Source, class Target, class Work, bool CONTIGUOUS>
DEVICE void copy_chunk(const Copy& job, int block) {
    constexpr int COUNT = 16 / sizeof(Target);
    const int chunk = (job.blocks_across.peel(block) << job.row_shift) + (threadIdx.x & (1 << job.row_shift) - 1);
    const int row = job.blocks_down.peel(block) * (THREADS >> job.row_shift) + (threadIdx.x >> job.row_shift);
    const int inner = job.inner.peel(block), column = chunk * COUNT;
    const char* source = job.source.row(block, inner, row) + column * job.source.column_stride;
    char* target = job.target.row(block, inner, row) + 16ll * chunk;
    wait_for_earlier_launch();
    let_next_launch_start();
    if (row >= job.rows || column >= job.columns) return;

    // Away from the ends of a row, whole aligned words can be read and shifted into place.
    if (CONTIGUOUS && chunk > 0 && column + COUNT + 4 / int(sizeof(Target)) <= job.columns) {
        const u32* words = (const u32*)(source - u64(source) % 4);
        const u32 shift = 8 * (u64(source) % 4);
        Vector<u32, 4> shifted;
#pragma unroll
        for (int i = 0; i < 4; ++i) shifted.items[i] = __funnelshift_r(words[i], words[i + 1], shift);
        *(Vector<u32, 4>*)target = shifted;
        return;
    }
    Source elements[COUNT];
#pragma unroll
    for (int i = 0; i < COUNT; ++i) {
        elements[i] = *(const Source*)source;
        if (column + i + 1 < job.columns) source += job.source.column_stride;
    }
    Vector<Target, COUNT> converted;
#pragma unroll
    for (int i = 0; i < COUNT; ++i) converted.items[i] = narrow<Target>(Work(widen(elements[i])));
    *(Vector<Target, COUNT>*)target = converted;
}

extern "C" __global__ void __launch_bounds__(THREADS) copy(const Copy first, const Copy second, int first_blocks) {
    if (blockIdx.x < first_blocks) {
        copy_chunk<FirstSource, FirstTarget, FirstWork, FIRST_CONTIGUOUS>(first, blockIdx.x);
    } else {
        copy_chunk<SecondSource, SecondTarget, SecondWork, SECOND_CONTIGUOUS>(second, blockIdx.x - first_blocks);
    }
}
