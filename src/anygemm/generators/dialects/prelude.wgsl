% import "portable.c" as portable
inline u32 bits_of(f32 value) { return bitcast<u32>(value); }
inline f32 from_bits(u32 bits) { return bitcast<f32>(bits); }
inline bool is_nan(f32 value) { return (bits_of(value) & 0x7fffffffu) > 0x7f800000u; }
inline f32 fabs(f32 value) { return abs(value); }
inline f32 rint(f32 value) { return round(value); }

// pack2x16float promises neither a rounding nor an infinity, so only its inverse is used.
inline f32 decode_f16(u32 bits) { return unpack2x16float(bits).x; }
{{ portable.decode_by_shifting() -}}
{{ portable.encode_f16() -}}
{{ portable.encode_bf16() -}}
{{ portable.float8() }}

{# x times a polynomial in x * x, by Horner's rule. #}
% macro odd_series(x, coefficients)
{{x}} * {% for each in coefficients[:-1] %}({{"%.9g" % each}} + {{x}} * {{x}} * {% endfor %}{{"%.9g" % coefficients[-1]}}{{")" * (coefficients|length - 1)}}
%- endmacro
// The built-in log and tanh bound only their absolute error, so Taylor series take over near their zeros.
inline f32 accurate_log(f32 x) {
    const f32 ratio = (x - 1.0) / (x + 1.0);
    const f32 near_one = {{ odd_series("ratio", [2, 2 / 3, 2 / 5, 2 / 7, 2 / 9]) }};
    return select(select(log(x), near_one, abs(x - 1.0) < 0.3), x, is_nan(x));
}
inline f32 accurate_tanh(f32 x) {
    const f32 near_zero = {{ odd_series("x", [1, -1 / 3, 2 / 15, -17 / 315, 62 / 2835, -1382 / 155925]) }};
    const f32 far = sign(x) * (1.0 - 2.0 / (exp(2.0 * min(abs(x), 20.0)) + 1.0));
    return select(select(far, near_zero, abs(x) < 0.35), x, is_nan(x));
}
// Away from zero this is Abramowitz and Stegun's formula 7.1.26, good to 1.5e-7.
inline f32 erf(f32 x) {
    const f32 near_zero = 1.128379167 * {{ odd_series("x", [1, -1 / 3, 1 / 10, -1 / 42, 1 / 216, -1 / 1320, 1 / 9360, -1 / 75600]) }};
    const f32 size = min(abs(x), 6.0);
    const f32 t = 1.0 / (1.0 + 0.3275911 * size);
    const f32 tail = t * (0.254829592 + t * (-0.284496736 + t * (1.421413741 + t * (-1.453152027 + t * 1.061405429))));
    return select(select(sign(x) * (1.0 - tail * exp(-size * size)), near_zero, size < 0.7), x, is_nan(x));
}
// The built-in sin and cos are bounded only within half a turn. This gives |x| in units of 2^-32 turns, modulo a turn:
// the sum of its mantissa's products with each byte of 1 / (2 pi), shifted into place.
inline u32 shifted_by(u32 value, i32 places) {
    return select(select(value >> u32(-places), value << u32(places), places > 0), 0u, abs(places) > 31);
}
inline u32 turns(f32 x) {
    const u32 mantissa = (bits_of(x) & 0x7fffffu) | 0x800000u;
    const i32 places = i32((bits_of(x) >> 23u) & 0xffu) - 118;
    u32 total = 0u;
% for byte in "28be60db9391054a7f09d5f47d4d377036d8a5664f"|batch(2)
    total += shifted_by(mantissa * 0x{{byte|join}}u, places - {{8 * loop.index}});
% endfor
    return total;
}
inline f32 sine_of_turns(u32 angle, f32 x) {
    const u32 mirrored = select(angle, 0x80000000u - angle, angle + 0x40000000u >= 0x80000000u);
    const f32 r = select(f32(bitcast<i32>(mirrored)) * 1.46291808e-9, x, abs(x) < 1.5);
    return {{ odd_series("r", [1, -1 / 6, 1 / 120, -1 / 5040, 1 / 362880, -1 / 39916800, 1 / 6227020800]) }};
}
inline f32 unless_infinite(f32 value, f32 x) {
    return select(value, from_bits(bits_of(x) | 0x400000u), (bits_of(x) & 0x7f800000u) == 0x7f800000u);
}
inline f32 accurate_sin(f32 x) { return unless_infinite(sine_of_turns(select(turns(x), 0u - turns(x), x < 0.0), x), x); }
inline f32 accurate_cos(f32 x) { return unless_infinite(sine_of_turns(turns(x) + 0x40000000u, 2.0), x); }
