{#
The production tiled kernel. simt/blocked.py configures it, and defines a term, a quad and a staging.

    workgroup   tile_m x tile_n results; tile_k elements of K in each step, from tiles in workgroup memory
    warp        lanes_m x lanes_n threads, which compute one contiguous part of the workgroup's tile
    thread      thread_m x thread_n sums in registers, in blocks of 4 x 4

    global memory --load_tiles--> registers --store_tiles--> a_tile, b_tile --read_fragments--> registers

A *fragment* is the quads of A or of B that a thread multiplies at one k. In a warp of 4 x 8 threads, the blocks of 4 x
4 sums belong to these lanes, and the pattern repeats thread_m / 4 times down and thread_n / 4 times across:

     0  2  4  6  8 10 12 14
     1  3  5  7  9 11 13 15
    16 18 20 22 24 26 28 30
    17 19 21 23 25 27 29 31
#}
% from "common.c" import kernel, claim_tile, find_rows, declare, load, load_padded, value, declare_sums, finish_tile with context
% from "grouped.c" import claim_grouped_tile, claim_tile_and_depth with context
% set sides = ((a, a_staging), (b, b_staging))
% set depth = tile_k // (4 if packed else 1)
{#
WGSL checks the bounds of every index and counts every loop trip. With `in_pairs` a trip takes two steps, so that there
are half as many trips and each step's stage is a constant.
#}
% set stages = (0, 1) if in_pairs else ("stage",)

{# Expands to the term at row i and column j of a loaded patch: one value, or four bytes of K in one word. #}
% macro term(view, i, j)
%   if not packed
{{ value(view, i, j) }}
%-  elif view.chunk[1] == 4
{{ view.word(i, j) }}
%-  else
gather_bytes({% for next in range(4) %}{{view.word(i, j + next)}}, {% endfor %}{{view.place(i, j)}}u)
%-  endif
% endmacro

{# Runs the call block for A and then for B. Some threads skip it if a tile is too small to give each a load. #}
% macro each_side()
%   for view, staging in sides
{{ "if (thread < {}) ".format(staging.threads) if staging.threads < threads }}{
    {{ caller(view, staging) -}}
}
%   endfor
% endmacro

{# Loads this thread's part of both tiles at `k`, from global memory into registers. #}
% macro load_tiles(load_patch=load)
%   call(view, staging) each_side()
{{ load_patch(view, staging.rows, spread("k + " ~ view.name ~ "_k", staging.columns, staging.run, staging.k_lanes * staging.run)) -}}
%   endcall
% endmacro

{#
Advances `k` by a step and loads the tiles there. The loads are issued in one trip of the loop and used in the next,
because within one trip a compiler would delay them until their use.
#}
% macro load_next_tiles(load_patch=load)
k += {{tile_k}};
if (k < k_end) {
    {{ load_tiles(load_patch) -}}
}
% endmacro

{# Stores the loaded registers in one stage of workgroup memory. #}
% macro store_tiles(stage)
%   set per_term = 4 if packed else 1
%   call(view, staging) each_side()
%     for i in range(0, staging.rows, staging.height)
%       for j in range(0, staging.columns, per_term)
%         set k = j // staging.run * staging.k_lanes * staging.run + j % staging.run
%         set line = "{0}_tile[{1}][{0}_k / {2} + {3}]".format(view.name, stage, per_term, k // per_term)
%         set place = "{}_lane + {}".format(view.name, i // staging.height * staging.row_lanes)
%         if staging.height == 1
((Term*){{line}})[{{place}}] = {{ value(view, i, j) }};
%         else
{{line}}[{{place}}] = Terms({% for next in range(4) %}{{ term(view, i + next, j) }}{{", " if not loop.last}}{% endfor %});
%         endif
%       endfor
%     endfor
%   endcall
% endmacro

{# Reads the fragments at `k` from workgroup memory, into one of two alternating sets of registers. #}
% macro read_fragments(k, stage)
%   for i in range(thread_m // 4)
a_fragment_{{k % 2}}_{{i}} = a_tile[{{stage}}][{{k}}][row_quad + {{i * lanes_m}}];
%   endfor
%   for j in range(thread_n // 4)
b_fragment_{{k % 2}}_{{j}} = b_tile[{{stage}}][{{k}}][column_quad + {{j * lanes_n}}];
%   endfor
% endmacro

{#
Adds the outer product of the fragments to the sums. Odd columns are walked backwards, so that every multiply-add shares
an input register with the one before it.
#}
% macro multiply_fragments(k)
%   for j in range(thread_n)
%     for i in (range(thread_m)|reverse if j % 2 else range(thread_m))
sum_{{i}}_{{j}} = multiply_add(a_fragment_{{k % 2}}_{{i // 4}}.{{"xyzw"[i % 4]}}, b_fragment_{{k % 2}}_{{j // 4}}.{{"xyzw"[j % 4]}}, sum_{{i}}_{{j}});
%     endfor
%   endfor
% endmacro

// A workgroup computes a {{tile_m}} x {{tile_n}} tile, {{tile_k}} of K at a time, and each thread {{thread_m}} x {{thread_n}} of it.
//
// Both tiles lie in workgroup memory as [stage][k][quad], where a quad is four neighbouring rows of A or columns of B.
// Each line is padded by one quad, so that threads that store the same quad at different k use different banks.
//
// The two stages are a double buffer. While one is multiplied, the next tiles pass through registers into the other.
// One barrier for each step is enough, since a stage is written only after the barrier that followed its last read.
// A thread's fragments of A and B are double-buffered too: they are read from workgroup memory one k ahead.
// Each sum adds its products in the order of K, whatever the tile's size.
% call kernel("Terms a_tile[2][{}][{}]".format(depth, tile_m // 4 + 1), "Terms b_tile[2][{}][{}]".format(depth, tile_n // 4 + 1))
{{ (claim_grouped_tile if stacks else claim_tile_and_depth if ends is defined else claim_tile)(tile_m, tile_n) }}

// For loading, neighbouring threads follow whichever axis is contiguous in memory.
%   for view, staging in sides
%     if staging.along_k
const i32 {{view.name}}_k = thread % {{staging.k_lanes}} * {{staging.run}};
const i32 {{view.name}}_lane = thread / {{staging.k_lanes}};
%     else
const i32 {{view.name}}_k = thread / {{staging.row_lanes}} * {{staging.run}};
const i32 {{view.name}}_lane = thread % {{staging.row_lanes}};
%     endif
%     set first, extent = ("first_row", "m") if loop.first else ("first_column", "n")
{{ find_rows(view, spread("{} + {} * {}_lane".format(first, staging.height, view.name), staging.rows, staging.height, staging.height * staging.row_lanes), extent) -}}
{{ declare(view, staging.rows, staging.columns) -}}
%   endfor

// For multiplying, a warp is {{lanes_m}} x {{lanes_n}} threads with a compact tile of its own. Threads pair up along both axes,
// which lets workgroup memory broadcast one quad to two threads at once.
const i32 warp = thread / {{lanes_m * lanes_n}};
const i32 lane = thread % {{lanes_m * lanes_n}};
% set warps_n = tile_n // (thread_n * lanes_n)
const i32 row_quad = warp / {{warps_n}} * {{lanes_m * thread_m // 4}} + lane / {{2 * lanes_n}} * 2 + lane % 2;
const i32 column_quad = warp % {{warps_n}} * {{lanes_n * thread_n // 4}} + lane / 2 % {{lanes_n}};
{{ declare_sums(thread_m, thread_n) }}

// Any partial trip comes first, padded in front, so that later loads need no test of K.
%   set trip = tile_k * stages|length
const Index trip_count = max((k_end - k_begin + {{trip - 1}}) / {{trip}}, Index(1));
Index k = k_end - trip_count * {{trip}};
{{ "i32 stage = 0;" if not in_pairs }}
{{ load_tiles(load_padded) -}}
{{ store_tiles(0) -}}
{{ load_next_tiles(load_padded if in_pairs else load) -}}
barrier();
%   for parity in range(2)
%     for i in range(thread_m // 4)
Terms a_fragment_{{parity}}_{{i}};
%     endfor
%     for j in range(thread_n // 4)
Terms b_fragment_{{parity}}_{{j}};
%     endfor
%   endfor
{{ read_fragments(0, stages[0]) }}

for (Index trip = 0; trip < trip_count; trip += 1) {
%   for stage in stages
%     set next = 1 - stage if in_pairs else stage
%     if in_pairs
    // At the end of K the last step is loaded again, which costs less than a branch. If K is shorter than a step, these
    // unused loads start before the matrix, and WGSL's bounds checks keep them within the buffer.
    {{ store_tiles(next) -}}
    k = min(k + {{tile_k}}, k_end - {{tile_k}});
    {{ load_tiles() -}}
%     endif
%     for now in range(depth - 1)
    {{ read_fragments(now + 1, stage) -}}
    {{ multiply_fragments(now) -}}
%     endfor
%     if not in_pairs
    stage ^= 1;
    {{ store_tiles(next) -}}
    {{ load_next_tiles() if not loads_last -}}
%     endif
    barrier();
    {{ read_fragments(0, next) -}}
    {{ multiply_fragments(depth - 1) -}}
    {{ load_next_tiles() if loads_last -}}
%   endfor
}

%   if sum_type == "f32" and not algebra
// A vector store needs its sums in neighbouring registers, which puts them in the same banks as B's fragments and
// stalls the loop. Adding zero makes copies for the store, and leaves the compiler free to place the sums.
%     for i in range(thread_m)
%       for j in range(thread_n)
sum_{{i}}_{{j}} += 0.0f;
%       endfor
%     endfor
%   endif
const Index row = first_row + 4 * row_quad;
const Index column = first_column + 4 * column_quad;
{{ finish_tile(spread("row", thread_m, 4, 4 * lanes_m), spread("column", thread_n, 4, 4 * lanes_n), "row_end" if stacks else "m") }}
% endcall
