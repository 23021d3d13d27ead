% from "common.c" import kernel, claim_tile, read, finish with context
// Each thread computes one output, straight from global memory. Neighbouring threads lie down a column, so with
// row-major matrices each reads its own row of A and writes its own row of the result. Each of those accesses costs a
// warp many memory transactions.
% call kernel()
{{ claim_tile(tile, tile) }}
const Index row = first_row + thread % {{tile}};
const Index column = first_column + thread / {{tile}};
if (row < m && column < n) {
    Sum sum = {{zero}};
    for (Index k = 0; k < k_end; k += 1) {
        sum = multiply_add({{ read(a, "row", "k") }}, {{ read(b, "column", "k") }}, sum);
    }
    {{ finish(["row"], ["column"], "sum") }}
}
% endcall
