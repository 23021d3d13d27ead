% from "common.c" import kernel, locate, find_rows, declare, load, value, finish with context
// Decodes quantised weights to floats. Each thread decodes a pair of slabs: 32 consecutive weights of one line, which
// is one row of the result. core/encoding.py gives the layout.
% call kernel()
{# `runs` is the number of pairs of slabs in a line. #}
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
