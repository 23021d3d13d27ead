// Loads the caller's A where a list picks its rows. TMA cannot gather, so producer warps copy the rows with cp.async, in
// chunks of 16 bytes, to the places where TMA would have put them.

struct PickedRows {
    const char* base;
    const int* picks;
    int row_stride, row_bytes;
};

// One warp's share of a tile of LINES lines. In each turn, the warp copies four lines, with eight lanes to a line. Lines
// past the end of the group keep whatever the stage held, which affects only sums that are never stored.
template <int LINES, int PANEL_BYTES>
struct Gatherer {
    static constexpr int STRIDE = 4 * GATHERING_WARPS, TURNS = (LINES + STRIDE - 1) / STRIDE;
    const PickedRows& rows;
    int first_line, count;  // the warp's first line, and the lines from there to the end of the tile or group
    int picks[(TURNS + 7) / 8];  // between them, the lanes hold the picks of eight turns in each of these

    DEVICE Gatherer(const PickedRows& rows, int first, int end, int warp)
        : rows(rows), first_line(4 * warp), count(min(end - first, LINES) - 4 * warp) {
#pragma unroll
        for (int turn = 0; turn < TURNS; turn += 8) {
            const int line = (turn + threadIdx.x % 32 / 4) * STRIDE + threadIdx.x % 4;
            picks[turn / 8] = line < count ? rows.picks[first + first_line + line] : 0;
        }
    }

    DEVICE void load(u32 stage, int step) const {
        // Without the pin, the compiler keeps the lane's many offsets, for which a producer has too few registers.
        u32 lane = threadIdx.x % 32;
        pin(lane);
        const int byte = step * DEPTHS * STEP_BYTES + lane % 8 * 16, lines_left = count - lane / 8;
        const u32 line = first_line + lane / 8, first = stage + line * STEP_BYTES + (lane ^ line) % 8 * 16;
#pragma unroll
        for (int turn = 0; turn < TURNS; ++turn) {
            if (turn % 4 == 0 && turn * STRIDE >= count) break;
            const int pick = __shfl_sync(~0u, picks[turn / 8], turn % 8 * 4 + lane / 8);
            const u32 target = (first ^ turn * STRIDE % 8 * 16) + turn * STRIDE * STEP_BYTES;
            const char* chunk = rows.base + byte + i64(pick) * rows.row_stride;
#pragma unroll
            for (int panel = 0; panel < DEPTHS; ++panel) {
                const int shift = panel * STEP_BYTES;
                copy_chunk(target + panel * PANEL_BYTES, chunk + shift, byte + shift < rows.row_bytes, turn * STRIDE < lines_left);
            }
        }
    }
};
