% from "common.c" import kernel, claim_tile, declare_sums, finish_tile with context
% from "ladder/copying.c" import copy_as_vectors, copy_transposed with context
% set lanes = tile // side
// Each thread keeps a square of sums in registers, and the tiles of both A and B are held as 4-vectors in workgroup
// memory. A thread's vectors of B are interleaved with those of the other threads in its row, so that neighbouring
// threads read neighbouring vectors and avoid bank conflicts.
% call kernel("Terms a_tile[{}][{}]".format(tile_k, tile // 4 + 1), "Terms b_tile[{}][{}]".format(tile_k, tile // 4))
{{ claim_tile(tile, tile) }}
const i32 y = thread / {{lanes}} * {{side // 4}};
const i32 x = thread % {{lanes}};
{{ declare_sums(side, side) -}}
for (Index k = 0; k < k_end; k += {{tile_k}}) {
    {{ copy_transposed() -}}
    {{ copy_as_vectors(b, 4) -}}
    barrier();
%   for step in range(tile_k)
    {
%     for next in range(side // 4)
        const Terms a_held_{{next}} = a_tile[{{step}}][y + {{next}}];
        const Terms b_held_{{next}} = b_tile[{{step}}][x + {{next * lanes}}];
%     endfor
%     for i in range(side)
%       for j in range(side)
        sum_{{i}}_{{j}} = multiply_add(a_held_{{i // 4}}.{{"xyzw"[i % 4]}}, b_held_{{j // 4}}.{{"xyzw"[j % 4]}}, sum_{{i}}_{{j}});
%       endfor
%     endfor
    }
%   endfor
    barrier();
}
{{ finish_tile(spread("first_row + 4 * y", side), spread("first_column + 4 * x", side, 4, 4 * lanes)) }}
% endcall
