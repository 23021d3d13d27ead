{#
Macros that copy a tile from global memory to workgroup memory, for rungs whose tiles have more elements than the
workgroup has threads.
#}
% from "common.c" import fetch, value with context

{#
Loads the tile of A or of B. Threads take runs of `width` elements along the tile's rows. The call block stores one run,
and is given the run's row in the tile, its first column and its values.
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

{# Copies a tile without transposing it, and stores one element at a time. #}
% macro copy_singly(view, width)
%   call(row, column, values) copy_tile(view, width)
%     for each in values
{{view.name}}_tile[{{row}}][{{column}} + {{loop.index0}}] = {{each}};
%     endfor
%   endcall
% endmacro

{# Copies a tile without transposing it, and stores 4-vectors along its rows. #}
% macro copy_as_vectors(view, width)
%   call(row, column, values) copy_tile(view, width)
%     for four in values|batch(4)
{{view.name}}_tile[{{row}}][{{column}} / 4 + {{loop.index0}}] = Terms({{four|join(", ")}});
%     endfor
%   endcall
% endmacro

{# Copies A's tile transposed, as a_tile[k][row / 4]. A thread reads four rows at one k, and stores one 4-vector. #}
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
