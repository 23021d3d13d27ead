% from "common.c" import kernel, claim_tile, read, finish with context
// Each thread computes one output, straight from global memory, and neighbouring threads lie along a row. They share
// their element of A, and their elements of B and of the result are neighbours in memory, so a warp's accesses coalesce
// into few transactions.
% call kernel()
{{ claim_tile(tile, tile) }}
const Index row = first_row + thread / {{tile}};
const Index column = first_column + thread % {{tile}};
if (row < m && column < n) {
    Sum sum = {{zero}};
    for (Index k = 0; k < k_end; k += 1) {
        sum = multiply_add({{ read(a, "row", "k") }}, {{ read(b, "column", "k") }}, sum);
    }
    {{ finish(["row"], ["column"], "sum") }}
}
% endcall
