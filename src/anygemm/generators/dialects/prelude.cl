{# The OpenCL prelude: the types, casts and conversions that the shared subset of C assumes. See dialect.py. #}
% import "portable.c" as portable
{# With contraction off, only an explicit fma is fused. `unfused` relies on that. #}
#pragma OPENCL FP_CONTRACT OFF
{# Each type's name is also a function-like macro, so that a cast can be written `f32(x)`. #}
% macro scalar(name, native)
typedef {{native}} {{name}};
#define {{name}}(x) (({{native}})(x))
%- endmacro
% macro complex(name, real, native)
typedef {{native}}2 {{name}};
#define {{name}}(x, y) (({{native}}2)(x, y))
{{ portable.complex_divide(name, real) }}
%- endmacro
% for name, native in dict(u8="uchar", u16="ushort", i32="int", u32="uint", f32="float").items()
{{ scalar(name, native) }}
% endfor
{{ complex("c64", "f32", "float") }}
#if !defined(__EMBEDDED_PROFILE__) || defined(cles_khr_int64)
{{ scalar("i64", "long") }}
{{ scalar("u64", "ulong") }}
#endif
#ifdef cl_khr_fp64
#pragma OPENCL EXTENSION cl_khr_fp64 : enable
{{ scalar("f64", "double") }}
{{ complex("c128", "f64", "double") }}
#endif

#undef select
#define select(no, yes, condition) ((condition) ? (yes) : (no))
#define is_nan(x) ((x) != (x))
#define unfused(a, b) ((a) * (b))
#define bits_of as_uint
#define from_bits as_float
#define bit_count popcount

// vload_half needs no extension, whereas arithmetic on halves would need cl_khr_fp16.
inline f32 decode_f16(u32 bits) { const u16 stored = u16(bits); return vload_half(0, (const half*)&stored); }
{{ portable.decode_by_shifting() -}}
{{ portable.encode_f16() -}}
{{ portable.encode_bf16() -}}
{{ portable.float8() -}}
