// From a warp's sums to the records of problem/reduction.py, without leaving registers.
//
// The sums are 16 rows as tensor cores hold them: a quad of lanes has two rows, and each lane two neighbouring columns
// in every eight. A lane folds its own part of a segment, and two shuffles join those of the quad.

template <class T, class Fold>
DEVICE T across_quad(T value, Fold fold) {
    value = fold(value, __shfl_xor_sync(~0u, value, 1));
    return fold(value, __shfl_xor_sync(~0u, value, 2));
}

// `sum(i)` is for row lane / 4 + i / 2 % 2 * 8 and column i / 4 * 8 + lane % 4 * 2 + i % 2.
template <int COLUMNS, class Sums>
DEVICE void store_records(const Result& result, Sums sum, int outer, int inner, int first_row, int row_end,
                          int first_column, int n, int lane) {
    constexpr int KEYS = SEGMENT / 2;
    const auto place = [&](int i) { return i / 4 * 8 + i % 2 | lane % 4 * 2; };
#pragma unroll
    for (int start = 0; start < COLUMNS; start += SEGMENT) {
        const int column = first_column + start;
        if (column >= n || first_row >= row_end) return;
        Work keys[KEYS];
#pragma unroll
        for (int i = 0; i < KEYS; i += 2) {
            const int row = min(first_row + lane / 4 + i / 2 % 2 * 8, row_end - 1);
            const OperandPairs operands = result.load(outer, inner, row, column + place(i), n);
#pragma unroll
            for (int j = i; j < i + 2; ++j) keys[j] = key_of(result.finish(sum(start / 2 + j), operands, j % 2), place(j));
        }
        if (column + SEGMENT > n) {
#pragma unroll
            for (int i = 0; i < KEYS; ++i) {
                if (place(i) >= n - column) keys[i] = neutral_value();
            }
        }
        Work firsts[4];
#pragma unroll
        for (int i = 0; i < KEYS; ++i) firsts[i % 4] = i < 4 ? keys[i] : fold_first(firsts[i % 4], keys[i]);
#pragma unroll
        for (int half = 0; half < 2; ++half) {
            struct alignas(RECORD_WORDS * sizeof(Work)) {
                Work first;
#if RECORD_WORDS == 2
                Second second;
#endif
            } record{across_quad(fold_first(firsts[2 * half], firsts[2 * half + 1]), fold_first)};
#if RECORD_WORDS == 2
            Second seconds[2];
#pragma unroll
            for (int j = 0; j < KEYS / 2; ++j) {
                const int i = j / 2 * 4 + 2 * half + j % 2;
                const Second term = second_term(keys[i], record.first, GIVES_COLUMNS ? column + place(i) : 1);
                seconds[j % 2] = j < 2 ? term : fold_second(seconds[j % 2], term);
            }
            record.second = across_quad(fold_second(seconds[0], seconds[1]), fold_second);
#endif
            const int row = first_row + lane / 4 + 8 * half;
            if (lane % 4 == 0 && row < row_end) ((decltype(record)*)result.out.row(outer, inner, row))[column / SEGMENT] = record;
        }
    }
}
