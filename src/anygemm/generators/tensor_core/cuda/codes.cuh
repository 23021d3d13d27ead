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

// Returns one quad of a slab of a line. Each byte has a code in its low BITS bits, and the bits above are not cleared.
// A row of the layout is 16 words, one for each line, and two slabs take BITS rows.
DEVICE u32 quad_of(const char* codes, int slab, int line, int quad) {
    const u32* words = (const u32*)codes + slab / 2 * BITS * 16 + line;
    const int half = slab % 2;
    if (BITS == 8) return words[16 * (4 * half + quad)];
    const u32 low = words[16 * quad] >> 4 * half;
    if (BITS == 4) return low;
    const u32 high = BITS == 5 ? words[64] >> 4 * half + quad : words[64 + 16 * half] >> 2 * quad;
    return low & 0x0f0f0f0f | high << 4 & 0xf0f0f0f0;
}

// Decodes the weights of one line that share a scale (a group). It computes in 16-bit pairs if IN_HALVES, and in
// float32 otherwise. Either way, a weight is rounded just once.
//
// A code becomes a float by being put in the low bits of a "magic" number whose last bit is worth 1. `shift` then takes
// away both the magic number and the zero point.
struct Decoder {
    static constexpr u32 BOTH = 0x10001, MASK = (1 << BITS) - 1;  // multiplying by BOTH makes a pair of a 16-bit value
    u32 scale, shift;  // the bits of 16-bit pairs if IN_HALVES, else of float32s
    f32 minimum, level;

    // The offsets SCALES_AT and so on count from `fields`, which is where the block would start if all of its codes
    // were present. `level` is this lane's entry in the table of levels, if the format has one.
    DEVICE Decoder(const char* fields, int group, int line, f32 level) : level(level) {
        const int item = 16 * group + line;
        const u32 zero = ZEROS_AT ? ((const u8*)(fields + ZEROS_AT))[item] : FIXED_ZERO;
        const auto factor = [&](int at, int block_at) {
            if (!block_at) return widen(((const Factor*)(fields + at))[item]);
            return ((const i8*)(fields + at))[item] * widen(((const Factor*)(fields + block_at))[line]);
        };
        if (IN_HALVES) {
            scale = ((const u16*)(fields + SCALES_AT))[item] * BOTH;
            shift = (0x8000 + HALF_MAGIC + zero) * BOTH;  // -(magic + zero), as 0x8000 is the sign bit
        } else {
            scale = bits_of(factor(SCALES_AT, BLOCK_SCALES_AT));
            shift = 0x4b000000 + zero;  // 2^23 + zero, as 2^23 is float32's magic number
            minimum = MINIMA_AT ? factor(MINIMA_AT, BLOCK_MINIMA_AT) : 0;
        }
    }

    // Returns code - zero for pair `which` of a quad, if IN_HALVES. The lop3 with 0xea computes (a & b) | c.
    DEVICE u32 unscaled_pair(u32 quad, int which) const {
        u32 raised;
        asm("lop3.b32 %0, %1, %2, %3, 0xea;"
            : "=r"(raised) : "r"(quad >> 8 * which), "n"(MASK * BOTH), "n"(HALF_MAGIC * BOTH));
        return fused_pairs<Half>(raised, HALF_ONE * BOTH, shift);
    }

    // Returns the weights of pair `which` of a quad, whose codes are in bytes `which` and `which + 2`.
    DEVICE u32 pair(u32 quad, int which) const {
        if (IN_HALVES) return fused_pairs<Half>(unscaled_pair(quad, which), scale, 0x8000 * BOTH);
        const auto weight = [&](int byte) {
            if (HAS_LEVELS) return __shfl_sync(~0u, level, quad >> 8 * byte) * from_bits(scale);
            // The permutation puts the code in the low byte of 2^23.
            const u32 raised = __byte_perm(quad & MASK * 0x01010101, 0x4b000000, 0x7540 + byte);
            return fmaf(from_bits(raised) - from_bits(shift), from_bits(scale), minimum);
        };
        return narrow_pair<Half>(weight(which), weight(which + 2));
    }
};

// The 16 levels are held one in each lane, so that a shuffle looks a code up.
DEVICE f32 level_of_lane() { return HAS_LEVELS ? from_bits(LEVELS[threadIdx.x % 16]) : 0; }
