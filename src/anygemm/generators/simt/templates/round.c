% from "common.c" import kernel, locate, read, address with context
% import target_file as target with context
// A workgroup rounds one row to int8. Its threads meet at two barriers to find the largest size, which goes by the bits,
// among which NaN is the largest.
% call kernel("u32 shares[{}]".format(threads))
const Index row = group;
{{ locate("0") }}
u32 largest = 0u;
for (Index column = thread; column < n; column += {{threads}}) {
    largest = max(largest, bits_of({{ read(source, "row", "column") }}) & 0x7fffffffu);
}
shares[thread] = largest;
barrier();
for (i32 other = thread; thread < 16 && other < {{threads}}; other += 16) { largest = max(largest, shares[other]); }
if (thread < 16) { shares[thread] = largest; }
barrier();
for (i32 other = 0; other < 16; other += 1) { largest = max(largest, shares[other]); }
const f32 scale = maximum(from_bits(largest) / 127.0f, from_bits(0x800000u));
if (thread == 0) { {{ target.store(out_scales, address(out_scales, "row", "0"), "bits_of(scale)") }} }
for (Index column = thread; column < n; column += {{threads}}) {
    const f32 rounded = {{ read(source, "row", "column") }} / scale + 12582912.0f;  // its low bits are the integer
    {{ target.store(out, address(out, "row", "column"), "bits_of(rounded) & 255u") }}
}
% endcall
