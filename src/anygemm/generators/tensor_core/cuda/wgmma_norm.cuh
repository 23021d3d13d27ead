// Applies a LayerNorm or an RMSNorm to the caller's few rows, which are the kernel's B. The producer warp for B reads the
// rows itself, and writes the normalised values where TMA would have put the raw ones. Every block repeats this work,
// which takes less time than a launch of its own would. core/norm.py gives the formula.

struct RawRows {
    const char* base;
    const char* vectors[2];  // the weight and the bias, of which the first NORM_VECTORS are used
    int row_stride, row_bytes;
    f32 epsilon, reciprocal_length;
};

struct Normaliser {
    using Chunk = Vector<Item, 8>;
    // In one step a row has CHUNKS chunks of 16 bytes. Each turn of the warp covers TURN_ROWS rows.
    static constexpr int CHUNKS = 8 * DEPTHS, TURN_ROWS = 32 / CHUNKS, TURNS = (NORMED_ROWS + TURN_ROWS - 1) / TURN_ROWS;
    const RawRows& raw;
    const int lane = threadIdx.x % 32;
    f32 means[TURNS] = {}, factors[TURNS] = {};  // for the lane's row in each turn

    // Returns the mean over a row of `term(value)`.
    template <class Term>
    DEVICE f32 mean_of(int row, Term term) const {
        f32 sums[2] = {};
#pragma unroll 2
        for (int byte = 16 * lane; byte < raw.row_bytes; byte += 512) {
            const Chunk chunk = *(const Chunk*)(raw.base + row * raw.row_stride + byte);
#pragma unroll
            for (int i = 0; i < 8; ++i) sums[i % 2] += term(widen(chunk.items[i]));
        }
        f32 sum = sums[0] + sums[1];
#pragma unroll
        for (int distance = 16; distance; distance /= 2) sum += __shfl_xor_sync(~0u, sum, distance);
        return sum * raw.reciprocal_length;
    }

    DEVICE Normaliser(const RawRows& raw, bool is_wanted) : raw(raw) {
        if (!is_wanted) return;
        const auto prefetch = [](const char* line) { asm volatile("prefetch.global.L1 [%0];" ::"l"(line)); };
#pragma unroll 1
        for (int byte = 128 * lane; byte < raw.row_bytes; byte += 4096) {
#pragma unroll
            for (int row = 0; row < NORMED_ROWS; ++row) prefetch(raw.base + row * raw.row_stride + byte);
#pragma unroll
            for (int i = 0; i < NORM_VECTORS; ++i) prefetch(raw.vectors[i] + byte);
        }
#pragma unroll
        for (int row = 0; row < NORMED_ROWS; ++row) {
            const f32 mean = IS_CENTRED ? mean_of(row, [](f32 value) { return value; }) : 0;
            const f32 variance = mean_of(row, [&](f32 value) { return (value - mean) * (value - mean); });
            if (lane / CHUNKS != row % TURN_ROWS) continue;
            means[row / TURN_ROWS] = mean, factors[row / TURN_ROWS] = rsqrtf(variance + raw.epsilon);
        }
    }

    // Fills a stage with one step, and arrives on its `full` barrier. The stage's other rows keep whatever they held,
    // which affects only sums that are never stored.
    DEVICE void load(u32 stage, int step, u32 full) const {
        const int chunk = lane % CHUNKS, byte = (step * CHUNKS + chunk) * 16;
#pragma unroll
        for (int turn = 0; turn < TURNS; ++turn) {
            const int row = turn * TURN_ROWS + lane / CHUNKS;
            if (row >= NORMED_ROWS) continue;
            u32 pairs[4] = {};
            if (byte < raw.row_bytes) {
                const Chunk values = *(const Chunk*)(raw.base + row * raw.row_stride + byte);
                Chunk vectors[2];
#pragma unroll
                for (int i = 0; i < NORM_VECTORS; ++i) vectors[i] = *(const Chunk*)(raw.vectors[i] + byte);
                const auto normalised = [&](int i) {
                    f32 value = (widen(values.items[i]) - (IS_CENTRED ? means[turn] : 0)) * factors[turn];
                    if (NORM_VECTORS > 0) value *= widen(vectors[0].items[i]);
                    return NORM_VECTORS > 1 ? value + widen(vectors[1].items[i]) : value;
                };
#pragma unroll
                for (int i = 0; i < 4; ++i) pairs[i] = narrow_pair<Item>(normalised(2 * i), normalised(2 * i + 1));
            }
            const u32 target = stage + chunk / 8 * TileOfB::PANEL_BYTES + row * STEP_BYTES + (chunk ^ row) % 8 * 16;
            asm volatile("st.shared.v4.b32 [%0], {%1, %2, %3, %4};"
                         ::"r"(target), "r"(pairs[0]), "r"(pairs[1]), "r"(pairs[2]), "r"(pairs[3]) : "memory");
        }
        publish_shared();
        __syncwarp();
        if (is_leader()) barrier_expect(full, 0);
    }
};
