// Undoes the scaling of a split product's sums. split.cu explains the high and low float16 parts, their scales, and
// what makes a line (a row of A or a column of B) wide.

struct Unsplit {
    View a, b;  // the original float32 operands, each as lines by K
    View a_scales, b_scales;  // an int for each line: twice its exponent, plus 1 if the line is wide
    int k;
};

// Underflow in a wide line changes each term by at most 2^-21 in scaled units, which is too little to show in a scaled
// sum of this size or more.
constexpr f32 SAFE_SUM = 128.0f;

// Scales a lane's sums back by their lines' exponents. A sum that is not finite, or that underflow may have spoilt, is
// computed again from the float32 operands.
DEVICE void unsplit(f32 (&sums)[SUMS], const Unsplit& source, const Tile& tile, int n, int warp, int lane) {
    constexpr int COLUMNS = 4;  // the columns that a lane handles at a time, in each of its two rows
    const auto scale = [&](const View& scales, int line) {
        return *(const int*)scales.row(tile.outer, tile.inner, line);
    };
    const int first_row = tile.row + 16 * warp + lane / 4;
    const int rows[2] = {min(first_row, tile.row_end - 1), min(first_row + 8, tile.row_end - 1)};
    const int row_scales[2] = {scale(source.a_scales, rows[0]), scale(source.a_scales, rows[1])};
#pragma unroll
    for (int first = 0; first < SUMS; first += 2 * COLUMNS) {
        int columns[COLUMNS];
        u32 doubtful = 0;
#pragma unroll
        for (int i = 0; i < 2 * COLUMNS; ++i) {
            const int place = tile.column + (first + i) / 4 * 8 + lane % 4 * 2 + i % 2;
            const int column = columns[i / 4 * 2 + i % 2] = min(place, n - 1);
            const int row_scale = row_scales[i / 2 % 2], column_scale = scale(source.b_scales, column);
            const bool sound = fabsf(sums[first + i]) >= ((row_scale | column_scale) & 1 ? SAFE_SUM : 0.0f);
            doubtful |= u32(!sound && place < n && first_row + i / 2 % 2 * 8 < tile.row_end) << i;
            sums[first + i] = scalbnf(sums[first + i], (row_scale >> 1) + (column_scale >> 1));
        }
        if (!doubtful) continue;

        f32 exact[2 * COLUMNS] = {};
        const auto element = [&](const View& operand, int line, int k) {
            return *(const f32*)(operand.row(tile.outer, tile.inner, line) + k * operand.column_stride);
        };
#pragma unroll 4
        for (int k = tile.first_step * STEP; k < min((tile.first_step + tile.steps) * STEP, source.k); ++k) {
#pragma unroll
            for (int i = 0; i < 2 * COLUMNS; ++i) {
                exact[i] += element(source.a, rows[i / 2 % 2], k) * element(source.b, columns[i / 4 * 2 + i % 2], k);
            }
        }
#pragma unroll
        for (int i = 0; i < 2 * COLUMNS; ++i) {
            if (doubtful >> i & 1) sums[first + i] = exact[i];
        }
    }
}
