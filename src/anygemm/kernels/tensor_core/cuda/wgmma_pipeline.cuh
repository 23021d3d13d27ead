// The ring of stages in shared memory that TMA fills and the tensor cores drain.
//
// A stage holds 128 bytes of K for the tile's lines (rows of A, columns of B): A, then B, and both again for the low
// halves of a split product. Its `full` barrier completes when all of its bytes have landed, and its `empty` barrier
// when every consumer warp of every block that shares loads has finished reading it.

constexpr int CONSUMER_WARPS = TILE_M / 16;
constexpr int STEP_BYTES = 128, STEP = STEP_BYTES / ITEM_BYTES;
constexpr int HALVES = SPLIT ? 2 : 1;

// Shared memory holds the barriers, then each warp's patches of the result, then the stages.
constexpr int EMPTY_BARRIERS = 256, MAIL_BARRIERS = 512, PATCHES_START = 1024;
constexpr int PATCH_BYTES = 16 * PATCH_N * sizeof(Out);
constexpr int STAGES_START = PATCHES_START + CONSUMER_WARPS * PATCH_BUFFERS * PATCH_BYTES;
extern __shared__ __align__(1024) char shared[];

// How an operand's tile is fetched. The blocks that need the same tile each load a part and multicast it.
struct Feed {
    int sharers;
    int box_rows;  // of one part
    int outer_step, inner_step;  // 0 along a batch axis that is broadcast, else 1
};

struct Pipeline {
    int stages;
    // A result with few rows leaves out the rest of A's tile. The products then read on into whatever follows, which
    // only reaches rows that are never stored.
    int a_bytes;
    Feed a, b;
    int warm_steps;  // that are fetched into L2 ahead of time
    int turns_back;  // whether every other tile runs through K backwards, to start on what is still in L2

    DEVICE int half_bytes() const { return a_bytes + TILE_N * STEP_BYTES; }
    DEVICE int sharers() const { return a.sharers * b.sharers; }
};

struct Stage {
    int index = 0, parity = 0;

    DEVICE u32 full() const { return shared_address(shared) + 8 * index; }
    DEVICE u32 empty() const { return full() + EMPTY_BARRIERS; }
    DEVICE u32 start(const Pipeline& pipeline) const {
        return shared_address(shared) + STAGES_START + index * HALVES * pipeline.half_bytes();
    }
    DEVICE void advance(const Pipeline& pipeline) {
        if (++index == pipeline.stages) index = 0, parity ^= 1;
    }
};

// An operand's tile within a stage. K-major, it is one panel with a swizzled row of 128 bytes for each line. Otherwise
// it is several panels, each SWIZZLE bytes of lines wide, with a row for each K.
template <int LINES, bool K_MAJOR, int SWIZZLE>
struct OperandTile {
    static constexpr int PANEL_LINES = K_MAJOR ? LINES : SWIZZLE / ITEM_BYTES;
    static constexpr int PANEL_BYTES = PANEL_LINES * STEP_BYTES;

    // Calls visit(offset in the tile, coordinates) for each box of this block's part.
    template <class Visit>
    static DEVICE void for_boxes(const Feed& feed, int part, const Tile& tile, int line, int step, Visit visit) {
        const int shift = part * feed.box_rows, k = step * STEP;
        const int inner = tile.inner * feed.inner_step, outer = tile.outer * feed.outer_step;
#pragma unroll
        for (int panel = 0; panel < LINES / PANEL_LINES; ++panel) {
            visit(panel * PANEL_BYTES + shift * SWIZZLE,
                  K_MAJOR ? make_int4(k, line + shift, inner, outer)
                          : make_int4(line + panel * PANEL_LINES, k + shift, inner, outer));
        }
    }

    // The wgmma descriptor of the tile at `address`: the start, the distance between panels, the distance between
    // groups of eight rows, and the swizzle.
    static DEVICE u64 descriptor(u32 address) {
        constexpr u64 mode = SWIZZLE == 128 ? 1 : SWIZZLE == 64 ? 2 : 3;
        constexpr u32 panel_stride = K_MAJOR ? 1 : PANEL_BYTES / 16;
        return mode << 62 | u64(8 * SWIZZLE / 16) << 32 | (panel_stride << 16 | (address & 0x3ffff) / 16);
    }

    // What moves a descriptor on to the next 32 bytes of K.
    static constexpr int NEXT_K = (K_MAJOR ? 32 : 32 / ITEM_BYTES * SWIZZLE) / 16;
};

using TileOfA = OperandTile<TILE_M, A_K_MAJOR, 128>;
using TileOfB = OperandTile<TILE_N, B_K_MAJOR, B_SWIZZLE>;

