% from "common.c" import kernel, one_result, read, finish with context
// Each thread stores one element: out[row, column] = source[row, picks[column]], or 0 if source has no such column.
% call kernel()
%   call one_result()
const Index pick = Index({{ read(picks, "0", "column") }});
Sum total = {{zero}};
if (pick >= 0 && pick < k_size) { total = {{ read(source, "row", "pick") }}; }
{{ finish(["row"], ["column"], "total") }}
%   endcall
% endcall
