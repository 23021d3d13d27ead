{# Routines for the languages and targets that have no instruction of their own. #}

{# Rounds to nearest even. `overflow` is infinity's code, or NaN's in a format with no infinity. #}
% macro encode(name, exponent_bits, fraction_bits, overflow)
%   set bias = 2 ** (exponent_bits - 1) - 1
%   set dropped = 23 - fraction_bits
inline u32 encode_{{name}}(f32 value) {
    const u32 sign_bit = (bits_of(value) >> 31u) << {{exponent_bits + fraction_bits}}u;
    const u32 magnitude = bits_of(value) & 0x7fffffffu;
    if (magnitude > 0x7f800000u) { return {{2 ** (exponent_bits + fraction_bits) - 1}}u; }
%   if bias < 127
    if (magnitude < {{128 - bias}}u << 23u) {  // subnormal: a count of the smallest step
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

% macro decode_by_shifting()
inline f32 decode_bf16(u32 bits) { return from_bits(bits << 16u); }
inline f32 decode_e5m2(u32 bits) { return decode_f16(bits << 8u); }
% endmacro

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
