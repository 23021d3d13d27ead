// Reduces a warp's sums along their rows without leaving registers, and stores one record for each segment of SEGMENT
// columns. core/reduction.py defines records, and generators/dialects/reduction.c has `key_of`, `second_term` and the
// folds. A key is a result after the epilogue, in the form in which it is folded.
//
// The sums are 16 rows, laid out as tensor cores hold them: each group of four lanes has two rows, and each lane has
// two neighbouring columns in every eight. A lane folds its own part of a segment, and two shuffles combine the four
// lanes.

constexpr int KEYS = SEGMENT / 4;  // the keys that a lane holds for one segment of one row

struct alignas(RECORD_WORDS * sizeof(Work)) Record {
    Work first;
#if RECORD_WORDS == 2
    Second second;
#endif
};

// Returns the column of a lane's i-th key, relative to that of its first key.
DEVICE constexpr int place_of(int i) { return i / 2 * 8 + i % 2; }

#if KEEPS_LEAST_TWO
// Returns the two least keys of two records.
DEVICE Record joined(Record a, Record b) {
    return {fminf(a.first, b.first), fminf(fmaxf(a.first, b.first), fminf(a.second, b.second))};
}

// Finds the two least keys of a segment together, which takes fewer instructions than two passes. A key's low bits hold
// its column in the segment. The lane's offset is added to those bits only once, in the lane's least key.
DEVICE Record record_of(const Work (&keys)[KEYS], int, int lane) {
    Record record;
#pragma unroll
    for (int i = 0; i < KEYS; i += 2) {
        const Record pair{fminf(keys[i], keys[i + 1]), fmaxf(keys[i], keys[i + 1])};
        record = i ? joined(record, pair) : pair;
    }
    record.first = from_bits(bits_of(record.first) | lane % 4 * 2);
#pragma unroll
    for (int other = 1; other < 4; other *= 2) {
        record = joined(record, {__shfl_xor_sync(~0u, record.first, other), __shfl_xor_sync(~0u, record.second, other)});
    }
    return record;
}
#else
// Folds term(0) to term(KEYS - 1) in two independent chains, and then across the four lanes that share a row.
template <class Term, class Fold>
DEVICE auto folded(Term term, Fold fold) {
    decltype(term(0)) chains[2] = {term(0), term(1)};
#pragma unroll
    for (int i = 2; i < KEYS; ++i) chains[i % 2] = fold(chains[i % 2], term(i));
    auto total = fold(chains[0], chains[1]);
    total = fold(total, __shfl_xor_sync(~0u, total, 1));
    return fold(total, __shfl_xor_sync(~0u, total, 2));
}

DEVICE Record record_of(const Work (&keys)[KEYS], int column, int) {
    Record record{folded([&](int i) { return keys[i]; }, fold_first)};
#if RECORD_WORDS == 2
    const auto term = [&](int i) { return second_term(keys[i], record.first, GIVES_COLUMNS ? column + place_of(i) : 1); };
    record.second = folded(term, fold_second);
#endif
    return record;
}
#endif

// Applies the epilogue to 16 rows of COLUMNS sums, and stores their records.
// `sum(i)` is this lane's sum for row lane / 4 + i / 2 % 2 * 8 and column i / 4 * 8 + lane % 4 * 2 + i % 2.
template <int COLUMNS, class Sums>
DEVICE void store_records(const Result& result, Sums sum, int outer, int inner, int first_row, int row_end,
                          int first_column, int n, int lane) {
#pragma unroll
    for (int start = 0; start < COLUMNS; start += SEGMENT) {
        if (first_column + start >= n || first_row >= row_end) return;
        const int column = first_column + start + lane % 4 * 2;
        Work keys[2][KEYS];
        const auto make_keys = [&](bool is_inside) {
#pragma unroll
            for (int pair = 0; pair < KEYS; ++pair) {
                const int half = pair % 2, i = pair - half, row = min(first_row + lane / 4 + 8 * half, row_end - 1);
                const OperandPairs operands = result.load(outer, inner, row, column, n, place_of(i), is_inside);
#pragma unroll
                for (int j = i; j < i + 2; ++j) {
                    const Work value = result.finish(sum(start / 2 + 2 * pair + j % 2), operands, j % 2);
                    keys[half][j] = is_inside || place_of(j) < n - column ? key_of(value, place_of(j)) : neutral_value();
                }
            }
        };
        first_column + start + SEGMENT <= n ? make_keys(true) : make_keys(false);
#pragma unroll
        for (int half = 0; half < 2; ++half) {
            const Record record = record_of(keys[half], column, lane);
            const int row = first_row + lane / 4 + 8 * half;
            if (lane % 4 == 0 && row < row_end) ((Record*)result.out.row(outer, inner, row))[u32(column) / SEGMENT] = record;
        }
    }
}
