// Helpers that cut.cu and join.cu share. Before a line of floats (a row of A or a column of B) is rounded to integers,
// it is scaled by a power of two that depends on the sum of its squares. The "high word" of a float64 is its top 32
// bits: the sign, the exponent with its bias of 1023, and 20 bits of the fraction.

struct Scale {
    // The high words of 2^-800 and 2^800. With a sum of squares in this range, nothing overflows later.
    static constexpr int LEAST = 1023 - 800 << 20, MOST = 1023 + 800 << 20;
    f64 squares;

    // Whether the sum of squares is in that range. An unusable line is cut as if it were zeros. Unless it really is all
    // zeros, cut.cu makes sure that `is_zero` is false for it, so join.cu marks its sums to be computed again.
    DEVICE bool is_usable() const { return u32(__double2hiint(squares) - LEAST) < MOST - LEAST; }
    DEVICE bool is_zero() const { return __double_as_longlong(squares) << 1 == 0; }

    // Returns the exponent of the largest power of two that keeps the scaled line's sum of squares under the float64
    // whose high word is `limit`. The shift drops the 20 bits of fraction and halves the exponent, for a square root.
    DEVICE int exponent(int limit) const { return is_usable() ? limit - 1 - __double2hiint(squares) >> 21 : 0; }
};

DEVICE f64 power_of_two(int exponent) { return __hiloint2double(1023 + exponent << 20, 0); }

// Packs the low bytes of four words into one word.
DEVICE u32 low_bytes(const u32 (&words)[4]) {
    return __byte_perm(__byte_perm(words[0], words[1], 0x40), __byte_perm(words[2], words[3], 0x40), 0x5410);
}
