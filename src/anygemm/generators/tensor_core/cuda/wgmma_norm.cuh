// Applies a LayerNorm or an RMSNorm to the caller's few rows, which are the kernel's B. core/norm.py gives the formula.
//
// The consumers of every block do this once, while the first weights are on their way, and leave the result in shared
// memory as a NormedTile. The norm's vectors follow it there. Each thread copies, sums and rewrites its own chunks of 16
// bytes, so the threads meet only to add up their sums.

struct RawRows {
    const char* base;
    const char* vectors[2];  // the weight and the bias, of which the first NORM_VECTORS are used
    int row_stride, row_bytes;
    f32 epsilon, reciprocal_length;
};

struct Normaliser {
    using Chunk = Vector<Item, 8>;
    static constexpr int THREADS = 32 * CONSUMER_WARPS;
    static constexpr int TURNS = (NORMED_CHUNKS + THREADS - 1) / THREADS;  // NORMED_CHUNKS covers whole steps of a row
    const RawRows& raw;

    static DEVICE Chunk& of_row(int row, int chunk) { return ((Chunk*)(shared + NORMED_START))[chunk * NORMED_ROWS + row]; }
    static DEVICE Chunk& of_vector(int vector, int chunk) { return (&of_row(0, NORMED_CHUNKS))[vector * NORMED_CHUNKS + chunk]; }
    static DEVICE void meet_consumers() { asm volatile("bar.sync 1, %0;" ::"n"(THREADS) : "memory"); }

    template <class Visit>
    static DEVICE void each_chunk(Visit visit) {
#pragma unroll 2
        for (int turn = 0, chunk = threadIdx.x; turn < TURNS; ++turn, chunk += THREADS) {
            if (NORMED_CHUNKS % THREADS == 0 || chunk < NORMED_CHUNKS) visit(chunk);
        }
    }

    // The vectors are seldom in L2, and may be fetched while the launch ahead of this one is still running.
    DEVICE void prefetch() const {
#pragma unroll
        for (int i = 0; i < NORM_VECTORS; ++i) {
            const int byte = min(128 * int(threadIdx.x), raw.row_bytes - 16);
            asm volatile("prefetch.global.L2 [%0];" ::"l"(raw.vectors[i] + byte));
        }
    }

    // Stores each row's mean of `term(value, row)`. The warps' sums meet in the patch buffers, which are not yet in use.
    template <class Term>
    DEVICE void find_means(f32 (&means)[NORMED_ROWS], int pass, Term term) const {
        f32* warp_sums = (f32*)(shared + PATCHES_START) + pass * NORMED_ROWS * CONSUMER_WARPS;
#pragma unroll
        for (int row = 0; row < NORMED_ROWS; ++row) {
            f32 sums[2] = {};
            each_chunk([&](int chunk) {
                const Chunk values = of_row(row, chunk);
#pragma unroll
                for (int i = 0; i < 8 && 16 * chunk < raw.row_bytes; ++i) sums[i % 2] += term(widen(values.items[i]), row);
            });
            f32 sum = sums[0] + sums[1];
#pragma unroll
            for (int distance = 16; distance; distance /= 2) sum += __shfl_xor_sync(~0u, sum, distance);
            if (threadIdx.x % 32 == 0) warp_sums[row * CONSUMER_WARPS + threadIdx.x / 32] = sum;
        }
        meet_consumers();
#pragma unroll
        for (int row = 0; row < NORMED_ROWS; ++row) {
            f32 sum = 0;
#pragma unroll
            for (int warp = 0; warp < CONSUMER_WARPS; ++warp) sum += warp_sums[row * CONSUMER_WARPS + warp];
            means[row] = sum * raw.reciprocal_length;
        }
    }

    DEVICE void run() const {
        each_chunk([&](int chunk) {
            const auto copy = [&](Chunk& target, const char* line) {
                const bool exists = 16 * chunk < raw.row_bytes;
                copy_chunk(shared_address((char*)&target), line + 16 * chunk * exists, exists, true);
            };
#pragma unroll
            for (int row = 0; row < NORMED_ROWS; ++row) copy(of_row(row, chunk), raw.base + row * raw.row_stride);
#pragma unroll
            for (int i = 0; i < NORM_VECTORS; ++i) copy(of_vector(i, chunk), raw.vectors[i]);
        });
        asm volatile("cp.async.wait_all;" ::: "memory");

        f32 means[NORMED_ROWS] = {}, variances[NORMED_ROWS];
        if (IS_CENTRED) find_means(means, 0, [](f32 value, int) { return value; });
        const auto centred = [&](f32 value, int row) { return IS_CENTRED ? value - means[row] : value; };
        find_means(variances, 1, [&](f32 value, int row) { return centred(value, row) * centred(value, row); });

#pragma unroll
        for (int row = 0; row < NORMED_ROWS; ++row) {
            const f32 factor = rsqrtf(variances[row] + raw.epsilon);
            each_chunk([&](int chunk) {
                if (16 * chunk >= raw.row_bytes) return;  // the zeros past the end of the row stay zeros
                const Chunk values = of_row(row, chunk);
                const Chunk weights = NORM_VECTORS > 0 ? of_vector(0, chunk) : values;
                const Chunk biases = NORM_VECTORS > 1 ? of_vector(1, chunk) : values;
                const auto normalised = [&](int i) {
                    f32 value = centred(widen(values.items[i]), row) * factor;
                    if (NORM_VECTORS > 0) value *= widen(weights.items[i]);
                    return NORM_VECTORS > 1 ? value + widen(biases.items[i]) : value;
                };
                Vector<u32, 4> pairs;
#pragma unroll
                for (int i = 0; i < 4; ++i) pairs.items[i] = narrow_pair<Item>(normalised(2 * i), normalised(2 * i + 1));
                memcpy(&of_row(row, chunk), &pairs, 16);
            });
        }
        publish_shared();
        meet_consumers();
    }
};
