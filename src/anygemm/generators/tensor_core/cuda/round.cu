// Rounds the rows of A to float8 e4m3, with a float32 scale for each 128 elements, to meet float8 weights.
//
// A thread takes 16 elements, and stores them in the order of a slab of the weights (see core/encoding.py). Eight
// neighbouring threads share a scale. The rounded rows are padded with zeros to a multiple of 128.

struct Round {
    View source, target;
    View scales;  // has a row for each 128 elements of K, and a column for each row of A
    int k;
    i64 threads;  // the threads that have work
    int slabs, rows, inner;  // the threads for one row, the rows of one matrix, and the inner batch size
};

// Returns two float8 values in the low 16 bits, `low` first.
DEVICE u32 float8_pair(f32 low, f32 high) {
    u16 pair;
    asm("cvt.rn.satfinite.e4m3x2.f32 %0, %1, %2;" : "=h"(pair) : "f"(high), "f"(low));
    return pair;
}

extern "C" __global__ void __launch_bounds__(THREADS) round_rows(const Round job) {
    const i64 thread = i64(blockIdx.x) * THREADS + threadIdx.x;
    const u32 line = thread / job.slabs, matrix = line / job.rows;
    const int k = (thread - i64(line) * job.slabs) * 16, row = line - matrix * job.rows;
    const int outer = matrix / job.inner, inner = matrix - outer * job.inner;
    const int count = thread < job.threads ? job.k - k : 0;
    wait_for_earlier_launch();
    let_next_launch_start();

    Vector<Source, 16> loaded{};
    const char* source = job.source.element(outer, inner, row, k);
    if (ALIGNED && count >= 16) {
        loaded = *(const Vector<Source, 16>*)source;
    } else {
#pragma unroll
        for (int i = 0; i < 16; ++i) {
            if (i < count) loaded.items[i] = *(const Source*)(source + i * job.source.column_stride);
        }
    }
    // The magnitudes are compared as integers, so that NaN counts as the largest.
    u32 largest = 0;
#pragma unroll
    for (int i = 0; i < 16; ++i) largest = max(largest, bits_of(fabsf(widen(loaded.items[i]))));
#pragma unroll
    for (int other = 1; other < 8; other *= 2) largest = max(largest, __shfl_xor_sync(~0u, largest, other));
    if (thread >= job.threads) return;

    // The largest element becomes 448. The scale is at least the smallest normal float32, so its reciprocal is finite.
    const f32 scale = from_bits(max(bits_of(from_bits(largest) * (1 / 448.0f)), 1u << 23)), inverse = 1 / scale;
    const auto pair = [&](int i) {
        return float8_pair(widen(loaded.items[i]) * inverse, widen(loaded.items[i + 8]) * inverse);
    };
    Vector<u32, 4> quads;
#pragma unroll
    for (int quad = 0; quad < 4; ++quad) quads.items[quad] = pair(2 * quad) | pair(2 * quad + 1) << 16;
    *(Vector<u32, 4>*)job.target.element(outer, inner, row, k) = quads;
    if (k % 128 == 0) *(f32*)job.scales.element(outer, inner, k / 128, row) = scale;
}
