// Joins the planes of residues of a product into exact sums, by the Chinese remainder theorem. See core/byte_planes.py.
//
// The span is the product of the moduli. A sum is the dot product of its residues with weights of BYTES bytes, less the
// multiple of the span that brings it nearest to 0. One dp4a multiplies four residues by one byte of each of their
// weights. The sum is carried in limbs of 40 bits (5 bytes).
//
// A thread computes four neighbours in a row of the result, and shares nothing with other threads. For floats it also
// undoes the scaling, and marks the square of the result around any sum that may be inaccurate.

constexpr int THREADS = 256, QUADS = (PLANES + 3) / 4, PARTS = CHECKS > 1 ? 2 : 1, LIMBS = (BYTES + 4) / 5;

using Residues = u32[QUADS];  // one byte for each plane, packed four to a word
using Weights = u32[QUADS];  // one byte of each plane's weight, packed in the same way

struct Job {
    View residues, checks, a_squares, b_squares;  // these count the whole batch along their outer axis
    View out, marks;
    // `count` is the number of threads with work, and `limit` the argument of Scale::exponent. A sum is accepted if its
    // entry in `checks`, a lower bound on |a| @ |b|, is at least `least_check`.
    int n, count, limit, least_check;
    Divisor threads_in_row, m, inner;
    i64 span[LIMBS];
    // The weights for the real part and any imaginary part, byte by byte: as 16-bit fractions of the span, and whole.
    struct { Weights fraction[2], whole[BYTES]; } parts[PARTS];
};

// Returns the dot product of the signed residues with unsigned bytes.
DEVICE i32 weighed(const Residues& residues, const Weights& weights) {
    i32 sum = 0;
#pragma unroll
    for (int i = 0; i < QUADS; ++i) asm("dp4a.s32.u32 %0, %1, %2, %0;" : "+r"(sum) : "r"(residues[i]), "r"(weights[i]));
    return sum;
}

// Computes the real or the imaginary part of one sum. Each limb's bits above the low 40 are carried into the next limb,
// but are not cleared.
DEVICE void join_part(const Job& job, const Residues& residues, int part, i64 (&limbs)[LIMBS]) {
    const auto& weights = job.parts[part];
    // The number of spans to subtract is the dot product with the fractions, rounded from 16 fractional bits.
    const i32 quotient = weighed(residues, weights.fraction[0]) + 256 * weighed(residues, weights.fraction[1]) + 0x8000 >> 16;
#pragma unroll
    for (int limb = 0; limb < LIMBS; ++limb) {
        limbs[limb] = (limb ? limbs[limb - 1] >> 40 : 0) - quotient * job.span[limb];
#pragma unroll
        for (int byte = 5 * limb; byte < min(5 * limb + 5, BYTES); ++byte) {
            limbs[limb] += weighed(residues, weights.whole[byte]) * (1ll << byte % 5 * 8);
        }
    }
}

DEVICE i64 low_bits(i64 limb) { return limb & (1ll << 40) - 1; }

extern "C" __global__ void __launch_bounds__(THREADS) join(const __grid_constant__ Job job) {
    int matrix = blockIdx.x * THREADS + threadIdx.x;
    const bool is_inside = matrix < job.count;
    const int column = 4 * job.threads_in_row.peel(matrix), row = job.m.peel(matrix);
    int outer = matrix;
    const int inner = job.inner.peel(outer);
    wait_for_earlier_launch();
    let_next_launch_start();
    if (!is_inside) return;

    u32 loaded[4 * QUADS] = {};
#pragma unroll
    for (int plane = 0; plane < PLANES; ++plane) loaded[plane] = *(const u32*)(job.residues.row(matrix, plane, row) + column);
#if CHECKS
    Vector<i32, 4> checks[CHECKS];
#pragma unroll
    for (int i = 0; i < CHECKS; ++i) checks[i] = *(const Vector<i32, 4>*)job.checks.element(matrix, i, row, column);
    const Scale a{*(const f64*)job.a_squares.element(matrix, 0, 0, row)};
    bool is_in_doubt = false;
#endif

    Out sums[4];
#pragma unroll
    for (int i = 0; i < 4; ++i) {
        Residues residues;
#pragma unroll
        for (int quad = 0; quad < QUADS; ++quad) {
            // Each loaded word has one plane's residues for four columns. The permutations gather byte i of four words.
            const u32* four = loaded + 4 * quad;
            const u32 picks = i / 2 * 0x2222 + 0x5140;
            residues[quad] = __byte_perm(__byte_perm(four[0], four[1], picks), __byte_perm(four[2], four[3], picks),
                                         i % 2 * 0x2222 + 0x5410);
        }
        i64 limbs[LIMBS];
#if CHECKS
        const Scale b{*(const f64*)job.b_squares.element(matrix, 0, 0, min(column + i, job.n - 1))};
        bool is_sure = true;
#pragma unroll
        for (int part = 0; part < PARTS; ++part) {
            join_part(job, residues, part, limbs);
            // The shifts by 24 extend the sign of the top limb's 40 bits.
            const f64 upper = fma(f64(i64(u64(limbs[2]) << 24) >> 24), 0x1p40, f64(low_bits(limbs[1])));
            const f64 scale = power_of_two(-a.exponent(job.limit) - b.exponent(job.limit));
            reinterpret_cast<f64*>(sums + i)[part] = fma(upper, 0x1p40, f64(low_bits(limbs[0]))) * scale;
            is_sure &= checks[part].items[i] >= job.least_check;
        }
        // An unusable line has only zeros for magnitudes, so its sums fail the check. But a line that really is all
        // zeros gives the right sum with any finite line.
        is_sure |= (a.is_zero() && (b.is_zero() || b.is_usable())) || (b.is_zero() && a.is_usable());
        is_in_doubt |= !is_sure && column + i < job.n;
#else
        join_part(job, residues, 0, limbs);
        sums[i] = Out(LIMBS == 1 ? limbs[0] : u64(limbs[LIMBS - 1]) << 40 | low_bits(limbs[0]));
#endif
    }
#if CHECKS
    if (is_in_doubt) *(i32*)job.marks.element(outer, inner, row / MARKED_SIDE, column / MARKED_SIDE) = 1;
#endif

    constexpr int RUN = STORE_BYTES / sizeof(Out) < 4 ? STORE_BYTES / sizeof(Out) : 4;
#pragma unroll
    for (int first = 0; first < 4; first += RUN) {
        Vector<Out, RUN> run;
#pragma unroll
        for (int i = 0; i < RUN; ++i) run.items[i] = sums[first + i];
        if (column + first < job.n) *(Vector<Out, RUN>*)job.out.element(outer, inner, row, column + first) = run;
    }
}
