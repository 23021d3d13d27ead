// Rounds the rows of A to float8 e4m3, with a scale for each 128 elements (a block), to meet float8 weights.
//
// A block's scale is its row's scale times a ratio. float8 has its own exponent, so a block whose largest element is
// within a factor of 64 of the row's gains next to nothing from a smaller scale. Its ratio is then exactly 1. A
// row's scale is stored negated if any of its ratios is not 1, and wgmma_sum.cuh ignores the ratios of other rows.
//
// A thread block takes one row. It finds the row's largest magnitude, and reads the row again to round it. A thread
// takes 16 elements at a time, and stores them in the order of a slab of the weights (see core/encoding.py). The
// rounded row is padded with zeros to whole blocks.

struct Round {
    View source, target;
    View ratios, scales;  // each has a column for each row of A, and `ratios` a row for each block
    int k;
    Divisor rows, inner;  // the rows of one matrix, and the inner batch size
};

using Slab = Vector<Source, 16>;

// Loads the 16 elements from `k` on, with zeros past the end of the row.
DEVICE Slab slab_at(const Round& job, const char* row, int k) {
    const char* source = row + k * job.source.column_stride;
    if (ALIGNED && k + 16 <= job.k) return *(const Slab*)source;
    Slab slab{};
#pragma unroll
    for (int i = 0; i < 16; ++i) {
        if (k + i < job.k) slab.items[i] = *(const Source*)(source + i * job.source.column_stride);
    }
    return slab;
}

// Returns the bits of the largest magnitude. Compared as integers, NaN counts as the largest.
DEVICE u32 largest_in(const Slab& slab) {
    u32 largest = 0;
#pragma unroll
    for (int i = 0; i < 16; ++i) largest = max(largest, bits_of(fabsf(widen(slab.items[i]))));
    return largest;
}

// Returns the scale that makes this magnitude 448. It is at least the smallest normal float32, so it has a reciprocal.
DEVICE f32 scale_for(u32 largest) { return from_bits(max(bits_of(from_bits(largest) * (1 / 448.0f)), 1u << 23)); }

// Returns two float8 values in the low 16 bits, `low` first.
DEVICE u32 float8_pair(f32 low, f32 high) {
    u16 pair;
    asm("cvt.rn.satfinite.e4m3x2.f32 %0, %1, %2;" : "=h"(pair) : "f"(high), "f"(low));
    return pair;
}

extern "C" __global__ void __launch_bounds__(THREADS) round_rows(const Round job) {
    __shared__ u32 largest_by_warp[THREADS / 32];
    int outer = blockIdx.x;
    const int row = job.rows.peel(outer), inner = job.inner.peel(outer), lane = threadIdx.x % 32;
    const char* source = job.source.row(outer, inner, row);
    wait_for_earlier_launch();
    let_next_launch_start();

    u32 largest = 0;
    for (int k = 16 * threadIdx.x; k < job.k; k += 16 * THREADS) {
        largest = max(largest, largest_in(slab_at(job, source, k)));
    }
    largest = __reduce_max_sync(~0u, largest);
    if (lane == 0) largest_by_warp[threadIdx.x / 32] = largest;
    __syncthreads();
    const f32 row_scale = scale_for(__reduce_max_sync(~0u, largest_by_warp[lane % (THREADS / 32)]));

    // Eight neighbouring lanes share a block, and a warp leaves the loop together.
    bool has_ratios = false;
    for (int k = 16 * threadIdx.x; (k & -512) < job.k; k += 16 * THREADS) {
        const Slab slab = slab_at(job, source, k);
        u32 own = largest_in(slab);
#pragma unroll
        for (int other = 1; other < 8; other *= 2) own = max(own, __shfl_xor_sync(~0u, own, other));
        if ((k & -128) >= job.k) continue;
        const f32 least = fmaxf(scale_for(own) / row_scale, 0x1p-64f), ratio = own && least < 1 / 64.0f ? least : 1;
        const f32 inverse = 1 / (row_scale * ratio);
        const auto pair = [&](int i) {
            return float8_pair(widen(slab.items[i]) * inverse, widen(slab.items[i + 8]) * inverse);
        };
        Vector<u32, 4> quads;
#pragma unroll
        for (int quad = 0; quad < 4; ++quad) quads.items[quad] = pair(2 * quad) | pair(2 * quad + 1) << 16;
        *(Vector<u32, 4>*)job.target.element(outer, inner, row, k) = quads;
        if (k % 128 == 0) *(f32*)job.ratios.element(outer, inner, k / 128, row) = ratio;
        has_ratios |= ratio != 1;
    }
    has_ratios = __syncthreads_or(has_ratios);
    if (threadIdx.x == 0) *(f32*)job.scales.element(outer, inner, 0, row) = has_ratios ? -row_scale : row_scale;
}
