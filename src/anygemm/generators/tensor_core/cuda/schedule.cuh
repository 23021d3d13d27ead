// Which tiles a block computes, and in what order.
//
// A job is one tile for each block of a cluster, over one slice of K. Jobs run down a band of tile rows before moving
// across, and every other band runs backwards, so that those in flight share their operands in L2.
//
// A symmetric result may have only the jobs of its lower triangle. Those are folded into a rectangle: each of the long
// rows, from the bottom up, is completed by one of the short ones.

struct Jobs {  // what a block needs for its first load comes first
    int count;  // not known on the host for a grouped product
    int steps;  // K steps in a part
    int across;  // jobs along N
    int full_bands;
    Divisor per_band, band_height, last_band_height;
    int width;
    Divisor height;  // of the part of the result that a job covers
    int m, n;
    int parts;  // blocks of a cluster that divide a slice between them
    int longer_parts;  // the first few parts take one more step
    int side;  // of the triangle, in jobs, or 0 if all are done
    Divisor per_matrix, slices, inner;  // each slice of K has its own result, along the outer batch axis
    int groups;
    View ends;
};

struct Tile {
    int outer, inner;  // a group counts as an inner batch index
    int result_outer, result_inner;
    int row, column;
    int row_end;  // rows from here on are not this tile's to store
    int first_step, steps;
};

struct Schedule {
    int job, stride, part, row_shift, column_shift;
    bool is_first = true;  // no grid is larger than its jobs
    int group = -1, group_begin = 0, group_end = 0, tiles_down = 0;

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
        if (MIRRORS && jobs.side) {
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

    // Here `job` counts from the start of the current group. After the last group comes one with no K steps, which
    // stores zeros in the rows that are left.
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
