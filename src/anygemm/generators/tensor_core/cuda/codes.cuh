// Decodes quantised weights in shared memory into the pairs of halves that tensor cores take.
// problem/coding.py has the layout. A lane reads quad `lane % 4` of a line: two pairs, eight apart along K.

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

// What lies above BITS in each byte is not cleared.
DEVICE u32 quad_of(const char* codes, int slab, int line, int quad) {
    const u32* words = (const u32*)codes + slab / 2 * BITS * 16 + line;
    const int half = slab % 2;
    if (BITS == 8) return words[16 * (4 * half + quad)];
    const u32 low = words[16 * quad] >> 4 * half;
    if (BITS == 4) return low;
    const u32 high = BITS == 5 ? words[64] >> 4 * half + quad : words[64 + 16 * half] >> 2 * quad;
    return low & 0x0f0f0f0f | high << 4 & 0xf0f0f0f0;
}

// For one group of one line. Either way, a weight is rounded just once.
struct Decoder {
    static constexpr u32 BOTH = 0x10001, MASK = (1 << BITS) - 1;
    u32 scale, shift;  // pairs of halves if IN_HALVES, else floats
    f32 minimum, level;

    // `fields` is where they would be if the block's codes came first. Each lane holds one of a normal coding's levels.
    DEVICE Decoder(const char* fields, int group, int line, f32 level) : level(level) {
        const int item = 16 * group + line;
        const u32 zero = ZEROS_AT ? ((const u8*)(fields + ZEROS_AT))[item] : FIXED_ZERO;
        const auto factor = [&](int at, int block_at) {
            if (!block_at) return widen(((const Factor*)(fields + at))[item]);
            return ((const i8*)(fields + at))[item] * widen(((const Factor*)(fields + block_at))[line]);
        };
        if (IN_HALVES) {
            scale = ((const u16*)(fields + SCALES_AT))[item] * BOTH;
            shift = (0x8000 + HALF_MAGIC + zero) * BOTH;
        } else {
            scale = bits_of(factor(SCALES_AT, BLOCK_SCALES_AT));
            shift = 0x4b000000 + zero;
            minimum = MINIMA_AT ? factor(MINIMA_AT, BLOCK_MINIMA_AT) : 0;
        }
    }

    // If IN_HALVES. A code in the low bits of a magic number makes it that much larger.
    DEVICE u32 unscaled_pair(u32 quad, int which) const {
        u32 raised;
        asm("lop3.b32 %0, %1, %2, %3, 0xea;"
            : "=r"(raised) : "r"(quad >> 8 * which), "n"(MASK * BOTH), "n"(HALF_MAGIC * BOTH));
        return fused_pairs<Half>(raised, HALF_ONE * BOTH, shift);
    }

    DEVICE u32 pair(u32 quad, int which) const {
        if (IN_HALVES) return fused_pairs<Half>(unscaled_pair(quad, which), scale, 0x8000 * BOTH);
        const auto weight = [&](int byte) {
            if (HAS_LEVELS) return __shfl_sync(~0u, level, quad >> 8 * byte) * from_bits(scale);
            const u32 raised = __byte_perm(quad & MASK * 0x01010101, 0x4b000000, 0x7540 + byte);
            return fmaf(from_bits(raised) - from_bits(shift), from_bits(scale), minimum);
        };
        return narrow_pair<Half>(weight(which), weight(which + 2));
    }
};

DEVICE f32 level_of_lane() { return HAS_LEVELS ? from_bits(LEVELS[threadIdx.x % 16]) : 0; }
