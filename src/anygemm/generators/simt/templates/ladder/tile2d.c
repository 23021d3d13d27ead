% from "common.c" import kernel, claim_tile, declare_sums, finish_tile with context
% from "ladder/copying.c" import copy_singly with context
// Each thread keeps {{side}} x {{side}} sums in registers. For each k it reads {{side}} elements of A and {{side}} of B, and multiplies
// every pair: the reads from workgroup memory grow with the tile's side, and the work with its area.
% call kernel("Term a_tile[{}][{}]".format(tile, tile_k + 1), "Term b_tile[{}][{}]".format(tile_k, tile))
{{ claim_tile(tile, tile) }}
const i32 y = thread / {{tile // side}} * {{side}};
const i32 x = thread % {{tile // side}} * {{side}};
{{ declare_sums(side, side) -}}
for (Index k = 0; k < k_end; k += {{tile_k}}) {
    {{ copy_singly(a, 4) -}}
    {{ copy_singly(b, 4) -}}
    barrier();
%   for step in range(tile_k)
    {
%     for next in range(side)
        const Term a_held_{{next}} = a_tile[y + {{next}}][{{step}}];
        const Term b_held_{{next}} = b_tile[{{step}}][x + {{next}}];
%     endfor
%     for i in range(side)
%       for j in range(side)
        sum_{{i}}_{{j}} = multiply_add(a_held_{{i}}, b_held_{{j}}, sum_{{i}}_{{j}});
%       endfor
%     endfor
    }
%   endfor
    barrier();
}
{{ finish_tile(spread("first_row + y", side), spread("first_column + x", side)) }}
% endcall
