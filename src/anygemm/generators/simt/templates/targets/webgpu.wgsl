{# The parts of a kernel that are particular to WebGPU. cuda.cu describes the macros. #}
% import "targets/bytes.c" as bytes

% macro types()
alias Term = {{term_type}};
alias Terms = vec4<Term>;
alias u32x2 = vec2<u32>;
alias u32x4 = vec4<u32>;
alias Sum = {{sum_type}};
alias Index = i32;
alias Flag = u32;
% endmacro

% macro byte_functions(a_signed, b_signed)
inline u32 add_dot4(u32 a, u32 b, u32 sum) {
%   if a_signed == b_signed
    return sum + u32(dot4{{"UI"[a_signed]}}8Packed(a, b));
%   else
%     set signed, unsigned = ("a", "b") if a_signed else ("b", "a")
    // WGSL has no dot product of signed by unsigned bytes. Flipping an unsigned byte's top bit gives a signed byte that
    // is 128 less, and subtracting the product with -128 makes up the difference.
    return sum + u32(dot4I8Packed({{signed}}, {{unsigned}} ^ 0x80808080u) - dot4I8Packed({{signed}}, 0x80808080u));
%   endif
}
{{ bytes.gather() -}}
% endmacro

{# Binding 0 holds the byte offset of each matrix within its own binding, and then the kernel's parameters. #}
% macro begin(arrays)
struct Parameters {
%   for view in views
    {{view.name}}_offset: i32,
%   endfor
%   for name, type in parameters
    {{name}}: {{type}},
%   endfor
}
@group(0) @binding(0) var<uniform> parameters: Parameters;
%   for view in views
%     set word = "atomic<u32>" if view.written and view.chunk_bytes < 4 else view.raw_type
@group(0) @binding({{loop.index}}) var<storage, {{"read_write" if view.written else "read"}}> {{view.name}}: array<{{word}}>;
%   endfor
{{ arrays }}
%   if out.chunk_bytes < 4
// WGSL stores only whole words. An atomic XOR that flips only this thread's bits leaves its neighbours' bytes alone.
fn store_part_of_word(byte: i32, raw: u32) {
    let shift = u32(byte & 3) * 8u;
    let held = atomicLoad(&out[byte >> 2u]) >> shift;
    atomicXor(&out[byte >> 2u], ((held ^ raw) & {{256 ** out.chunk_bytes - 1}}u) << shift);
}
%   endif

@compute @workgroup_size({{threads}})
fn {{entry}}(@builtin(local_invocation_index) local_id: u32, @builtin(workgroup_id) group_id: vec3<u32>) {
%   for name, type in parameters
    let {{name}} = parameters.{{name}};
%   endfor
    let thread = i32(local_id);
    let group = i32(group_id.x) + i32(group_id.y) * grid_width;
    if (group >= group_count) { return; }
% endmacro

% macro start(view)
parameters.{{view.name}}_offset / {{view.dtype.itemsize}}
%- endmacro

% macro load(view, index)
%   set per_word = ([view.chunk_bytes, 4]|max) // view.dtype.itemsize
%   if view.chunk_bytes >= 4
{{view.name}}[u32({{index}}) / {{per_word}}u]
%-  else
({{view.name}}[u32({{index}}) / {{per_word}}u] >> (u32({{index}}) % {{per_word}}u * {{8 * view.dtype.itemsize}}u))
%-  endif
% endmacro

% macro store(view, index, raw)
%   if view.chunk_bytes >= 4
{{view.name}}[u32({{index}}) / {{view.width}}u] = {{raw}};
%-  else
store_part_of_word(({{index}}) * {{view.dtype.itemsize}}, {{raw}});
%-  endif
% endmacro
