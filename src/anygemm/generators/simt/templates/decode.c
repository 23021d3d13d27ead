% from "common.c" import kernel, locate, find_rows, declare, load, value, finish with context
// Each thread decodes a pair of slabs of one line.
% call kernel()
const Index row = (group * {{threads}} + thread) / runs;
const Index column = (group * {{threads}} + thread) % runs * 32;
%   set columns = spread("column", 32)
{{ locate("0") }}
{{ find_rows(lines, ["row"], "m") -}}
{{ declare(lines, 1, 32) -}}
{{ load(lines, 1, columns) -}}
%   for j in range(32)
const Sum sum_0_{{j}} = {{ value(lines, 0, j) }};
%   endfor
{{ finish(["row"], columns) }}
% endcall
