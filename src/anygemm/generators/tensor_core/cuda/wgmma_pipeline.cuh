// The ring of stages in shared memory, which TMA fills and the tensor cores read.
//
// A stage holds one step: 128 bytes of K for each of the tile's lines (rows of A, columns of B). A comes first and then
// B. A split product, whose float32 operands are each a high and a low float16, has both again for the low parts. If A
// is quantised weights, a stage holds one block (128 weights a line) of them, and so 256 bytes of K of B. With
// ROUNDS_ROWS that is only 128 bytes, and the ratios of B's lines (see round.cu) lie just ahead of B.
//
// Each stage has two mbarriers. Its `full` barrier completes when all of its bytes have landed. Its `empty` barrier
// completes when the consumers have finished reading it, in this block and in every block that this one multicasts to.

constexpr int CONSUMER_WARPS = TILE_M / 16;
constexpr bool SHARES_LOADS = CLUSTER_M * CLUSTER_N > 1;
// The arrivals that complete an empty barrier: one from each warpgroup that reads the stage, or from each warp if
// A_IN_REGISTERS, in each block that this block loads for. See `set_up` in wgmma.cu.
constexpr int RELEASES = (ALTERNATE ? 1 : TILE_M / 64) * (A_IN_REGISTERS ? 4 : 1) * (CLUSTER_M + CLUSTER_N - 1);
// If the caller's rows are PICKED by a list, all the producer warps but one gather them. A full barrier takes one arrival
// from a warp that uses TMA, and one from each lane that gathers.
constexpr int GATHERING_WARPS = PICKED ? PRODUCER_WARPS - 1 : 0, FILLS = PICKED ? 1 + 32 * GATHERING_WARPS : 2 - !!NORMED_ROWS;
constexpr int STEP_BYTES = 128, STEP = STEP_BYTES / ITEM_BYTES;
// HALVES counts the high and low parts of an operand. DEPTHS is a stage's K of B, in units of 128 bytes.
constexpr int HALVES = SPLIT ? 2 : 1, DEPTHS = CODED && !ROUNDS_ROWS ? 2 : 1;
// If the gate's weights and the up weights are two arrays, a tile takes this many lines from each in turn.
constexpr int GATED_LINES = CODED ? TILE_M / 2 : 8;
constexpr int RATIO_BYTES = (4 * TILE_N + 127) / 128 * 128;  // TMA's targets are aligned to 128 bytes

// Shared memory holds the mbarriers, then each warp's buffers for patches of the result, any buffers for the
// epilogue's operands, any normalised rows, and the stages. These are byte offsets. An mbarrier takes 8 bytes, and the
// full barriers start at 0. For MAIL_BARRIERS, see Mail in wgmma_store.cuh.
constexpr int EMPTY_BARRIERS = 256, MAIL_BARRIERS = 512, PATCHES_START = 1024;
constexpr int PATCH_BYTES = 16 * PATCH_N * sizeof(Out);
constexpr int OPERANDS_START = PATCHES_START + CONSUMER_WARPS * PATCH_BUFFERS * PATCH_BYTES;
constexpr int NORMED_START = OPERANDS_START + OPERAND_BYTES, STAGES_START = NORMED_START + NORMED_BYTES;
extern __shared__ __align__(1024) char shared[];

// How a producer loads its operand's tile.
struct Feed {
    int box_rows;  // the rows of the TMA box that this block loads
    int landing_bytes;  // the operand's bytes that land in one stage, from all the blocks that share the tile
    int outer_step, inner_step;  // 0 along a batch axis that is broadcast, else 1
};

struct Pipeline {
    int stages, stage_bytes;
    // The size of A's part of a stage. If the result has few rows, the rest of A's tile is left out. wgmma then reads
    // on into whatever follows, which affects only rows that are never stored.
    int a_bytes;
    int turn;  // -1 if every other tile runs through K backwards, to start on what is still in L2; else 1
    Feed a, b;
};

// Returns a shared-memory address as a wgmma descriptor holds it: its low 18 bits, in units of 16 bytes.
DEVICE u32 descriptor_units(const char* pointer) { return (shared_address(pointer) & 0x3ffff) / 16; }

DEVICE u32 full_barrier(int stage) { return shared_address(shared) + 8 * stage; }

// A cursor into the ring. `advance` adds to the addresses instead of recomputing them from the start of shared memory,
// because that address is slow to read in a cluster.
struct Stage {
    u32 start, stride;  // in bytes for a producer, and in units of 16 bytes for a consumer
    int stages;
    u32 full = full_barrier(0), parity = 0;  // `parity` flips on each trip round the ring
    int index = 0;

    DEVICE u32 empty() const { return full + EMPTY_BARRIERS; }

    DEVICE void advance() {
        const bool wraps = ++index == stages;
        const int change = wraps ? 1 - stages : 1;
        index = wraps ? 0 : index;
        start += change * stride, full += change * 8, parity ^= wraps;
    }
};

// The layout of an operand's tile within a stage. The tile is made of panels, each with its own TMA load. If K_MAJOR, a
// panel has a swizzled row of 128 bytes for each line, and there is one panel for each 128 bytes of K. Otherwise a
// panel has a row for each k, which holds SWIZZLE bytes of neighbouring lines, and the last panel may reach past the
// tile. With HALVED, the lines are gated weights whose map has an axis for the half, and so interleaves the two.
template <int LINES, bool K_MAJOR, int SWIZZLE, bool HALVED = false>
struct OperandTile {
    static constexpr int PANEL_LINES = K_MAJOR ? LINES : SWIZZLE / ITEM_BYTES;
    static constexpr int PANELS = K_MAJOR ? DEPTHS : (LINES + PANEL_LINES - 1) / PANEL_LINES;
    static constexpr int PANEL_BYTES = PANEL_LINES * STEP_BYTES, ROW_BYTES = SWIZZLE;

    // Returns the TMA coordinates of this block's part of the first panel, at step 0. That part starts at row `shift`.
    static DEVICE int4 origin(const Feed& feed, int shift, const Tile& tile, int line) {
        const int inner = tile.inner * feed.inner_step, outer = tile.outer * feed.outer_step;
        // A group of K is padded in front, where its coordinates are negative and TMA gives zeros.
        if (GROUP_STEP) shift -= tile.steps * STEP - tile.depth;
        if (HALVED) return make_int4(0, 0, line / 2, inner);
        return K_MAJOR ? make_int4(0, line + shift, inner, outer) : make_int4(line, shift, inner, outer);
    }

    // Returns the TMA coordinates of a panel at a step, given the `origin`.
    static DEVICE int4 box(int4 at, int panel, int step) {
        (K_MAJOR ? at.x : at.y) += step * DEPTHS * STEP;
        at.x += panel * (K_MAJOR ? STEP : PANEL_LINES);
        return at;
    }

    // Returns the wgmma descriptor of the tile at `start`, which is in units of 16 bytes. The descriptor holds the
    // start (from bit 0), the stride between panels (16), the stride between groups of eight rows (32) and the swizzle
    // (62).
    static DEVICE u64 descriptor(u32 start) {
        constexpr u64 mode = SWIZZLE == 128 ? 1 : SWIZZLE == 64 ? 2 : 3;
        constexpr u32 panel_stride = K_MAJOR ? 1 : PANEL_BYTES / 16;
        return mode << 62 | u64(8 * SWIZZLE / 16) << 32 | u32((panel_stride << 16) + start);
    }

    // Adding this to a descriptor moves it on to the next 32 bytes of K, which is one instruction's depth.
    static constexpr int NEXT_K = (K_MAJOR ? 32 : 32 / ITEM_BYTES * SWIZZLE) / 16;
};

#if CODED
// A tile of quantised weights, which one TMA load fetches. A box is too narrow for the blocks of some formats, so the
// tensor map treats each block of weights as two rows. If gated weights are CONCATENATED, the map treats each half as a
// matrix, and the tile is the gate's panels followed by as many of the other half's.
struct TileOfA {
    static constexpr int PANELS = 1, PANEL_BYTES = 0, ROW_BYTES = 0, MATRICES = GATE == CONCATENATED ? 2 : 1;

    static DEVICE int4 origin(const Feed&, int, const Tile& tile, int line) {
        return make_int4(0, 0, line / (16 * MATRICES), GROUPED ? MATRICES * tile.inner : 0);
    }

    static DEVICE int4 box(int4 at, int, int step) { return make_int4(0, 2 * step, at.z, at.w); }

    // Return the panel of the tile, and the line in it, that make a lane's upper row (0) or its lower row (1). With a
    // GATE, those two rows are the gate and the up line of one output.
    static DEVICE int panel_of(int row) {
        return GATE == CONCATENATED ? threadIdx.x / 64 + row * TILE_M / 32 : threadIdx.x / 32;
    }

    static DEVICE int line_of(int row) {
        const int upper = threadIdx.x % 32 / 4;
        return GATE == CONCATENATED ? threadIdx.x % 64 / 4 : GATE ? 2 * upper + row : upper + 8 * row;
    }
};
#else
using TileOfA = OperandTile<TILE_M, A_K_MAJOR, 128>;
#endif
using TileOfB = OperandTile<TILE_N, B_K_MAJOR, B_SWIZZLE, GATE == CONCATENATED && !SWAPPED>;

// Normalised rows stay in shared memory, outside the stages and with no swizzle. Each 16 bytes of the first row are
// followed by those of the other rows. wgmma always reads eight rows. Those past NORMED_ROWS overlap later values of K,
// which affects only sums that are never stored.
struct NormedTile {
    static constexpr int PANEL_BYTES = NORMED_ROWS * STEP_BYTES, NEXT_K = 2 * NORMED_ROWS;

    static DEVICE u64 descriptor(u32 start) { return u64(NORMED_ROWS) << 32 | u32((NORMED_ROWS << 16) + start); }
};

// B as the consumers read it.
using ReadB = Either<bool(NORMED_ROWS), NormedTile, TileOfB>::Type;

