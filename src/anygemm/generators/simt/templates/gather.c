% from "common.c" import kernel, one_result, read, finish with context
// Each thread copies one element from the column that is picked for it, or stores 0 if there is no such column.
% call kernel()
%   call one_result()
const Index pick = Index({{ read(picks, "0", "column") }});
Sum total = {{zero}};
if (pick >= 0 && pick < k_size) { total = {{ read(source, "row", "pick") }}; }
{{ finish(["row"], ["column"], "total") }}
%   endcall
% endcall
