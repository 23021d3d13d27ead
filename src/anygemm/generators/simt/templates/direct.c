{#
The kernel for memory-bound products, which simt/direct.py configures. A thread keeps a patch of rows x columns sums in
registers. In each step it loads `depth` elements of K for each of the patch's rows of A and columns of B.

A patch is not contiguous. With columns = 4 and column_run = 2, three patches divide a row of the result like this:

    column   0 1 2 3 4 5 6 7 8 9 10 11
    patch    0 0 1 1 2 2 0 0 1 1  2  2
             |column_gap|

Rows are divided between patches in the same way, and so is each step of K between the k_lanes threads (the *lanes*)
that share a patch. Workgroup memory holds only `shares`, through which the lanes add up their sums.
#}
% from "common.c" import kernel, locate, find_rows, declare, load, load_padded, load_operands, value, declare_sums, finish with context
% set patches = threads // k_lanes
// Each thread computes {{rows}} x {{columns}} results straight from global memory: the caches do the sharing that tiles would.
// Patches are numbered through the whole batch, so a workgroup may hold many small products. A patch's rows and
// columns are spread over the matrix in runs of one vector, which puts neighbouring threads on neighbouring addresses.
% if k_lanes > 1
// {{k_lanes}} threads share a patch and take turns along K. They meet at a barrier, and add their sums in a fixed order.
% endif
% call kernel(*(["Sum shares[{}][{}]".format(rows * columns, threads + 1)] if k_lanes > 1 else []))
% set lane_step, patch_step = (1, k_lanes) if along_k else (patches, 1)
const i32 k_lane = thread / {{lane_step}} % {{k_lanes}};
const Index claimed = group * {{patches}} + thread / {{patch_step}} % {{patches}};
// A thread past the last patch repeats it, so that it still reaches any barrier, but has no rows to store.
const Index patch_number = min(claimed, patch_count - 1);
const Index row_end = select(Index(0), m, claimed < patch_count);

// A band is one or more rows of patches. Patches are numbered down a band, then across it, then through the next band.
const Index band_number = patch_number / {{band}} / column_lanes;
const Index product = {{0 if is_lone else "band_number / band_count"}};
const Index row = ((band_number - product * band_count) * {{band}} + patch_number % {{band}}) * {{row_run}};
const Index column = (patch_number / {{band}} - band_number * column_lanes) * {{column_run}};
const Index row_gap = band_count * {{band * row_run}};
const Index column_gap = column_lanes * {{column_run}};
%   set patch_rows = spread("row", rows, row_run, "row_gap")
%   set patch_columns = spread("column", columns, column_run, "column_gap")
{{ locate("product") }}
{{ declare_sums(rows, columns) }}
{# A few operand elements are loaded before the main loop, which hides their latency. #}
%   set loads_early = k_lanes == 1 and rows * columns * operands|length <= 16
{{ load_operands(patch_rows, patch_columns) if loads_early -}}

%   if depth
%     set stride = depth * k_lanes
%     set ks = spread("k", depth, k_run, k_lanes * k_run)
{{ find_rows(a, patch_rows, "m") -}}
{{ find_rows(b, patch_columns, "n") -}}
// Any partial step comes first, padded in front, so that later loads need no test of K. Each step's loads
// are issued at the end of the step before. The compiler then cannot delay each until its use, so all are in flight
// together.
Index k = k_end - (k_end - k_begin + {{stride - 1}}) / {{stride}} * {{stride}} + k_lane * {{k_run}};
{{ declare(a, rows, depth) -}}
{{ declare(b, columns, depth) -}}
{{ load_padded(a, rows, ks) -}}
{{ load_padded(b, columns, ks) -}}
while (k < k_end) {
%     for step in range(depth)
%       for i in range(rows)
%         for j in range(columns)
    sum_{{i}}_{{j}} = multiply_add({{ value(a, i, step) }}, {{ value(b, j, step) }}, sum_{{i}}_{{j}});
%         endfor
%       endfor
%     endfor
    k += {{stride}};
    if (k < k_end) {
        {{ load(a, rows, ks) -}}
        {{ load(b, columns, ks) -}}
    }
}
%   endif

%   if k_lanes == 1
{{ finish(patch_rows, patch_columns, row_end="row_end", has_operands=loads_early) }}
%   else
%     for i in range(rows)
%       for j in range(columns)
shares[{{i * columns + j}}][thread] = sum_{{i}}_{{j}};
%       endfor
%     endfor
barrier();
const i32 first_share = thread - k_lane * {{lane_step}};
%     if gatherers < k_lanes
// With very many lanes, a first pass reduces each result's partial sums to a few subtotals.
for (i32 task = k_lane; task < {{rows * columns * gatherers}}; task += {{k_lanes}}) {
    const i32 own_share = first_share + task % {{gatherers}} * {{lane_step}};
    Sum subtotal = {{identity}};
%       for lane in range(0, k_lanes, gatherers)
    subtotal = add(subtotal, shares[task / {{gatherers}}][own_share + {{lane * lane_step}}]);
%       endfor
    shares[task / {{gatherers}}][own_share] = subtotal;
}
barrier();
%     endif
// The lanes divide the patch's results between them. Each adds up a result's partial sums, and stores it.
for (i32 result = k_lane; result < {{rows * columns}}; result += {{k_lanes}}) {
    Sum total = {{identity}};
    for (i32 lane = 0; lane < {{gatherers}}; lane += 4) {
%     for next in range(4)
        const Sum share_{{next}} = shares[result][first_share + (lane + {{next}}) * {{lane_step}}];
%     endfor
        total = add(total, add(add(share_0, share_1), add(share_2, share_3)));
    }
    const i32 i = result / {{columns}};
    const i32 j = result % {{columns}};
    const Index result_row = row + i / {{row_run}} * row_gap + i % {{row_run}};
    const Index result_column = column + j / {{column_run}} * column_gap + j % {{column_run}};
    {{ finish(["result_row"], ["result_column"], "total", row_end="row_end") }}
}
%   endif
% endcall
