% from "common.c" import kernel, locate, find_rows, declare, load, value, finish with context
// Each thread decodes eight neighbouring weights of one line.
% call kernel()
const Index row = (group * {{threads}} + thread) / runs;
const Index column = (group * {{threads}} + thread) % runs * 8;
%   set columns = spread("column", 8)
{{ locate("0") }}
{{ find_rows(lines, ["row"], "m") -}}
{{ declare(lines, 1, 8) -}}
{{ load(lines, 1, columns) -}}
%   for j in range(8)
const Sum sum_0_{{j}} = {{ value(lines, 0, j) }};
%   endfor
{{ finish(["row"], columns) }}
% endcall
