// Decides which tiles a thread block computes, and in what order. schedule.py builds the `Jobs` argument.
//
// A job is one tile for each block of a cluster, over one slice of K. A band is several rows of jobs. Jobs run down a
// band before moving across, and every other band runs backwards, so that the jobs in flight share their operands in
// L2. With bands of two rows, the order is:
//
//      0   2   4   6
//      1   3   5   7
//     14  12  10   8
//     15  13  11   9
//
// A symmetric result may have only the jobs of its lower triangle. The triangle is then folded into a rectangle: each
// of its long rows, from the bottom up, is completed by one of the short rows from the top.

struct Jobs {  // the fields that a block needs for its first load come first
    int count;  // the jobs in all; only an upper bound for a grouped product
    int steps;  // the steps of K that one block takes for a tile, but see longer_parts
    int across;  // the jobs along N
    int full_bands;  // the bands that have the full band_height
    Divisor per_band, band_height, last_band_height;  // the jobs in a band, and the rows of jobs in one
    int width;  // the columns of the result that a job covers
    Divisor height;  // the rows of the result that a job covers
    int m, n;
    int parts;  // the blocks of a cluster that divide a slice of K between them
    int longer_parts;  // K is cut into slices * parts ranges, and this many at the start take one more step
    int side;  // the side of the triangle in jobs, or 0 if the whole result is computed
    // The jobs in one matrix, the slices of K, and the size of the inner batch axis. Each slice has its own matrix of
    // partial sums, along the result's outer batch axis.
    Divisor per_matrix, slices, inner;
    int groups;  // the number of groups in a grouped product
    View ends;  // the row of A at which each group ends, or with GROUP_STEP the element of K
    int k;

    // Returns a group's end as it is stored, but clamped between `least` and `most`.
    DEVICE int end_of(int group, int least, int most) const {
        const End end = *(const End*)(ends.base + group * ends.column_stride);
        return end < least ? least : end > most ? most : end;
    }
};

struct Tile {
    int outer, inner;  // the batch indices of A and B; a group counts as an inner batch index
    int result_outer, result_inner;  // the batch indices of the result
    int row, column;  // the tile's top left corner
    int row_end;  // rows from here on are not this tile's to store
    int first_step, steps;  // the range of K, in steps
    int column_end;  // like `row_end`, in a grouped product whose kernel has swapped A and B
    int depth;  // with GROUP_STEP, the elements in this product's group of K
};

// Iterates over one thread block's tiles, which are in jobs `job`, `job + stride` and so on. The block's position in
// its cluster gives it its `part` of K, and the shift of its tile within a job.
struct Schedule {
    int job, stride, part, row_shift, column_shift;
    bool is_first = true;  // the first job needs no bounds check, as no grid has more clusters than jobs
    int group = -1, group_begin = 0, group_end = 0, tiles_down = 0;

    // Fills in the next tile, or returns false if there is none.
    DEVICE bool next(const Jobs& jobs, Tile& tile) {
        const bool found = GROUPED ? find_in_groups(jobs, tile) : find_in_batch(jobs, tile);
        if (GROUP_STEP && found) find_group_of_k(jobs, tile);
        job += stride, is_first = false;
        return found;
    }

    DEVICE bool find_in_batch(const Jobs& jobs, Tile& tile) const {
        if (!is_first && job >= jobs.count) return false;
        int rest = BATCHED ? job : 0, band = BATCHED ? jobs.per_matrix.peel(rest) : job;
        int across = jobs.per_band.peel(band);
        const Divisor height = band < jobs.full_bands ? jobs.band_height : jobs.last_band_height;
        int down = band * jobs.band_height.value + height.peel(across);
        if (band % 2) across = jobs.across - 1 - across;
        if (MIRRORS && jobs.side) {  // unfolds the rectangle into the triangle
            const bool is_long = across < jobs.side - down;
            down = is_long ? jobs.side - 1 - down : down - jobs.side % 2;
            if (!is_long) across = jobs.across - 1 - across;
        }
        tile.row = down * jobs.height.value + row_shift;
        tile.column = across * jobs.width + column_shift;
        tile.row_end = jobs.m;
        const int slice = BATCHED ? jobs.slices.peel(rest) : 0, index = BATCHED ? slice * jobs.parts + part : part;
        tile.first_step = index * jobs.steps + (BATCHED || DIVIDES_K ? min(index, jobs.longer_parts) : 0);
        tile.steps = jobs.steps + ((BATCHED || DIVIDES_K) && index < jobs.longer_parts);
        tile.result_inner = tile.inner = BATCHED ? jobs.inner.peel(rest) : 0;
        tile.outer = rest;
        tile.result_outer = rest * jobs.slices.value + slice;
        return true;
    }

    // Each product of the batch sums its own group of K, in steps of GROUP_STEP elements. The operands' inner batch
    // stride is their stride along K, so an inner batch index says where the group starts.
    static DEVICE void find_group_of_k(const Jobs& jobs, Tile& tile) {
        int begin = 0;
        for (int earlier = threadIdx.x % 32; earlier < tile.inner; earlier += 32) begin = jobs.end_of(earlier, begin, jobs.k);
        begin = __shfl_sync(~0u, running_maximum(begin), 31);
        tile.depth = jobs.end_of(tile.inner, begin, jobs.k) - begin;
        tile.inner = begin;
        tile.steps = max((tile.depth + GROUP_STEP - 1) / max(GROUP_STEP, 1), 1);
    }

    // Moves on to the group that holds the job, or as far as one pass reaches. Each lane looks at GROUP_RUN groups.
    DEVICE void pass_groups(const Jobs& jobs) {
        const int lane = threadIdx.x % 32, first = group + 1 + lane * GROUP_RUN;
        const auto tiles_in = [&](int rows) { return jobs.height.quotient(rows + jobs.height.value - 1); };
        int ends[GROUP_RUN + 1] = {group_end};
#pragma unroll
        for (int i = 0; i < GROUP_RUN; ++i) {
            const int stored = jobs.end_of(min(first + i, jobs.groups - 1), group_end, jobs.m);
            ends[i + 1] = first + i < jobs.groups ? max(stored, ends[i]) : jobs.m;
        }
        const int earlier_end = __shfl_up_sync(~0u, running_maximum(ends[GROUP_RUN]), 1);
        if (lane) ends[0] = earlier_end;
        int own_tiles = 0;
#pragma unroll
        for (int i = 0; i < GROUP_RUN; ++i) ends[i + 1] = max(ends[i + 1], ends[0]), own_tiles += tiles_in(ends[i + 1] - ends[i]);

        // Each lane finds the last of its groups that starts at or before the job. The last lane that has one wins.
        int left = job - (tiles_down + running_sum(own_tiles) - own_tiles) * jobs.across;
        const int winner = __popc(__ballot_sync(~0u, left >= 0)) - 1;
#pragma unroll
        for (int i = 0; i < GROUP_RUN; ++i) {
            if (i == 0 || left >= 0) job = left, group = first + i, group_begin = ends[i], group_end = ends[i + 1];
            left -= tiles_in(ends[i + 1] - ends[i]) * jobs.across;
        }
        job = __shfl_sync(~0u, job, winner), group = __shfl_sync(~0u, group, winner);
        group_begin = __shfl_sync(~0u, group_begin, winner), group_end = __shfl_sync(~0u, group_end, winner);
        tiles_down = tiles_in(group_end - group_begin);
    }

    // In a grouped product, `job` counts from the start of the current group. After the last group comes one with no
    // steps of K, which stores zeros in the rows that are left. The whole warp must call this function.
    DEVICE bool find_in_groups(const Jobs& jobs, Tile& tile) {
        if (!is_first && stride >= jobs.count) return false;
        while (job >= tiles_down * jobs.across) {
            if (group >= jobs.groups) return false;
            pass_groups(jobs);
        }
        const int row = group_begin + job % tiles_down * jobs.height.value, column = job / tiles_down * jobs.width;
        tile.row = (GROUPS_ACROSS ? column : row) + row_shift, tile.column = (GROUPS_ACROSS ? row : column) + column_shift;
        tile.row_end = GROUPS_ACROSS ? jobs.n : group_end, tile.column_end = group_end;
        tile.outer = tile.result_outer = 0;
        tile.inner = group;
        tile.result_inner = group < jobs.groups ? group : -1;  // only an operand with groups has a stride for this
        tile.first_step = part * jobs.steps + (DIVIDES_K ? min(part, jobs.longer_parts) : 0);
        tile.steps = group < jobs.groups ? jobs.steps + (DIVIDES_K && part < jobs.longer_parts) : 0;
        return true;
    }
};
