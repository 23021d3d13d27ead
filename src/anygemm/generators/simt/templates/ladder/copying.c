{# The workgroup's copy of one tile, for the rungs that have more elements than threads. #}
% from "common.c" import fetch, value with context

{#
Threads take runs of `width` elements along the rows of A's tile, or of B's. The caller's block stores one run: it is
given the run's row and first column in the tile, and its values.
#}
% macro copy_tile(view, width)
%   set runs_in_row = (tile_k if view.name == "a" else tile) // width
%   set run_count = tile * tile_k // width
%   for first in range(0, run_count, threads)
{{ "if (thread < {}) ".format(run_count) if run_count < threads }}{
    const i32 tile_row = (thread + {{first}}) / {{runs_in_row}};
    const i32 tile_column = (thread + {{first}}) % {{runs_in_row}} * {{width}};
%     set values = []
%     if view.name == "a"
    {{ fetch(view, ["first_row + tile_row"], spread("k + tile_column", width)) -}}
%     else
    {{ fetch(view, spread("first_column + tile_column", width), ["k + tile_row"]) -}}
%     endif
%     for next in range(width)
%       set _ = values.append(value(view, 0, next) if view.name == "a" else value(view, next, 0))
%     endfor
    {{ caller("tile_row", "tile_column", values) -}}
}
%   endfor
% endmacro

{# The same tile as the matrix, in single elements. #}
% macro copy_singly(view, width)
%   call(row, column, values) copy_tile(view, width)
%     for each in values
{{view.name}}_tile[{{row}}][{{column}} + {{loop.index0}}] = {{each}};
%     endfor
%   endcall
% endmacro

{# The same tile as the matrix, in 4-vectors along its rows. #}
% macro copy_as_vectors(view, width)
%   call(row, column, values) copy_tile(view, width)
%     for four in values|batch(4)
{{view.name}}_tile[{{row}}][{{column}} / 4 + {{loop.index0}}] = Terms({{four|join(", ")}});
%     endfor
%   endcall
% endmacro

{# A's tile turned on its side, in 4-vectors down the columns of A. Each thread reads four rows at one k. #}
% macro copy_transposed()
%   for first in range(0, tile * tile_k // 4, threads)
{
    const i32 tile_quad = (thread + {{first}}) / {{tile_k}};
    const i32 tile_column = (thread + {{first}}) % {{tile_k}};
    {{ fetch(a, spread("first_row + 4 * tile_quad", 4), ["k + tile_column"]) -}}
    a_tile[tile_column][tile_quad] = Terms({% for next in range(4) %}{{ value(a, next) }}{{", " if not loop.last}}{% endfor %});
}
%   endfor
% endmacro
