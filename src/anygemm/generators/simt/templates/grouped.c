{#
Assigns tiles to workgroups in a grouped product, where each group of A's rows is multiplied by its own B. A group of
rows is called a *part* here, because `group` is the workgroup's index.
#}
% from "common.c" import claim_tile, locate, read with context

{# Declares `end`, the stored end of the part `part`, or 0 if that is negative. #}
% macro read_end()
%   if wide_ends
// An int64 end is read as its two halves, since not every language has the type.
const i32 low = {{ read(ends, "0", "part") }};
const i32 high = {{ read(ends, "1", "part") }};
%     if index_type == "i64"
const Index end = max(i64(high) * 0x100000000 + u32(low), Index(0));
%     else
const Index end = select(select(0x7fffffff, 0, high < 0), low, high == 0 && low >= 0);
%     endif
%   else
const Index end = Index(max({{ read(ends, "0", "part") }}, 0));
%   endif
% endmacro

{#
Declares part_begin and part_end for the first part for which the condition `is_wanted` holds, with the ends clamped to
`limit`, and `found`, the number of that part. If there is none, they are the last part's.
#}
% macro find_part(is_wanted, limit)
Index found = 0;
Index part_begin = 0;
Index part_end = 0;
for (Index part = 0; part < part_count; part += 1) {
    {{ read_end() -}}
    found = part;
    part_begin = part_end;
    part_end = min(max(end, part_begin), {{limit}});
    if ({{is_wanted}}) { break; }
}
% endmacro

{#
Does the work of claim_tile in common.c, where each part starts a new row of tiles. Also declares row_end, the end of
the part's rows. The ends are known only on the device, so the launch has enough workgroups for the worst case.
#}
% macro claim_grouped_tile(tile_m, tile_n)
const Index column_tiles = (n + {{tile_n - 1}}) / {{tile_n}};
const Index first_column = group % column_tiles * {{tile_n}};
{{ locate("Index(0)") }}

// Walk through the groups of rows until one holds this workgroup's tile. The rows after the last end are one more
// group, which is given K = 0 and so stores zeros.
Index tiles_before = group / column_tiles;
Index owner = -1;
Index first_row = 0;
Index row_end = 0;
for (Index part = 0; part <= part_count && tiles_before >= 0; part += 1) {
    const Index row_begin = row_end;
    row_end = m;
    if (part < part_count) {
        {{ read_end() -}}
        row_end = min(max(end - rows_skipped, row_begin), m);
    }
    owner = part;
    first_row = row_begin + tiles_before * {{tile_m}};
    tiles_before -= (row_end - row_begin + {{tile_m - 1}}) / {{tile_m}};
}
// A spare workgroup stores nothing, and nor does one whose group of rows belongs to another launch.
if (tiles_before >= 0 || owner < first_part || owner >= last_part) { row_end = 0; }
const bool has_matrices = row_end > 0 && owner < part_count;
if (has_matrices) {
%   for view in views if view.name in stacks
    {{view.name}}_base += (owner - first_part) * {{view.name}}_part_step;
%   endfor
} else {
    k_end = 0;
}
% endmacro

{# Does the work of claim_tile where each product of the batch sums its own part of K. #}
% macro claim_tile_and_depth(tile_m, tile_n)
{{ claim_tile(tile_m, tile_n) }}
{{ find_part("part == inner", "k_size") -}}
k_begin = part_begin;
k_end = part_end;
% endmacro
