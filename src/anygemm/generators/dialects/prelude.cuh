{# The CUDA prelude: the types, conversions and functions that the shared subset of C assumes. See dialect.py. #}
% import "portable.c" as portable
typedef signed char i8;
typedef unsigned char u8;
typedef short i16;
typedef unsigned short u16;
typedef int i32;
typedef unsigned int u32;
typedef long long i64;
typedef unsigned long long u64;
typedef float f32;
typedef double f64;
struct f16 { u16 bits; };
struct bf16 { u16 bits; };
struct e4m3 { u8 bits; };
struct e5m2 { u8 bits; };
template <class Real> struct alignas(2 * sizeof(Real)) Complex {
    Real x, y;
    Complex() = default;
    __device__ Complex(Real real, Real imaginary = 0) : x(real), y(imaginary) {}
    template <class Other>
    __device__ explicit Complex(Complex<Other> other) : x(other.x), y(other.y) {}
};
typedef Complex<f32> c64;
typedef Complex<f64> c128;

template <class T>
inline T select(T no, T yes, bool condition) { return condition ? yes : no; }
template <class T>
inline bool is_nan(T value) { return value != value; }
// A product that the compiler may not fuse with a later addition.
inline f32 unfused(f32 a, f32 b) { return __fmul_rn(a, b); }
inline f64 unfused(f64 a, f64 b) { return __dmul_rn(a, b); }
inline u32 bits_of(f32 value) { return __float_as_uint(value); }
inline f32 from_bits(u32 bits) { return __uint_as_float(bits); }
inline u32 bit_count(u32 bits) { return __popc(bits); }

// decode_* converts a narrow float's bits to float32, and encode_* converts back. encode_pair_* packs two values in a
// word, with `low` at the lower address.
inline f32 decode_f16(u32 bits) { f32 r; asm("cvt.f32.f16 %0, %1;" : "=f"(r) : "h"(u16(bits))); return r; }
inline u32 encode_f16(f32 value) { u16 r; asm("cvt.rn.f16.f32 %0, %1;" : "=h"(r) : "f"(value)); return r; }
{{ portable.decode_by_shifting() }}
#if __CUDA_ARCH__ >= 800
inline u32 encode_bf16(f32 value) { u16 r; asm("cvt.rn.bf16.f32 %0, %1;" : "=h"(r) : "f"(value)); return r; }
% for name in ("f16", "bf16")
inline u32 encode_pair_{{name}}(f32 low, f32 high) {
    u32 r;
    asm("cvt.rn.{{name}}x2.f32 %0, %1, %2;" : "=r"(r) : "f"(high), "f"(low));
    return r;
}
% endfor
% for name in ("min", "max")
inline f32 {{name}}imum(f32 a, f32 b) { f32 r; asm("{{name}}.NaN.f32 %0, %1, %2;" : "=f"(r) : "f"(a), "f"(b)); return r; }
% endfor
#else
{{ portable.encode_bf16() -}}
% for name in ("f16", "bf16")
inline u32 encode_pair_{{name}}(f32 low, f32 high) { return encode_{{name}}(low) | encode_{{name}}(high) << 16; }
% endfor
inline f32 minimum(f32 a, f32 b) { return a < b || is_nan(a) ? a : b; }
inline f32 maximum(f32 a, f32 b) { return a > b || is_nan(a) ? a : b; }
#endif

#if __CUDA_ARCH__ >= 890
// The instruction saturates, whereas NumPy overflows to NaN (e4m3) or infinity (e5m2). Either is the code after the
// largest finite one, so 1 is added on overflow. Each threshold is half a step above the largest finite value.
% for name, overflows in (("e4m3", "> 464.0f"), ("e5m2", ">= 61440.0f"))
inline u32 encode_{{name}}(f32 value) {
    u16 r;
    asm("cvt.rn.satfinite.{{name}}x2.f32 %0, %1, %2;" : "=h"(r) : "f"(0.0f), "f"(value));
    return r + (fabsf(value) {{overflows}});
}
% endfor
inline f32 decode_e4m3(u32 bits) {
    u32 halves;
    asm("cvt.rn.f16x2.e4m3x2 %0, %1;" : "=r"(halves) : "h"(u16(bits)));
    return decode_f16(halves);
}
#else
{{ portable.float8() -}}
#endif

// widen converts a stored element to its working type, and narrow<T> converts back. narrow_pair<T> converts two values
// and packs them in one word, starting at bit 0.
template <class T>
inline T widen(T value) { return value; }
template <class T, class Work>
inline T narrow(Work value) { return T(value); }
template <class T, class Work>
inline u32 narrow_pair(Work low, Work high) {
    constexpr u32 width = 8 * sizeof(T), mask = (1u << width) - 1;
    return (u32(low) & mask) | (u32(high) & mask) << width;
}
% for name in ("i8", "u8", "i16", "u16")
inline i32 widen({{name}} value) { return value; }
% endfor
% for name, bits in (("f16", "u16"), ("bf16", "u16"), ("e4m3", "u8"), ("e5m2", "u8"))
inline f32 widen({{name}} value) { return decode_{{name}}(value.bits); }
template <>
inline {{name}} narrow<{{name}}, f32>(f32 value) { return { {{bits}}(encode_{{name}}(value)) }; }
template <>
%   if bits == "u16"
inline u32 narrow_pair<{{name}}, f32>(f32 low, f32 high) { return encode_pair_{{name}}(low, high); }
%   else
inline u32 narrow_pair<{{name}}, f32>(f32 low, f32 high) { return encode_{{name}}(low) | encode_{{name}}(high) << 8; }
%   endif
% endfor

// The special-function unit's approximations, for results that are stored as narrow floats.
% for name in ("ex2", "rcp")
inline f32 quick_{{name}}(f32 x) { f32 r; asm("{{name}}.approx.ftz.f32 %0, %1;" : "=f"(r) : "f"(x)); return r; }
% endfor
#if __CUDA_ARCH__ >= 750
inline f32 quick_tanh(f32 x) { f32 r; asm("tanh.approx.f32 %0, %1;" : "=f"(r) : "f"(x)); return r; }
#else
inline f32 quick_tanh(f32 x) { return tanhf(x); }
#endif
inline f32 quick_exp(f32 x) { return quick_ex2(x * 1.44269504f); }  // the factor is log2(e)
// erf as a logistic function of an odd polynomial. The polynomial is a minimax fit that keeps the relative error under
// 1.3e-4, and that of 1 - erf under 6.4e-4 for as long as float32 can tell erf from 1. GELU depends on the latter.
inline f32 quick_erf(f32 x) {
    const f32 square = x * x;
    const f32 slope = (((2.5783301e-5f * square - 3.9052631e-4f) * square - 4.3713159e-3f) * square + 0.30026632f) * square + 3.2553985f;
    return square < 1e-5f ? x * 1.12837917f : fmaf(quick_rcp(1 + quick_ex2(x * slope)), -2, 1);
}

{{ portable.sine_and_cosine() -}}
{{ portable.complex_divide("c64", "f32") -}}
{{ portable.complex_divide("c128", "f64") -}}
