% from "common.c" import kernel, claim_tile, declare_sums, finish with context
% from "ladder/copying.c" import copy_as_vectors with context
// Each thread computes 2 rows x 4 columns of outputs, from tiles of A and B in workgroup memory. Every load and store
// moves four elements, in global memory and in workgroup memory. A matrix whose address, stride or width is not a
// multiple of four elements is read in narrower pieces.
% call kernel("Terms a_tile[{}][{}]".format(tile, tile_k // 4 + 1), "Terms b_tile[{}][{}]".format(tile_k, tile // 4))
{{ claim_tile(tile, tile) }}
const i32 y = thread / {{tile // 4}} * 2;
const i32 x = thread % {{tile // 4}};
{{ declare_sums(2, 4) -}}
for (Index k = 0; k < k_end; k += {{tile_k}}) {
    {{ copy_as_vectors(a, 4) -}}
    {{ copy_as_vectors(b, 4) -}}
    barrier();
%   for step in range(tile_k)
    const Terms b_run_{{step}} = b_tile[{{step}}][x];
%     for i in range(2)
%       if step % 4 == 0
    const Terms a_run_{{i}}_{{step // 4}} = a_tile[y + {{i}}][{{step // 4}}];
%       endif
%       for j in range(4)
    sum_{{i}}_{{j}} = multiply_add(a_run_{{i}}_{{step // 4}}.{{"xyzw"[step % 4]}}, b_run_{{step}}.{{"xyzw"[j]}}, sum_{{i}}_{{j}});
%       endfor
%     endfor
%   endfor
    barrier();
}
{{ finish(spread("first_row + y", 2), spread("first_column + 4 * x", 4)) }}
% endcall
