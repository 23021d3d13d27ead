// The ring of stages in shared memory that TMA fills and the tensor cores drain.
//
// A stage holds 128 bytes of K for the tile's lines (rows of A, columns of B): A, then B, and both again for the low
// halves of a split product. Its `full` barrier completes when all of its bytes have landed, and its `empty` barrier
// when the consumers of every block that it is multicast to have finished reading it.
// If A is quantised weights, a stage holds one block of each of its panels, and so two such depths of B.

constexpr int CONSUMER_WARPS = TILE_M / 16;
constexpr bool SHARES_LOADS = CLUSTER_M * CLUSTER_N > 1;
// The arrivals that complete an empty barrier: see `set_up`.
constexpr int RELEASES = (ALTERNATE ? 1 : TILE_M / 64) * (A_IN_REGISTERS ? 4 : 1) * (CLUSTER_M + CLUSTER_N - 1);
constexpr int STEP_BYTES = 128, STEP = STEP_BYTES / ITEM_BYTES;
constexpr int HALVES = SPLIT ? 2 : 1, DEPTHS = CODED ? 2 : 1;

// Shared memory holds the barriers, then each warp's patches of the result, then the stages.
constexpr int EMPTY_BARRIERS = 256, MAIL_BARRIERS = 512, PATCHES_START = 1024;
constexpr int PATCH_BYTES = 16 * PATCH_N * sizeof(Out);
constexpr int STAGES_START = PATCHES_START + CONSUMER_WARPS * PATCH_BUFFERS * PATCH_BYTES;
extern __shared__ __align__(1024) char shared[];

// How an operand's tile is fetched.
struct Feed {
    int box_rows;  // that this block loads
    int landing_bytes;  // in one stage, from all the blocks that share the tile
    int outer_step, inner_step;  // 0 along a batch axis that is broadcast, else 1
};

struct Pipeline {
    int stages, stage_bytes;
    // A result with few rows leaves out the rest of A's tile. The products then read on into whatever follows, which
    // only reaches rows that are never stored.
    int a_bytes;
    int turn;  // -1 if every other tile runs through K backwards, to start on what is still in L2; else 1
    Feed a, b;
};

DEVICE u32 descriptor_units(const char* pointer) { return (shared_address(pointer) & 0x3ffff) / 16; }

DEVICE u32 full_barrier(int stage) { return shared_address(shared) + 8 * stage; }

// A place in the ring. It moves relative to itself, as the address of shared memory takes long to read in a cluster.
struct Stage {
    u32 start, stride;
    int stages;
    u32 full = full_barrier(0), parity = 0;
    int index = 0;

    DEVICE u32 empty() const { return full + EMPTY_BARRIERS; }

    DEVICE void advance() {
        const bool wraps = ++index == stages;
        const int change = wraps ? 1 - stages : 1;
        index = wraps ? 0 : index;
        start += change * stride, full += change * 8, parity ^= wraps;
    }
};

// An operand's tile within a stage. K-major, it is one panel with a swizzled row of 128 bytes for each line. Otherwise
// it is several panels, each SWIZZLE bytes of lines wide, with a row for each K. The last panel may reach past the tile.
template <int LINES, bool K_MAJOR, int SWIZZLE>
struct OperandTile {
    static constexpr int PANEL_LINES = K_MAJOR ? LINES : SWIZZLE / ITEM_BYTES;
    static constexpr int PANELS = K_MAJOR ? DEPTHS : (LINES + PANEL_LINES - 1) / PANEL_LINES;
    static constexpr int PANEL_BYTES = PANEL_LINES * STEP_BYTES, ROW_BYTES = SWIZZLE;

    // The coordinates of this block's part of the first panel, at step 0.
    static DEVICE int4 origin(const Feed& feed, int shift, const Tile& tile, int line) {
        const int inner = tile.inner * feed.inner_step, outer = tile.outer * feed.outer_step;
        return K_MAJOR ? make_int4(0, line + shift, inner, outer) : make_int4(line, shift, inner, outer);
    }

    static DEVICE int4 box(int4 at, int panel, int step) {
        (K_MAJOR ? at.x : at.y) += step * DEPTHS * STEP;
        at.x += panel * (K_MAJOR ? STEP : PANEL_LINES);
        return at;
    }

    // The wgmma descriptor of the tile at `start`, in units of 16 bytes. It holds the start, the distance between
    // panels, the distance between groups of eight rows, and the swizzle.
    static DEVICE u64 descriptor(u32 start) {
        constexpr u64 mode = SWIZZLE == 128 ? 1 : SWIZZLE == 64 ? 2 : 3;
        constexpr u32 panel_stride = K_MAJOR ? 1 : PANEL_BYTES / 16;
        return mode << 62 | u64(8 * SWIZZLE / 16) << 32 | u32((panel_stride << 16) + start);
    }

    // What moves a descriptor on to the next 32 bytes of K.
    static constexpr int NEXT_K = (K_MAJOR ? 32 : 32 / ITEM_BYTES * SWIZZLE) / 16;
};

#if CODED
// A box is too narrow for some blocks, so each counts as two rows.
struct TileOfA {
    static constexpr int PANELS = 1, PANEL_BYTES = 0, ROW_BYTES = 0;

    static DEVICE int4 origin(const Feed&, int, const Tile&, int line) { return make_int4(0, 0, line / 16, 0); }
    static DEVICE int4 box(int4 at, int, int step) { return make_int4(0, 2 * step, at.z, 0); }
};
#else
using TileOfA = OperandTile<TILE_M, A_K_MAJOR, 128>;
#endif
using TileOfB = OperandTile<TILE_N, B_K_MAJOR, B_SWIZZLE>;

