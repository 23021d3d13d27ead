% from "common.c" import locate, read with context

{# Like claim_tile, where each group of rows starts a new tile. The launch has enough workgroups for the worst case. #}
% macro claim_grouped_tile(tile_m, tile_n)
const Index column_tiles = (n + {{tile_n - 1}}) / {{tile_n}};
const Index first_column = group % column_tiles * {{tile_n}};
{{ locate("Index(0)") }}

// Walk the groups until this workgroup's tile turns up. The rows after the last end are one more group, with K = 0.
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
if (tiles_before >= 0 || owner < first_part || owner >= last_part) { row_end = 0; }
if (row_end == 0 || owner == part_count) { k_end = 0; } else { b_base += (owner - first_part) * b_part_step; }
% endmacro
