{#
Assigns tiles to workgroups in a grouped product, where each group of A's rows is multiplied by its own B. A group of
rows is called a *part* here, because `group` is the workgroup's index.
#}
% from "common.c" import locate, read with context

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
        row_end = min(max(end - rows_skipped, row_begin), m);
    }
    owner = part;
    first_row = row_begin + tiles_before * {{tile_m}};
    tiles_before -= (row_end - row_begin + {{tile_m - 1}}) / {{tile_m}};
}
// A spare workgroup stores nothing, and nor does one whose group of rows belongs to another launch.
if (tiles_before >= 0 || owner < first_part || owner >= last_part) { row_end = 0; }
if (row_end == 0 || owner == part_count) { k_end = 0; } else { b_base += (owner - first_part) * b_part_step; }
% endmacro
