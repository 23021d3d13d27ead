% from "common.c" import kernel, claim_tile, declare_sums, finish_tile with context
% from "ladder/copying.c" import copy_singly, copy_transposed with context
// Each thread keeps a square of sums in registers, as in tile2d.c, but A's tile is transposed as it is copied. A
// thread's rows are then neighbours in workgroup memory, and it reads four of them with one instruction.
% call kernel("Terms a_tile[{}][{}]".format(tile_k, tile // 4 + 1), "Term b_tile[{}][{}]".format(tile_k, tile))
{{ claim_tile(tile, tile) }}
const i32 y = thread / {{tile // side}} * {{side // 4}};
const i32 x = thread % {{tile // side}} * {{side}};
{{ declare_sums(side, side) -}}
for (Index k = 0; k < k_end; k += {{tile_k}}) {
    {{ copy_transposed() -}}
    {{ copy_singly(b, 4) -}}
    barrier();
%   for step in range(tile_k)
    {
%     for next in range(side // 4)
        const Terms a_held_{{next}} = a_tile[{{step}}][y + {{next}}];
%     endfor
%     for next in range(side)
        const Term b_held_{{next}} = b_tile[{{step}}][x + {{next}}];
%     endfor
%     for i in range(side)
%       for j in range(side)
        sum_{{i}}_{{j}} = multiply_add(a_held_{{i // 4}}.{{"xyzw"[i % 4]}}, b_held_{{j}}, sum_{{i}}_{{j}});
%       endfor
%     endfor
    }
%   endfor
    barrier();
}
{{ finish_tile(spread("first_row + 4 * y", side), spread("first_column + x", side)) }}
% endcall
