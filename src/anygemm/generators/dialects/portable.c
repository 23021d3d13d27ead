{# Routines in the shared subset of C, which a prelude includes where its language or GPU has no suitable built-in. #}

{#
Defines encode_NAME, which rounds a float32 to the nearest narrow float, ties to even, and returns its bits. `overflow`
is the code of infinity, or of NaN in a format that has no infinity. A float32 has 23 fraction bits and an exponent bias
of 127.
#}
% macro encode(name, exponent_bits, fraction_bits, overflow)
%   set bias = 2 ** (exponent_bits - 1) - 1
%   set dropped = 23 - fraction_bits
inline u32 encode_{{name}}(f32 value) {
    const u32 sign_bit = (bits_of(value) >> 31u) << {{exponent_bits + fraction_bits}}u;
    const u32 magnitude = bits_of(value) & 0x7fffffffu;
    if (magnitude > 0x7f800000u) { return {{2 ** (exponent_bits + fraction_bits) - 1}}u; }
%   if bias < 127
    if (magnitude < {{128 - bias}}u << 23u) {  // a subnormal's code counts multiples of the smallest value
        return sign_bit | u32(rint(from_bits(magnitude) * {{2.0 ** (bias - 1 + fraction_bits)}}f));
    }
%   endif
    const u32 rounded = magnitude + {{2 ** (dropped - 1) - 1}}u + ((magnitude >> {{dropped}}u) & 1u);
    return sign_bit | min((rounded - ({{127 - bias}}u << 23u)) >> {{dropped}}u, {{overflow}}u);
}
% endmacro

% macro encode_f16()
{{ encode("f16", 5, 10, "0x7c00") -}}
% endmacro

% macro encode_bf16()
{{ encode("bf16", 8, 7, "0x7f80") -}}
% endmacro

{# A bfloat16 is the top half of a float32, and an e5m2 is the top half of a float16. #}
% macro decode_by_shifting()
inline f32 decode_bf16(u32 bits) { return from_bits(bits << 16u); }
inline f32 decode_e5m2(u32 bits) { return decode_f16(bits << 8u); }
% endmacro

{#
An e4m3 is decoded by moving its bits into a float16. The exponent biases are 7 and 15, so the result is scaled by 2^8.
The magnitude 0x7f is NaN.
#}
% macro float8()
{{ encode("e4m3", 4, 3, "0x7f") -}}
{{ encode("e5m2", 5, 2, "0x7c") -}}
inline f32 decode_e4m3(u32 bits) {
    const u32 magnitude = bits & 0x7fu;
    return decode_f16(select(((bits & 0x80u) << 8u) | (magnitude << 7u), 0x7e00u, magnitude == 0x7fu)) * 256.0f;
}
% endmacro

{# Smith's method, as in NumPy: scaling by the divisor's larger part avoids overflow. #}
% macro complex_divide(complex, real)
inline {{complex}} divide_{{complex}}({{complex}} a, {{complex}} b) {
    if (b.x == 0 && b.y == 0) { return {{complex}}(a.x / fabs(b.x), a.y / fabs(b.y)); }
    if (fabs(b.x) >= fabs(b.y)) {
        const {{real}} ratio = b.y / b.x;
        const {{real}} scale = 1 / (b.x + b.y * ratio);
        return {{complex}}((a.x + a.y * ratio) * scale, (a.y - a.x * ratio) * scale);
    }
    const {{real}} ratio = b.x / b.y;
    const {{real}} scale = 1 / (b.y + b.x * ratio);
    return {{complex}}((a.x * ratio + a.y) * scale, (a.y * ratio - a.x) * scale);
}
% endmacro

{# Expands to x times a polynomial in x * x, by Horner's rule. The lowest coefficient comes first. #}
% macro odd_series(x, coefficients)
{{x}} * {% for each in coefficients[:-1] %}({{"%.9ef" % each}} + {{x}} * {{x}} * {% endfor %}{{"%.9ef" % coefficients[-1]}}{{")" * (coefficients|length - 1)}}
%- endmacro

{#
Defines accurate_sin and accurate_cos, which have no branches. WGSL bounds the error of its built-ins only from -pi to
pi, and CUDA's have long branches that are too costly to repeat for every sum of a register tile.

An *angle* here is a u32 that counts 2^-32 of a turn, so it wraps round once in a turn. 0x40000000 is a quarter turn.
#}
% macro sine_and_cosine()
// Returns 32 bits of the binary fraction 1 / (2 pi). Words 0 and 1 are zeros that pad it in front.
inline u32 word_of_inverse_turn(u32 index) {
    u32 word = 0u;
%   for word in [0x28be60db, 0x9391054a, 0x7f09d5f4, 0x7d4d3770, 0x36d8a566, 0x4f10e410]
    word = select(word, {{"%#x" % word}}u, index == {{loop.index + 1}}u);
%   endfor
    return word;
}
// Returns |x| in units of 2^-32 turns, modulo a turn (Payne-Hanek reduction). Only 64 bits of 1 / (2 pi) affect the
// result. They start at bit `place` of the padded fraction: the biased exponent, less 127 + 23, plus 64 of padding.
inline u32 angle_of(f32 x) {
    const u32 mantissa = (bits_of(x) & 0x7fffffu) | 0x800000u;
    const u32 place = max((bits_of(x) >> 23u) & 0xffu, 86u) - 86u;
    const u32 up = place & 31u;
    const u32 middle = word_of_inverse_turn(place / 32u + 1u);
    const u32 high = (word_of_inverse_turn(place / 32u) << up) | ((middle >> 1u) >> (31u - up));
    const u32 low = (middle << up) | ((word_of_inverse_turn(place / 32u + 2u) >> 1u) >> (31u - up));
    return mantissa * high + ((mantissa * (low >> 24u)) >> 8u) + u32(f32(mantissa) * f32(low & 0xffffffu) * {{2.0 ** -32}}f);
}
// Mirrors the angle to within a quarter turn of zero, scales it by 2 pi / 2^32, and sums the sine's Taylor series. If
// `is_small`, x itself is used, which keeps its relative precision. An infinite or NaN x gives NaN.
inline f32 sine_of(u32 angle, f32 x, bool is_small) {
    const u32 mirrored = select(angle, 0x80000000u - angle, angle + 0x40000000u >= 0x80000000u);
    const f32 r = select(f32(i32(mirrored)) * 1.46291808e-9f, x, is_small);
    const f32 sine = {{ odd_series("r", [1, -1 / 6, 1 / 120, -1 / 5040, 1 / 362880, -1 / 39916800, 1 / 6227020800]) }};
    const f32 bounded = min(max(sine, -1.0f), 1.0f);
    return select(bounded, from_bits(bits_of(x) | 0x400000u), (bits_of(x) & 0x7f800000u) == 0x7f800000u);
}
inline f32 accurate_sin(f32 x) { return sine_of(select(angle_of(x), 0u - angle_of(x), x < 0.0f), x, fabs(x) < 1.5f); }
inline f32 accurate_cos(f32 x) { return select(sine_of(angle_of(x) + 0x40000000u, x, false), 1.0f, x == 0.0f); }
% endmacro
