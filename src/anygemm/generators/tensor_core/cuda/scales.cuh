// How a line of floats is scaled to integers, from the sum of its squares.

struct Scale {
    static constexpr int LEAST = 1023 - 800 << 20, MOST = 1023 + 800 << 20;  // high words, so nothing overflows later
    f64 squares;

    // Any other line becomes zeros. Unless it was zeros already, it is not `is_zero` once cut, so its sums are in doubt.
    DEVICE bool is_usable() const { return u32(__double2hiint(squares) - LEAST) < MOST - LEAST; }
    DEVICE bool is_zero() const { return __double_as_longlong(squares) << 1 == 0; }

    // Of the largest power of two that keeps the sum of squares under the float64 whose high word is given.
    DEVICE int exponent(int limit) const { return is_usable() ? limit - 1 - __double2hiint(squares) >> 21 : 0; }
};

DEVICE f64 power_of_two(int exponent) { return __hiloint2double(1023 + exponent << 20, 0); }

// The low bytes of four words.
DEVICE u32 low_bytes(const u32 (&words)[4]) {
    return __byte_perm(__byte_perm(words[0], words[1], 0x40), __byte_perm(words[2], words[3], 0x40), 0x5410);
}
