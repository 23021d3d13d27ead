% from "common.c" import kernel, one_result, address, finish with context
% from "metrics.c" import measure with context
% import target_file as target with context
// Each thread checks one distance that a matrix product has stored, and recomputes it from its two rows if it is in
// doubt. An inner product is in doubt if it is not finite, and any other distance if it is negative.
% call kernel()
%   call one_result()
const {{out.word_type}} held = {{ target.load(out, address(out, "row", "column")) }};
%   if metric == "inner"
if ({{"!(fabs(held) <= {})".format(largest) if out.dtype.itemsize == 8 else "(held & 0x7fffffffu) >= 0x7f800000u"}}) {
%   else
if ({{"held < 0" if out.dtype.itemsize == 8 else "held >= 0x80000000u"}}) {
%   endif
    {{ measure("row", "column") -}}
    {{ finish(["row"], ["column"]) }}
}
%   endcall
% endcall
