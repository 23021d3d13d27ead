% from "common.c" import kernel, locate, read, address, store_second with context
% import target_file as target with context
{# Expands to the key of the value at `column`. K is 0, so the value is the epilogue of the operands alone. #}
% macro key(column)
key_of(epilogue({{zero}}{% for view in operands %}, {{ read(view, "row", column) }}{% endfor %}), i32({{column}} - start))
%- endmacro
{# Expands to the contribution of `column` to the record's second word. #}
% macro term(column)
%   set tag = read(operands[-1], "row", column) if reduction.has_tags else "{}({})".format(second_type, 1 if reduction.op == "logsumexp" else column)
second_term({{ key(column) }}, first, {{tag}})
%- endmacro
// Reduces values that are already in memory. Each thread makes the record of one segment of one row, with one pass over
// the segment for each of the record's words. core/reduction.py defines segments and records.
% call kernel()
const Index record = group * {{threads}} + thread;
if (record < record_count) {
    const Index segment = record % segments;
    const Index row = record / segments % m;
    {{ locate("record / segments / m") }}
    const Index start = segment * {{reduction.width}};
    const Index end = min(start + {{reduction.width}}, n);
    Sum first = {{ key("start") }};
    for (Index column = start + 1; column < end; column += 1) { first = fold_first(first, {{ key("column") }}); }
%   if reduction.words == 2
    {{second_type}} second = {{ term("start") }};
    for (Index column = start + 1; column < end; column += 1) { second = fold_second(second, {{ term("column") }}); }
    {{ store_second(address(out, "row", "2 * segment + 1"), "second", second_type) }}
%   endif
    {{ target.store(out, address(out, "row", "{} * segment".format(reduction.words)), "out_field(first)") }}
}
% endcall
