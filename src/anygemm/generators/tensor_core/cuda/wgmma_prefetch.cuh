// Prefetches into L2: the start of this product's operands, and the weights of the next product.

// The first steps of an operand, which the whole grid prefetches: each thread asks for one 128-byte cache line.
struct Lookahead {
    const char* base;
    i64 row_stride;
    int rows, row_bytes;
    int line_bits;  // a row has 2^line_bits threads

    DEVICE void prefetch(u32 thread) const {
        const u32 row = thread >> line_bits, byte = thread - (row << line_bits) << 7;
        if (row < rows && byte < row_bytes) asm volatile("prefetch.global.L2 [%0];" ::"l"(base + row * row_stride + byte));
    }
};

// An array that the next product reads. Memory would otherwise idle while this launch ends and that one starts.
struct Upcoming {
    static constexpr int PIECE_BYTES = 4096;
    const char* base;
    int pieces;

    // One warp of each block calls this, and the pieces are dealt out in turn among the blocks.
    DEVICE void prefetch(u32 block, u32 blocks) const {
#pragma unroll 1
        for (u32 piece = block; piece < pieces; piece += blocks) {
            const char* start = base + piece * PIECE_BYTES;
            if (is_leader()) asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(start), "n"(PIECE_BYTES));
        }
    }
};
