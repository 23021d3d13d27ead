// The profiler's own kernels. Each strides by its grid, and reads types at run time, so one binary serves every case.

using u64 = unsigned long long;

#define FOR_EACH(index, count) \
    for (u64 index = blockIdx.x * blockDim.x + threadIdx.x; index < (count); index += gridDim.x * blockDim.x)

// Repeats a pattern of `period` 16-byte words over `count` of them.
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
    if (bits == 0x9e3779b9) buffer->x = bits;  // keeps the loads alive
}

// Copies the elements at some byte offsets.
extern "C" __global__ void gather(char* target, const char* source, const u64* offsets, u64 count, u64 itemsize) {
    FOR_EACH(i, count * itemsize) target[i] = source[offsets[i / itemsize] + i % itemsize];
}

enum Encoding : u64 { TABLE8, TABLE16, INT32, UINT32, INT64, UINT64, FLOAT32, FLOAT64, COMPLEX64, COMPLEX128 };

struct Number {
    double real, imaginary;
    u64 whole;  // of an integer, modulo 2^64
};

template <typename T>
__device__ T at(const char* address) {
    return *reinterpret_cast<const T*>(address);
}

template <typename T>
__device__ Number real(T value) {
    return {double(value), 0, u64((long long)value)};
}

// Types of one and two bytes are looked up in a table of all their values, which NumPy made.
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
    double magnitude;
};

// One warp sums one stretch of K for one sample, and the host adds the stretches. `offsets` holds the byte offset of
// each sample's row in A, then of each sample's column in B.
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
