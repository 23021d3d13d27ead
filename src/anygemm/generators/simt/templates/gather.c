% from "common.c" import kernel, one_result, read, finish with context
% from "grouped.c" import find_part with context
// Each thread stores one element: out[row, column] = source[row, picks[column]], or 0 if source has no such column.
% call kernel()
%   call one_result()
%     if stacks
// Each group of rows has a list of its own.
{{ find_part("row < part_end", "m") -}}
picks_base += found * picks_part_step;
%     endif
const Index pick = Index({{ read(picks, "0", "column") }});
Sum total = {{zero}};
if (pick >= 0 && pick < k_size) { total = {{ read(source, "row", "pick") }}; }
{{ finish(["row"], ["column"], "total") }}
%   endcall
% endcall
