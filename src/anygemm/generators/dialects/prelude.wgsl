{# The WGSL prelude: the conversions and functions that the shared subset of C assumes. See dialect.py. #}
% import "portable.c" as portable
inline u32 bits_of(f32 value) { return bitcast<u32>(value); }
inline f32 from_bits(u32 bits) { return bitcast<f32>(bits); }
inline bool is_nan(f32 value) { return (bits_of(value) & 0x7fffffffu) > 0x7f800000u; }
// WGSL lets a compiler fuse and regroup arithmetic, but it cannot do so across this function's bit operations. The
// function returns its argument unchanged, except that it sets a NaN's quiet bit.
inline f32 fenced(f32 value) { return select(value, from_bits(bits_of(value) | 0x400000u), is_nan(value)); }
inline u32 bit_count(u32 bits) { return countOneBits(bits); }
inline f32 fabs(f32 value) { return abs(value); }
inline f32 rint(f32 value) { return round(value); }

// pack2x16float guarantees neither its rounding nor overflow to infinity, so only unpacking uses the built-in.
inline f32 decode_f16(u32 bits) { return unpack2x16float(bits).x; }
{{ portable.decode_by_shifting() -}}
{{ portable.encode_f16() -}}
{{ portable.encode_bf16() -}}
{{ portable.float8() }}

// The built-in log and tanh bound only their absolute error, so Taylor series take over near their zeros.
inline f32 accurate_log(f32 x) {
    const f32 ratio = (x - 1.0) / (x + 1.0);
    const f32 near_one = {{ portable.odd_series("ratio", [2, 2 / 3, 2 / 5, 2 / 7, 2 / 9]) }};
    return select(select(log(x), near_one, abs(x - 1.0) < 0.3), x, is_nan(x));
}
inline f32 accurate_tanh(f32 x) {
    const f32 near_zero = {{ portable.odd_series("x", [1, -1 / 3, 2 / 15, -17 / 315, 62 / 2835, -1382 / 155925]) }};
    const f32 far = sign(x) * (1.0 - 2.0 / (exp(2.0 * min(abs(x), 20.0)) + 1.0));
    return select(select(far, near_zero, abs(x) < 0.35), x, is_nan(x));
}
// Away from zero this is Abramowitz and Stegun's formula 7.1.26, good to 1.5e-7.
inline f32 erf(f32 x) {
    const f32 near_zero = 1.128379167 * {{ portable.odd_series("x", [1, -1 / 3, 1 / 10, -1 / 42, 1 / 216, -1 / 1320, 1 / 9360, -1 / 75600]) }};
    const f32 size = min(abs(x), 6.0);
    const f32 t = 1.0 / (1.0 + 0.3275911 * size);
    const f32 tail = t * (0.254829592 + t * (-0.284496736 + t * (1.421413741 + t * (-1.453152027 + t * 1.061405429))));
    return select(select(sign(x) * (1.0 - tail * exp(-size * size)), near_zero, size < 0.7), x, is_nan(x));
}
{{ portable.sine_and_cosine() -}}
