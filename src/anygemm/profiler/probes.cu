// The profiler's helper kernels fill operands, flush L2, gather samples and compute reference sums. cuda.py launches
// them. None is tiled: each is a grid-stride loop, in which a thread handles one word or byte at a time, except that in
// `reference` a warp computes one partial sum in registers. Types are run-time arguments, so one binary serves
// every case.

using u64 = unsigned long long;

#define FOR_EACH(index, count) \
    for (u64 index = blockIdx.x * blockDim.x + threadIdx.x; index < (count); index += gridDim.x * blockDim.x)

// Fills `count` 16-byte words of `target` by repeating a pattern of `period` words.
extern "C" __global__ void repeat(uint4* target, const uint4* pattern, u64 count, u64 period) {
    FOR_EACH(i, count) target[i] = pattern[i % period];
}

// Reads a buffer larger than the L2 cache. That evicts the operands and, unlike writing, leaves nothing to write back.
extern "C" __global__ void evict(uint4* buffer, u64 count) {
    unsigned bits = 0;
    FOR_EACH(i, count) {
        uint4 word = buffer[i];
        bits ^= word.x ^ word.y ^ word.z ^ word.w;
    }
    if (bits == 0x9e3779b9) buffer->x = bits;  // an arbitrary test, so that the compiler keeps the loads
}

// Copies the `count` elements at the given byte offsets in `source` to consecutive places in `target`.
extern "C" __global__ void gather(char* target, const char* source, const u64* offsets, u64 count, u64 itemsize) {
    FOR_EACH(i, count * itemsize) target[i] = source[offsets[i / itemsize] + i % itemsize];
}

// How an element is read. The order must match `_decoder` in cuda.py.
enum Encoding : u64 { TABLE8, TABLE16, INT32, UINT32, INT64, UINT64, FLOAT32, FLOAT64, COMPLEX64, COMPLEX128 };

struct Number {
    double real, imaginary;
    u64 whole;  // the exact value modulo 2^64, which is used for integer types
};

template <typename T>
__device__ T at(const char* address) {
    return *reinterpret_cast<const T*>(address);
}

template <typename T>
__device__ Number real(T value) {
    return {double(value), 0, u64((long long)value)};
}

// Reads one element. A 1-byte or 2-byte type is looked up in a table of all its values, which the host made with NumPy.
__device__ Number read(const char* address, u64 encoding, const double* table) {
    switch (encoding) {
        case TABLE8: return real(table[at<unsigned char>(address)]);
        case TABLE16: return real(table[at<unsigned short>(address)]);
        case INT32: return real(at<int>(address));
        case UINT32: return real(at<unsigned>(address));
        case INT64: return real(at<long long>(address));
        case UINT64: return real(at<u64>(address));
        case FLOAT32: return real(at<float>(address));
        case FLOAT64: return real(at<double>(address));
        case COMPLEX64: return {at<float>(address), at<float>(address + 4), 0};
        default: return {at<double>(address), at<double>(address + 8), 0};
    }
}

struct Sums {
    Number total;
    double magnitude;  // the sum of the terms' absolute values
};

// Computes sampled elements of A @ B in 64-bit arithmetic. Each sample's dot product is split among `stretches` warps,
// which take 32 terms at a time in rotation. Each warp stores one partial sum, and the host adds those up.
// `offsets` holds the byte offset of every sample's row in A, followed by that of every sample's column in B.
extern "C" __global__ void reference(Sums* sums, const u64* offsets, const char* a, const char* b,
                                     const double* a_table, const double* b_table, u64 a_encoding, u64 b_encoding,
                                     u64 a_stride, u64 b_stride, u64 samples, u64 stretches, u64 k) {
    FOR_EACH(thread, samples * stretches * 32) {
        u64 warp = thread / 32, sample = warp / stretches;
        Sums sum = {};
        for (u64 i = thread % (stretches * 32); i < k; i += stretches * 32) {
            Number x = read(a + offsets[sample] + i * a_stride, a_encoding, a_table);
            Number y = read(b + offsets[samples + sample] + i * b_stride, b_encoding, b_table);
            double real = x.real * y.real, imaginary = 0;
            if (a_encoding >= COMPLEX64 || b_encoding >= COMPLEX64) {
                real -= x.imaginary * y.imaginary;
                imaginary = x.real * y.imaginary + x.imaginary * y.real;
            }
            sum.total.real += real;
            sum.total.imaginary += imaginary;
            sum.total.whole += x.whole * y.whole;
            sum.magnitude += imaginary == 0 ? fabs(real) : hypot(real, imaginary);
        }
        for (int distance = 16; distance > 0; distance /= 2) {
            sum.total.real += __shfl_down_sync(~0u, sum.total.real, distance);
            sum.total.imaginary += __shfl_down_sync(~0u, sum.total.imaginary, distance);
            sum.total.whole += __shfl_down_sync(~0u, sum.total.whole, distance);
            sum.magnitude += __shfl_down_sync(~0u, sum.magnitude, distance);
        }
        if (thread % 32 == 0) sums[warp] = sum;
    }
}
