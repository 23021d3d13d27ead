// Brings the epilogue's BUFFERED operands to a consumer warp, a patch at a time, by way of shared memory.
//
// A BUFFERED operand is a matrix of 16-bit floats that the epilogue reads, such as a residual. If each lane loaded its own
// pairs from global memory, every load would touch eight cache lines in L1, whose bandwidth wgmma needs for shared
// memory. So the warp copies whole rows of a patch with cp.async, two patches ahead of their use, and reads them with
// ldmatrix. A warp's patches of one tile are numbered in the order of their use. With ALTERNATE, the numbers run on into
// the tile's lower 64 rows.

// A lane's part of one patch of each buffered operand.
struct OperandPatch {
    u32 pairs[BUFFERED + !BUFFERED][PATCH_N / 4];
};

struct OperandRing {
    static constexpr int PATCHES = (TILE_N + PATCH_N - 1) / PATCH_N, BYTES = 16 * PATCH_N * 2, CHUNKS = PATCH_N / 8;
    const Result& result;
    int warp, lane;

    // Returns the address of 16 bytes in the buffer of one operand and patch. The swizzle avoids bank conflicts.
    DEVICE u32 at(int operand, int number, int row, int chunk) const {
        const int buffer = (warp * BUFFERED + operand) * 2 + number % 2, offset = (row * CHUNKS + chunk) * 16;
        return shared_address(shared) + OPERANDS_START + buffer * BYTES + (offset ^ (offset >> 3 & 16 * CHUNKS - 16));
    }

    // Starts to copy a patch. `first_row` is the warp's first in the tile. Whatever lies outside the result is left out.
    DEVICE void fetch(const Tile& tile, int first_row, int n, int number) const {
        if (!BUFFERED) return;
        u32 lane = this->lane;
        pin(lane);  // or else the compiler keeps the lane's many offsets, which crowd the sums out of registers
        const int row = tile.row + first_row + number / PATCHES * 64 + lane / CHUNKS;
        const int column = tile.column + number % PATCHES * PATCH_N + lane % CHUNKS * 8;
        if (number < PATCHES * (1 + ALTERNATE)) result.each_buffered([&](int operand, const View& view) {
            const char* chunk = view.row(tile.result_outer, tile.result_inner, row) + 2 * i64(column);
#pragma unroll
            for (int down = 0; down < 16; down += 32 / CHUNKS, chunk += 32 / CHUNKS * view.row_stride) {
                const u32 target = at(operand, number, down + lane / CHUNKS, lane % CHUNKS);
                copy_chunk(target, chunk, true, row + down < tile.row_end && column < n);
            }
        });
        asm volatile("cp.async.commit_group;" ::: "memory");
    }

    // Returns a patch, and starts to copy the one after the next into its buffers.
    DEVICE OperandPatch take(const Tile& tile, int first_row, int n, int number) const {
        OperandPatch patch = {};
        if (!BUFFERED) return patch;
        asm volatile("cp.async.wait_group 1;" ::: "memory");
        __syncwarp();
#pragma unroll
        for (int i = 0; i < BUFFERED * CHUNKS; i += 2) {
            u32* four = patch.pairs[i / CHUNKS] + i % CHUNKS * 2;
            asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                         : "=r"(four[0]), "=r"(four[1]), "=r"(four[2]), "=r"(four[3])
                         : "r"(at(i / CHUNKS, number, lane % 16, i % CHUNKS + lane / 16)) : "memory");
        }
        __syncwarp();
        fetch(tile, first_row, n, number + 2);
        return patch;
    }
};
