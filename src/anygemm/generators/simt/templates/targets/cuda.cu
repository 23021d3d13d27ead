{#
The parts of a kernel that are particular to CUDA. The file of every target defines these same macros:

    types            the vector types, and the names Term, Terms, Sum, Index and Flag
    byte_functions   add_dot4, which adds the dot product of two words' bytes to a sum, and gather_bytes
    begin            the kernel's entry point, up to the declarations of `thread` and `group`
    start            the index of a view's first element
    load, store      an access to one undecoded chunk, at an index that counts elements
#}

% macro types()
typedef {{term_type}} Term;
template <class T> struct alignas(16) Four {
    T x, y, z, w;
    Four() = default;
    __device__ Four(T x, T y, T z, T w) : x(x), y(y), z(z), w(w) {}
};
typedef Four<Term> Terms;
typedef uint2 u32x2;
typedef uint4 u32x4;
#define u32x2(...) make_uint2(__VA_ARGS__)
#define u32x4(...) make_uint4(__VA_ARGS__)
typedef {{sum_type}} Sum;
typedef {{index_type}} Index;
typedef u8 Flag;
% endmacro

% macro byte_functions(a_signed, b_signed)
inline u32 add_dot4(u32 a, u32 b, u32 sum) {
    asm("dp4a.{{"us"[a_signed]}}32.{{"us"[b_signed]}}32 %0, %1, %2, %0;" : "+r"(sum) : "r"(a), "r"(b));
    return sum;
}
// Packs byte `place` of each of four words into one word. The inner permutations interleave the low or the high two
// bytes of two words, and the outer one takes the low or the high half of both results.
inline u32 gather_bytes(u32 first, u32 second, u32 third, u32 fourth, u32 place) {
    const u32 pairs = place < 2 ? 0x5140 : 0x7362;
    return __byte_perm(__byte_perm(first, second, pairs), __byte_perm(third, fourth, pairs), place % 2 ? 0x7632 : 0x5410);
}
% endmacro

{#
With sums wider than 32 bits, the launch bounds say that one block on an SM is enough. Otherwise ptxas spills the sums
to make room for more blocks.
#}
% macro begin(arrays)
extern "C" __global__ void __launch_bounds__({{threads}}{{", 1" if sum_type not in ("f32", "i32", "u32")}}) {{entry}}(
%   for view in views
    {{view.stored_type ~ "*" if view.written else "const " ~ view.stored_type ~ "*"}}{{" __restrict__" if view.name in ("a", "b")}} {{view.name}},
%   endfor
%   for name, type in parameters
    {{type}} {{name}}{{"," if not loop.last}}
%   endfor
) {
{{ arrays }}
    const i32 thread = threadIdx.x;
    const Index group = blockIdx.x;
% endmacro

% macro start(view)
0
%- endmacro

% macro load(view, index)
*(const {{view.chunk_type}}*)({{view.name}} + ({{index}}))
%- endmacro

% macro store(view, index, raw)
*({{view.chunk_type}}*)({{view.name}} + ({{index}})) = {{raw}};
%- endmacro
