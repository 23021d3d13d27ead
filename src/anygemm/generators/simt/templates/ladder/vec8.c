% from "common.c" import kernel, claim_tile, declare_sums, finish with context
% from "ladder/copying.c" import copy_as_vectors, copy_tile with context
// Each thread computes 2 rows x 8 columns of outputs, and the tiles are copied in runs of eight elements. No GPU moves
// more than 16 bytes in one instruction, so a run of float32 takes two, but they share one address and one bounds test.
// A row of B's tile holds the first halves of all its runs and then the second halves, so that neighbouring threads
// still read neighbouring vectors.
% call kernel("Terms a_tile[{}][{}]".format(tile, tile_k // 4 + 1), "Terms b_tile[{}][{}]".format(tile_k, tile // 4))
{{ claim_tile(tile, tile) }}
const i32 y = thread / {{tile // 8}} * 2;
const i32 x = thread % {{tile // 8}};
{{ declare_sums(2, 8) -}}
for (Index k = 0; k < k_end; k += {{tile_k}}) {
    {{ copy_as_vectors(a, 8) -}}
%   call(row, column, values) copy_tile(b, 8)
%     for four in values|batch(4)
    b_tile[{{row}}][{{column}} / 8 + {{loop.index0 * tile // 8}}] = Terms({{four|join(", ")}});
%     endfor
%   endcall
    barrier();
%   for step in range(tile_k)
%     for half in range(2)
    const Terms b_run_{{step}}_{{half}} = b_tile[{{step}}][x + {{half * tile // 8}}];
%     endfor
%     for i in range(2)
%       if step % 4 == 0
    const Terms a_run_{{i}}_{{step // 4}} = a_tile[y + {{i}}][{{step // 4}}];
%       endif
%       for j in range(8)
    sum_{{i}}_{{j}} = multiply_add(a_run_{{i}}_{{step // 4}}.{{"xyzw"[step % 4]}}, b_run_{{step}}_{{j // 4}}.{{"xyzw"[j % 4]}}, sum_{{i}}_{{j}});
%       endfor
%     endfor
%   endfor
    barrier();
}
{{ finish(spread("first_row + y", 2), spread("first_column + 8 * x", 8)) }}
% endcall
