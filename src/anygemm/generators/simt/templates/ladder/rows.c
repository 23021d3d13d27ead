% from "common.c" import kernel, claim_tile, declare_sums, finish with context
% from "ladder/copying.c" import copy_singly with context
// Each thread computes eight outputs of one column, from tiles of A and B in workgroup memory. An element of B is read
// from there once and used eight times from a register. The workgroup's tile is also twice as wide and high as in
// tiled.c, which halves the traffic from global memory.
% call kernel("Term a_tile[{}][{}]".format(tile, tile_k), "Term b_tile[{}][{}]".format(tile_k, tile))
{{ claim_tile(tile, tile) }}
const i32 y = thread / {{tile}} * 8;
const i32 x = thread % {{tile}};
{{ declare_sums(8, 1) -}}
for (Index k = 0; k < k_end; k += {{tile_k}}) {
    {{ copy_singly(a, 1) -}}
    {{ copy_singly(b, 1) -}}
    barrier();
%   for step in range(tile_k)
    const Term b_held_{{step}} = b_tile[{{step}}][x];
%     for i in range(8)
    sum_{{i}}_0 = multiply_add(a_tile[y + {{i}}][{{step}}], b_held_{{step}}, sum_{{i}}_0);
%     endfor
%   endfor
    barrier();
}
{{ finish(spread("first_row + y", 8), ["first_column + x"]) }}
% endcall
