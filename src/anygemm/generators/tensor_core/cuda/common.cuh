// The types and helpers that all the tensor-core kernels share. source.py puts the element types and the kernel's
// compile-time parameters ahead of this file, and builds the arguments for these structs.

#define DEVICE __device__ __forceinline__

// A batch of matrices, with an outer and an inner batch axis. Strides are in bytes.
struct View {
    char* base;
    i64 outer_stride, inner_stride, row_stride, column_stride;

    DEVICE char* row(int outer, int inner, int index) const {
        return base + outer * outer_stride + inner * inner_stride + index * row_stride;
    }

    DEVICE char* element(int outer, int inner, int index, int column) const {
        return row(outer, inner, index) + column * column_stride;
    }
};

// Divides a non-negative int by one multiplication, with constants that `divisor` in source.py works out.
struct Divisor {
    int value;
    u32 multiplier, shift;

    DEVICE int quotient(int number) const { return (__umulhi(number, multiplier) + number) >> shift; }

    // Leaves the quotient in `number` and returns the remainder.
    DEVICE int peel(int& number) const {
        const int whole = number;
        number = quotient(whole);
        return whole - number * value;
    }
};

// A matrix's rows, or its columns, when their index counts through COUNT axes of an array, innermost first.
template <int COUNT>
struct Runs {
    struct { Divisor size; i64 stride; } runs[COUNT];

    // Returns the byte offset of a row or column.
    DEVICE i64 offset(int index) const {
        i64 total = 0;
#pragma unroll
        for (int level = 0; level < COUNT - 1; ++level) total += runs[level].size.peel(index) * runs[level].stride;
        return total + index * runs[COUNT - 1].stride;
    }
};

// A batch of matrices whose rows or columns span several axes of an array, as an einsum's may. Scattered<0, 0> is a
// plain View.
template <int ROW_RUNS, int COLUMN_RUNS>
struct Scattered {
    View view;
    Runs<ROW_RUNS> rows;
    Runs<COLUMN_RUNS> columns;

    DEVICE char* element(int outer, int inner, int row, int column) const {
        return view.row(outer, inner, 0) + rows.offset(row) + columns.offset(column);
    }
};

template <>
struct Scattered<0, 0> : View {};

// COUNT neighbouring elements, aligned so that they are loaded or stored together.
template <class T, int COUNT>
struct alignas(sizeof(T) * COUNT < 16 ? sizeof(T) * COUNT : 16) Vector {
    T items[COUNT];
};

template <bool CONDITION, class IfTrue, class IfFalse>
struct Either { using Type = IfTrue; };
template <class IfTrue, class IfFalse>
struct Either<false, IfTrue, IfFalse> { using Type = IfFalse; };

DEVICE u32 shared_address(const void* pointer) { return __cvta_generic_to_shared(pointer); }

// From Hopper on, a launch may start while the one ahead of it still runs (programmatic dependent launch). Every thread
// waits for that one to end before it touches global memory, so only launch latency and set-up overlap.
DEVICE void wait_for_earlier_launch() {
#if __CUDA_ARCH__ >= 900
    asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

DEVICE void let_next_launch_start() {
#if __CUDA_ARCH__ >= 900
    asm volatile("griddepcontrol.launch_dependents;");
#endif
}

// Returns the sum, or the maximum, of the values of this lane and of the lanes before it. The whole warp must call it.
DEVICE int running_sum(int value) {
#pragma unroll
    for (int distance = 1; distance < 32; distance *= 2) {
        const int earlier = __shfl_up_sync(~0u, value, distance);
        value += threadIdx.x % 32 >= distance ? earlier : 0;
    }
    return value;
}

DEVICE int running_maximum(int value) {
#pragma unroll
    for (int distance = 1; distance < 32; distance *= 2) value = max(value, __shfl_up_sync(~0u, value, distance));
    return value;
}

// Adds a term to a sum. Integer sums wrap on overflow.
template <class T>
DEVICE void add_to(T& sum, T term) { sum += term; }
DEVICE void add_to(i32& sum, i32 term) { sum = u32(sum) + u32(term); }
DEVICE void add_to(c128& sum, c128 term) { sum.x += term.x, sum.y += term.y; }
