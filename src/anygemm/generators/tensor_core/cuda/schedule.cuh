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
    View ends;  // the row of A at which each group ends
};

struct Tile {
    int outer, inner;  // the batch indices of A and B; a group counts as an inner batch index
    int result_outer, result_inner;  // the batch indices of the result
    int row, column;  // the tile's top left corner
    int row_end;  // rows from here on are not this tile's to store
    int first_step, steps;  // the range of K, in steps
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

    // In a grouped product, `job` counts from the start of the current group. After the last group comes one with no
    // steps of K, which stores zeros in the rows that are left.
    DEVICE bool find_in_groups(const Jobs& jobs, Tile& tile) {
        while (job >= tiles_down * jobs.across) {
            if (group == jobs.groups) return false;
            job -= tiles_down * jobs.across;
            group_begin = group_end;
            i64 end = jobs.m;
            if (++group < jobs.groups) end = *(const End*)(jobs.ends.base + group * jobs.ends.column_stride);
            group_end = min(max(end, i64(group_begin)), i64(jobs.m));
            tiles_down = jobs.height.quotient(group_end - group_begin + jobs.height.value - 1);
        }
        tile.row = group_begin + job % tiles_down * jobs.height.value + row_shift;
        tile.column = job / tiles_down * jobs.width + column_shift;
        tile.row_end = group_end;
        tile.outer = tile.result_outer = tile.result_inner = 0;
        tile.inner = group;
        tile.first_step = 0;
        tile.steps = group < jobs.groups ? jobs.steps : 0;
        return true;
    }
};
