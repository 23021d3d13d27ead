// Cuts an operand into planes of bytes, with K contiguous and padded with zeros. A plane holds one digit of each
// element, or its residue modulo a small number: see core/byte_planes.py. Floats are first scaled and rounded to
// integers of type Whole, and also get MAGNITUDES planes of their absolute values, from which the sums are checked.
//
// A thread block reads a tile of LINES lines (rows of A or columns of B) by 128 elements of K into shared memory, along
// whichever axis is contiguous. After one barrier, each warp takes a line at a time.
// Lane l packs elements l, l + 32, l + 64 and l + 96 into one word of each plane. That permutes K, but in the same way
// for both operands.

// PARTS is 2 for complex numbers. WORDS is the number of 32-bit words in an element, once it is an integer.
constexpr int THREADS = 256, DEPTH = 128, PARTS = MAGNITUDES > 1 ? 2 : 1, WORDS = PARTS * sizeof(Whole) / 4;

// An element's byte in a plane is a weighted sum of the element's own bytes, modulo `modulus`.
struct Plane {
    u32 weights[WORDS];  // one byte for each byte of an element, packed four to a word
    u32 start;  // the sum's first value: the bits of a float32 near 2^23, so the sum can be read as a float too
    u32 modulus;
    f32 reciprocal;
};

struct Job {
    View source, target, squares;  // `target` and `squares` count the whole batch along their outer axis
    int lines, k;
    Divisor steps, bands, inner;  // the tiles along K and along the lines, and the inner batch size
    int reads_along_k, conjugate, limit;  // `limit` is the argument of Scale::exponent
    f64 magnitude_norm;  // the norm that each line is scaled to for the planes of magnitudes
    Plane planes[PLANES];
    // For later launches, the first block also fills this table with `divisors` (each plane's modulus and reciprocal),
    // and then with zeros.
    View table;
    int table_length, divisors[2 * PLANES];
};

#if MAGNITUDES
DEVICE f64 part_of(const Item& item, int part) { return reinterpret_cast<const f64*>(&item)[part]; }
#endif

extern "C" __global__ void __launch_bounds__(THREADS) slice(const __grid_constant__ Job job) {
    __shared__ Item tile[LINES][DEPTH + 1];
    int matrix = blockIdx.x;
    const int first_k = job.steps.peel(matrix) * DEPTH, first_line = job.bands.peel(matrix) * LINES;
    int outer = matrix;
    const int inner = job.inner.peel(outer), lane = threadIdx.x % 32;
    wait_for_earlier_launch();
    let_next_launch_start();

    for (int i = threadIdx.x; blockIdx.x == 0 && i < job.table_length; i += THREADS) {
        ((int*)job.table.base)[i] = i < 2 * PLANES ? job.divisors[i] : 0;
    }

    constexpr int COUNT = LINES * DEPTH / THREADS;
    // `own` is the line (x) and the k (y) of this thread's first element, and `hop` leads from one element to its next.
    const int2 own = job.reads_along_k ? make_int2(threadIdx.x / DEPTH, threadIdx.x % DEPTH)
                                       : make_int2(threadIdx.x % LINES, threadIdx.x / LINES);
    const int2 hop = job.reads_along_k ? make_int2(THREADS / DEPTH, 0) : make_int2(0, THREADS / LINES);
    const char* source = job.source.element(outer, inner, first_line + own.x, first_k + own.y);
    const i64 distance = hop.x * job.source.row_stride + hop.y * job.source.column_stride;
    Item loaded[COUNT];
#pragma unroll
    for (int i = 0; i < COUNT; ++i, source += distance) {
        const bool is_inside = first_line + own.x + i * hop.x < job.lines && first_k + own.y + i * hop.y < job.k;
        loaded[i] = is_inside ? *(const Item*)source : Item(0);
    }
#pragma unroll
    for (int i = 0; i < COUNT; ++i) tile[own.x + i * hop.x][own.y + i * hop.y] = loaded[i];
    __syncthreads();

#pragma unroll 1
    for (int line = threadIdx.x / 32; line < LINES; line += THREADS / 32) {
        char* target = job.target.row(matrix, 0, first_line + line) + first_k + 4 * lane;
        Whole wholes[4][PARTS];
#if MAGNITUDES
        f64* squares = (f64*)job.squares.element(matrix, 0, 0, min(first_line + line, job.lines - 1));
        const Scale scale{*squares};
        const f64 factor = power_of_two(scale.exponent(job.limit));
        const f64 to_magnitude = job.magnitude_norm * rsqrt(scale.squares);
        u32 magnitudes[PARTS][4];
#pragma unroll
        for (int i = 0; i < 4 * PARTS; ++i) {
            const f64 value = part_of(tile[line][lane + i % 4 * 32], i / 4);
            // If all the squares underflowed, a NaN replaces their sum, so join.cu does not take the line for zeros.
            if (scale.is_zero() && value != 0) *squares = __longlong_as_double(-1);
            const Whole whole = scale.is_usable() ? __double2ll_rn(value * factor) : 0;
            wholes[i % 4][i / 4] = i / 4 && job.conjugate ? -whole : whole;
            magnitudes[i / 4][i % 4] = scale.is_usable() ? min(__double2uint_rz(fabs(value) * to_magnitude), 255u) : 0;
        }
#pragma unroll
        for (int i = 0; i < MAGNITUDES; ++i) {
            *(u32*)(target + (PLANES + i) * job.target.inner_stride) = low_bytes(magnitudes[i % PARTS]);
        }
#else
#pragma unroll
        for (int i = 0; i < 4; ++i) wholes[i][0] = Whole(tile[line][lane + 32 * i]);
#endif
        // With its sign bit flipped, a number's bytes are all unsigned. `Plane::start` makes up for the flip.
        constexpr Whole SIGN = Whole(Whole(-1) < 0) << 8 * sizeof(Whole) - 1;
        u32 words[4][WORDS];
#pragma unroll
        for (int i = 0; i < 4 * WORDS; ++i) {
            const int word = i / 4, in_part = WORDS / PARTS;
            words[i % 4][word] = u64(wholes[i % 4][word / in_part] ^ SIGN) >> word % in_part * 32;
        }
#pragma unroll
        for (int number = 0; number < PLANES; ++number, target += job.target.inner_stride) {
            const Plane& plane = job.planes[number];
            u32 remainders[4];
#pragma unroll
            for (int i = 0; i < 4; ++i) {
                u32 sum = plane.start;
#pragma unroll
                for (int word = 0; word < WORDS; ++word) sum = __dp4a(words[i][word], plane.weights[word], sum);
                // Adding 1.5 * 2^23 rounds the quotient to an integer in the float's low bits. Only the low byte of the
                // difference is kept, and that byte is the remainder nearest to zero.
                remainders[i] = sum - bits_of(fmaf(from_bits(sum), plane.reciprocal, 0x1.8p23f)) * plane.modulus;
            }
            *(u32*)target = low_bytes(remainders);
        }
    }
}
