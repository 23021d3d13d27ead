% from "common.c" import kernel, claim_tile, fetch, value, finish with context
// Each thread computes one output. In each step the workgroup copies a square of A and a square of B into workgroup
// memory, one element of each for each thread, and every thread then reads its row and its column from there. One
// barrier ends the copying; another keeps the next copy from overwriting what is still being read.
% call kernel("Term a_tile[{0}][{0}]".format(tile), "Term b_tile[{0}][{0}]".format(tile))
{{ claim_tile(tile, tile) }}
const i32 y = thread / {{tile}};
const i32 x = thread % {{tile}};
Sum sum = {{zero}};
for (Index k = 0; k < k_end; k += {{tile}}) {
    {{ fetch(a, ["first_row + y"], ["k + x"]) -}}
    {{ fetch(b, ["first_column + x"], ["k + y"]) -}}
    a_tile[y][x] = {{ value(a) }};
    b_tile[y][x] = {{ value(b) }};
    barrier();
%   for step in range(tile)
    sum = multiply_add(a_tile[y][{{step}}], b_tile[{{step}}][x], sum);
%   endfor
    barrier();
}
{{ finish(["first_row + y"], ["first_column + x"], "sum") }}
% endcall
