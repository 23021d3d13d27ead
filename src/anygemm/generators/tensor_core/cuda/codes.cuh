// Decodes quantised weights in shared memory into the packed pairs of 16-bit floats (`Half`) that tensor cores take.
//
// core/encoding.py defines the layout and its terms, and codes.py the parameters. A line is the weights of one output,
// a slab is 16 of its codes, and a quad is four of those, one in each byte of a word. A lane reads quad `lane % 4` of a
// slab, which gives it two pairs of neighbouring weights, eight apart along K.

// Returns a * b + c for packed pairs of 16-bit floats.
template <class Half>
DEVICE u32 fused_pairs(u32 a, u32 b, u32 c);
#define FUSED_PAIRS(type)                                                                   \
    template <>                                                                             \
    DEVICE u32 fused_pairs<type>(u32 a, u32 b, u32 c) {                                     \
        asm("fma.rn." #type "x2 %0, %0, %1, %2;" : "+r"(a) : "r"(b), "r"(c));               \
        return a;                                                                           \
    }
FUSED_PAIRS(f16)
FUSED_PAIRS(bf16)

constexpr u32 BOTH = 0x10001, EACH_BYTE = 0x01010101;  // multiplying by these repeats a 16-bit value, or a byte
constexpr u32 MINUS_ZEROS = 0x8000 * BOTH;
constexpr int BIAS = (1 << 14 - FRACTION_BITS) - 1;  // of Half's exponent

// Returns a pair of Halves that are both 2^exponent.
DEVICE constexpr u32 powers_of_two(int exponent) { return (BIAS + exponent << FRACTION_BITS) * BOTH; }

DEVICE u32 product_of_pairs(u32 a, u32 b) { return fused_pairs<Half>(a, b, MINUS_ZEROS); }

// Picks four of the eight bytes of `low` and `high`. A selector of 8 or more gives its byte's sign in every bit.
DEVICE u32 permuted(u32 low, u32 high, u32 selectors) {
    asm("prmt.b32 %0, %0, %1, %2;" : "+r"(low) : "r"(high), "r"(selectors));
    return low;
}

// Returns the first word of the pair of slabs that a slab belongs to. A row of the layout has a word for each of 16
// lines, and a pair of slabs takes BITS rows.
DEVICE const u32* words_of(const char* codes, int slab, int line) {
    return (const u32*)codes + slab / 2 * BITS * 16 + line;
}

// Returns a plane of a quad in the low WIDTH bits of each byte. `words` starts at the plane's first word.
template <int WIDTH>
DEVICE u32 plane_of(const u32* words, int half, int quad) {
    if (WIDTH == 8) return words[16 * (4 * half + quad)];
    if (WIDTH == 4) return words[16 * quad] >> 4 * half;
    return WIDTH == 2 ? words[16 * half] >> 2 * quad : words[0] >> 4 * half + quad;
}

// Returns one quad of a slab of a line. Each byte has a code in its low BITS bits, and the bits above are not cleared.
DEVICE u32 quad_of(const char* codes, int slab, int line, int quad) {
    constexpr u32 LOW = ((1 << LOW_BITS) - 1) * EACH_BYTE;
    const u32* words = words_of(codes, slab, line);
    const u32 low = plane_of<LOW_BITS>(words, slab % 2, quad);
    if (BITS == LOW_BITS) return low;
    return low & LOW | plane_of<BITS - LOW_BITS>(words + 16 * LOW_BITS, slab % 2, quad) << LOW_BITS & ~LOW;
}

// Returns a scale or a minimum as a float32. The type u8 stands for E8M0, whose 0 is the subnormal 2^-127.
template <class T>
DEVICE f32 factor_from(T stored) { return widen(stored); }
DEVICE f32 factor_from(u8 exponent) { return from_bits(max(u32(exponent) << 23, 1u << 22)); }

// Decodes the weights of one line that share a scale (a group). Unless SCALING is IN_FLOAT32, it first makes pairs of
// exact levels, in one of these ways:
//
//     a small float    Its bits are moved to their places in a Half, and a power of two corrects the exponent's bias.
//     an integer       It is put in the low bits of a "magic" number whose last bit is worth 1. Adding `shift` then
//                      takes away both the magic number and the zero point.
//     a byte           bfloat16 has too few bits for that. A byte alone reads as a multiple of 2^-133, though, so a
//                      multiply-add gives 1/64 of the level.
//     a table          It is looked up as a byte, which is 128 plus a multiple of the table's unit.
struct Decoder {
    static constexpr bool IN_HALVES = SCALING != IN_FLOAT32, BY_BYTES = IN_HALVES && HAS_TABLE && !IS_FLOAT;
    static constexpr int INTEGER_BITS = BY_BYTES ? 8 : BITS;
    static constexpr bool IS_SUBNORMAL = IN_HALVES && !IS_FLOAT && INTEGER_BITS > FRACTION_BITS;
    static constexpr u32 MASK = (1 << INTEGER_BITS) - 1, MAGIC = powers_of_two(FRACTION_BITS);
    // A level is its Half times this.
    static constexpr f32 UNIT = f32(IS_SUBNORMAL ? 64 : 1) / (BY_BYTES ? 1 << -TABLE_UNIT_EXPONENT : 1);

    f32 scale;  // what the levels are multiplied by, or with ON_SUMS and BY_NESTED_HALF the sums
    u32 high, low;  // the scale as a pair, and what that lacks.
    u32 shift;  // a pair if IN_HALVES, and otherwise the bits of a float32
    f32 minimum, level;

    // The offsets SCALES_AT and so on count from `fields`, which is where the block would start if all of its codes
    // were present. `level` is this lane's entry in the table of levels, if the format has one.
    DEVICE Decoder(const char* fields, int group, int line, f32 level) : level(level) {
        const int item = 16 * group + line;
        const auto factor = [&](int at, int block_at) {
            if (!block_at) return factor_from(((const Factor*)(fields + at))[item]);
            const f32 nested = widen(((const Nested*)(fields + at))[item]);
            return nested * factor_from(((const Factor*)(fields + block_at))[line]);
        };
        const u32 zero = BY_BYTES ? 128 : ZEROS_AT ? ((const u8*)(fields + ZEROS_AT))[item] : FIXED_ZERO;
        if (!IN_HALVES) shift = 0x4b000000 + zero;  // 2^23 + zero, as 2^23 is float32's magic number
        else if (IS_SUBNORMAL) shift = __byte_perm(bits_of(f32(zero) * -0x1p-6f), 0, 0x3232);
        else shift = MINUS_ZEROS + MAGIC + zero * BOTH;
        minimum = MINIMA_AT ? factor(MINIMA_AT, BLOCK_MINIMA_AT) : 0;

        if (SCALING == BY_NESTED_HALF) {
            // A small float's correction of 2^126 is shared between the two scales, which saves a multiplication.
            const f32 nested = widen(((const Nested*)(fields + SCALES_AT))[item]) * (IS_FLOAT ? 0x1p118f : 1);
            high = IS_FLOAT ? __byte_perm(bits_of(nested), 0, 0x3232) : narrow_pair<Half>(nested, nested);
            scale = factor_from(((const Factor*)(fields + BLOCK_SCALES_AT))[line]) * (IS_FLOAT ? 0x1p8f : UNIT);
            return;
        }
        scale = factor(SCALES_AT, BLOCK_SCALES_AT) * UNIT;
        if (SCALING == BY_ONE_HALF && sizeof(Factor) == 2 && UNIT == 1) {
            high = ((const u16*)(fields + SCALES_AT))[item] * BOTH;
        } else if (FRACTION_BITS == 7) {  // a bfloat16 is the top half of a float32
            high = __byte_perm(bits_of(scale), 0, 0x3232);
            const f32 rest = scale - from_bits(bits_of(scale) & 0xffff0000);
            low = narrow_pair<Half>(rest, rest);
        } else {
            high = narrow_pair<Half>(scale, scale);
        }
    }

    // Returns the levels of the small floats in bytes 0 and 2 of `quad`, from bit `place` of those bytes.
    static DEVICE u32 float_levels(u32 quad, int place) {
        constexpr int FRACTION = BITS == 8 ? 3 : 1, OWN_BIAS = BITS == 8 ? 7 : 1, UP = FRACTION_BITS - FRACTION;
        constexpr u32 MAGNITUDE = (MASK / 2 << UP) * BOTH;
        // With 4 bits, the copies that one multiplication puts in the two places do not overlap.
        const u32 moved = BITS == 4 ? (quad & (MASK << place) * BOTH) * ((1 << UP | 1 << 12) >> place)
                                    : quad << UP & MAGNITUDE | quad << 8 & ~MAGNITUDE;
        const u32 small = moved & (MAGNITUDE | MINUS_ZEROS);
        return SCALING == BY_NESTED_HALF ? small : product_of_pairs(small, powers_of_two(BIAS - OWN_BIAS));
    }

    // Returns the levels, less the zero point, of the integers in bytes `first` and `first + 2` of `quad`.
    DEVICE u32 integer_levels(u32 quad, int first) const {
        u32 raised;
        if (INTEGER_BITS == 8) raised = permuted(quad, IS_SUBNORMAL ? 0 : MAGIC, 0x5250 + 0x101 * first);
        else asm("lop3.b32 %0, %1, %2, %3, 0xea;"  // (a & b) | c
                 : "=r"(raised) : "r"(quad >> 8 * first), "n"(MASK * BOTH), "n"(MAGIC));
        return fused_pairs<Half>(raised, powers_of_two(IS_SUBNORMAL ? 127 : 0), shift);
    }

    // Looks up the four codes in the low 16 bits, and returns a byte for each. No magnitude has its top bit set, so
    // each of the two permutations gives 0 for the codes that belong to the other.
    static DEVICE u32 bytes_of(u32 codes) {
        const u32 first = permuted(MAGNITUDES[0], MAGNITUDES[1], codes);
        const u32 second = permuted(MAGNITUDES[2], MAGNITUDES[3], codes ^ 0x8888);
        return 128 * EACH_BYTE + (STARTS_NEGATIVE ? second - first : first - second);
    }

    // Returns pair `which` of a quad, whose codes are in bytes `which` and `which + 2`.
    DEVICE u32 pair(const char* codes, int slab, int line, int quad, int which) const {
        const u32 bytes = quad_of(codes, slab, line, quad);
        if (!IN_HALVES) return narrow_pair<Half>(weight(bytes, which), weight(bytes, which + 2));
        // With 4 bits, a word holds a quad from each slab of a pair, and some of the work serves both.
        const u32 word = words_of(codes, slab, line)[16 * quad];
        const u32 levels = BY_BYTES   ? integer_levels(bytes_of(permuted(word, 0, 0x20 + 0x11 * which)), slab % 2)
                           : !IS_FLOAT ? integer_levels(bytes, which)
                           : BITS == 4 ? float_levels(word >> 8 * which, 4 * (slab % 2))
                                       : float_levels(bytes >> 8 * which, 0);
        if (SCALING == BY_TWO_HALVES) return fused_pairs<Half>(levels, high, product_of_pairs(levels, low));
        return SCALING == ON_SUMS ? levels : product_of_pairs(levels, high);
    }

    // Returns the weight whose code is in one byte of a quad, in float32.
    DEVICE f32 weight(u32 quad, int byte) const {
        if (HAS_TABLE) return __shfl_sync(~0u, level, quad >> 8 * byte) * scale;
        if (IS_FLOAT) return decode_e4m3(quad >> 8 * byte & 255) * scale;
        // The permutation puts the code in the low byte of 2^23.
        const u32 raised = __byte_perm(quad & MASK * EACH_BYTE, 0x4b000000, 0x7540 + byte);
        return fmaf(from_bits(raised) - from_bits(shift), scale, minimum);
    }
};

// The 16 levels are held one in each lane, so that a shuffle looks a code up.
DEVICE f32 level_of_lane() { return HAS_TABLE ? from_bits(LEVELS[threadIdx.x % 16]) : 0; }
