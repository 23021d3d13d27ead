{# The parts of a kernel that are particular to OpenCL. cuda.cu describes the macros. #}
% import "targets/bytes.c" as bytes

% macro types()
% for name, type in (("Term", term_type), ("Sum", sum_type), ("Index", index_type))
#define {{name}} {{type}}
% endfor
% set native = dict(f32="float", f64="double", i32="int", u32="uint", i64="long", u64="ulong").get(term_type)
% if native
typedef {{native}}4 Terms;
#define Terms(x, y, z, w) ((Terms)(x, y, z, w))
% else
typedef struct { Term x, y, z, w; } Terms;
#define Terms(x, y, z, w) ((Terms){x, y, z, w})
% endif
typedef u8 Flag;
typedef uint2 u32x2;
typedef uint4 u32x4;
#define u32x2(x, y) ((uint2)(x, y))
#define u32x4(x, y, z, w) ((uint4)(x, y, z, w))
% endmacro

% macro byte_functions(a_signed, b_signed)
inline u32 add_dot4(u32 a, u32 b, u32 sum) {
#if defined(__NV_CL_C_VERSION) && NVIDIA_CAPABILITY >= 61
    asm("dp4a.{{"us"[a_signed]}}32.{{"us"[b_signed]}}32 %0, %1, %2, %0;" : "+r"(sum) : "r"(a), "r"(b));
    return sum;
#elif defined(__opencl_c_integer_dot_product_input_4x8bit_packed)
    return sum + u32(dot_4x8packed_{{"us"[a_signed]}}{{"us"[b_signed]}}_{{"int" if a_signed or b_signed else "uint"}}(a, b));
#else
    const {{"u" if not a_signed}}char4 left = as_{{"u" if not a_signed}}char4(a);
    const {{"u" if not b_signed}}char4 right = as_{{"u" if not b_signed}}char4(b);
    return sum + u32(left.x * right.x + left.y * right.y + left.z * right.z + left.w * right.w);
#endif
}
{{ bytes.gather() -}}
% endmacro

{# Each matrix is passed as a buffer and an offset in bytes. #}
% macro begin(arrays)
__kernel __attribute__((reqd_work_group_size({{threads}}, 1, 1))) void {{entry}}(
%   for view in views
    __global {{"const " if not view.written}}u8* {{"restrict " if view.name in ("a", "b")}}{{view.name}}_buffer, {{offset_type}} {{view.name}}_offset,
%   endfor
%   for name, type in parameters
    {{type}} {{name}}{{"," if not loop.last}}
%   endfor
) {
{{ arrays }}
%   for view in views
%     set pointer = "__global " ~ ("" if view.written else "const ") ~ view.stored_type ~ "*"
    {{pointer}} {{view.name}} = ({{pointer}})({{view.name}}_buffer + {{view.name}}_offset);
%   endfor
    const i32 thread = get_local_id(0);
    const Index group = get_group_id(0);
% endmacro

% macro start(view)
0
%- endmacro

% macro load(view, index)
*(__global const {{view.chunk_type}}*)({{view.name}} + ({{index}}))
%- endmacro

% macro store(view, index, raw)
*(__global {{view.chunk_type}}*)({{view.name}} + ({{index}})) = {{raw}};
%- endmacro
