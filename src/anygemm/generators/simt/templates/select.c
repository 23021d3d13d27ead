{#
The last launch of a nearest-neighbour search. A query is a row of `a`, and each candidate is a row of `b`, which is
numbered by its `column` in the product. metrics.c computes the exact *measure* of a pair, which is least for the best.

The product has already left in `records` the two least *keys* of each *segment* of `width` columns. A key is a lower
bound on a column's measure, with the column's place in its segment in the low bits (see core/reduction.py).

A *team* of `lanes` threads works on one query. It is a whole workgroup, or a single thread if `lanes` is 1. The team
keeps a sorted *list* of the `count` best (measure, column) pairs in the query's row of `out`, in global memory. In each
*round*, every lane measures at most one column, and the team merges the results into the list through the workgroup
arrays `values` and `offers`.
#}
% from "common.c" import kernel, locate, read, address, store_second with context
% from "metrics.c" import measure with context
% import target_file as target with context
% set meet = "memory_barrier();" if lanes > 1 else ""

{#
make_uniform is for a variable that has the same value in every lane. WGSL allows a barrier under a branch only if it
can prove that all threads take the branch, so there one lane broadcasts its value to the others.
#}
% set proves_uniformity = lanes > 1 and dialect.name == "webgpu"
% macro make_uniform(name, type="i32")
%   if proves_uniformity
if (thread == 0) { uniform_value[0] = i32({{name}}); }
{{name}} = {{type}}(workgroupUniformLoad(&uniform_value[0]));
%   endif
% endmacro

{# held_value and held_column read entry `at` of the list, and hold writes it. #}
% macro held_value(at)
{{"from_bits" if sum_type == "f32"}}({{ target.load(out, address(out, "row", "2 * ({})".format(at))) }})
%- endmacro
% macro held_column(at)
i32({{ target.load(out, address(out, "row", "2 * ({}) + 1".format(at))) }})
%- endmacro
% macro hold(at, value, column)
{{ target.store(out, address(out, "row", "2 * ({})".format(at)), "out_field({})".format(value)) }}
{{ store_second(address(out, "row", "2 * ({}) + 1".format(at)), column, "i32") }}
%- endmacro
{# Expands to a segment's least key if `which` is 0, or to its second least if `which` is 1. #}
% macro key(segment, which)
{{ read(records, "row", "2 * {} + {}".format(segment, which)) }}
%- endmacro

{# Expands to the column that a segment's least key belongs to. #}
% macro column_of(segment, first_key)
{{segment}} * {{width}} + i32(bits_of({{first_key}}) % {{width}}u)
%- endmacro

{#
Shares the team's least keys evenly between the lanes, by setting each lane's `column` to one of them or to IDLE.

All first keys below a limit are dealt. The limit is chosen so that three lanes in five own such a key. If keys fall on
lanes at random, there are then nearly as many keys as lanes: -ln(2 / 5) = 0.92 for each. `seat` is a lane's first place
in the array `dealt`. A lane whose keys do not all fit there keeps them for later rounds.
#}
% macro deal()
values[lane] = Sum(next_key);
dealt[lane] = IDLE;
{{meet}}
i32 ahead = 0;
for (i32 other = 0; other < {{lanes}}; other += 1) { ahead += select(0, 1, precedes(values[other], other, Sum(next_key), lane)); }
{{meet}}
if (ahead == {{lanes * 3 // 5}}) { values[0] = Sum(next_key); }
{{meet}}
const f32 limit = f32(values[0]);
i32 owned = 0;
for (i32 segment = lane; segment < segments; segment += {{lanes}}) { owned += select(0, 1, {{ key("segment", 0) }} < limit); }
offers[lane] = owned;
{{meet}}
i32 seat = 0;
for (i32 other = 0; other < lane; other += 1) { seat += offers[other]; }
last_key = -3.4e38f;
last_segment = -1;
if (seat + owned <= {{lanes}}) {
    for (i32 segment = lane; segment < segments; segment += {{lanes}}) {
        const f32 key = {{ key("segment", 0) }};
        if (key < limit) {
            dealt[seat] = {{ column_of("segment", "key") }};
            seat += 1;
        }
    }
    last_key = limit;
}
{{meet}}
column = dealt[lane];
% endmacro

{#
A binary search. It declares `low`, the number of entries in a sorted sequence of `length` that precede `item`. `value`
and `column` are expressions for the entry at index `middle`.
#}
% macro count_before(length, value, column, item)
i32 low = 0;
i32 high = {{length}};
while (low < high) {
    const i32 middle = (low + high) / 2;
    if (precedes({{value}}, {{column}}, {{item}})) { low = middle + 1; } else { high = middle; }
}
% endmacro

{#
Runs one round. Each lane measures its `column`, unless that is negative, and the team merges the columns that beat the
list's worst entry into the list. A lane's `offer` is its column if that is good enough, -1 if it is not, and IDLE if
the lane had none. Sets `is_busy` if any lane had a column.
#}
% macro round()
Sum found = worst;
i32 offer = min(column, -1);
if (column >= 0) {
    {{ measure("row", "Index(column)") -}}
    found = sum_0_0;
    offer = select(-1, column, precedes(found, column, worst, worst_column));
}
offers[thread] = offer;
values[thread] = found;
{{meet}}
i32 rank = 0;
i32 offered = 0;
for (i32 other = team; other < team + {{lanes}}; other += 1) {
    const i32 theirs = offers[other];
    is_busy = is_busy || theirs != IDLE;
    if (theirs >= 0) {
        offered += 1;
        rank += select(0, 1, precedes(values[other], theirs, found, offer));
    }
}
{{meet}}
{{ make_uniform("offered") -}}
if (offered > 0) {
    // Sort the offers, and find where each belongs in the list.
    i32 own_place = i32(count);
    if (offer >= 0) {
        offers[team + rank] = offer;
        values[team + rank] = found;
        {{ count_before("i32(count)", held_value("middle"), held_column("middle"), "found, offer") -}}
        own_place = rank + low;
    }
    {{meet}}
    // Move each old entry back by the number of offers that precede it. The list is rewritten in place from its end,
    // with a barrier between the reads and the writes.
    for (i32 top = i32(count) - 2; top >= 0; top -= {{lanes}}) {
        const i32 at = max(top - lane, 0);
        const Sum old_value = {{ held_value("at") }};
        const i32 old_column = {{ held_column("at") }};
        {{ count_before("offered", "values[team + middle]", "offers[team + middle]", "old_value, old_column") -}}
        {{meet}}
        if (lane <= top && low > 0 && at + low < count) {
            {{ hold("at + low", "old_value", "old_column") }}
        }
    }
    if (own_place < count) {
        {{ hold("own_place", "found", "offer") }}
    }
    {{meet}}
    worst = {{ held_value("count - 1") }};
    worst_column = {{ held_column("count - 1") }};
}
% endmacro

% set functions
// The order of the list: the lesser measure first, NaN last, and ties to the lower column.
inline bool precedes(Sum value, i32 column, Sum other, i32 other_column) {
    if (is_nan(value) || is_nan(other)) { return is_nan(other) && (!is_nan(value) || column < other_column); }
    return value < other || (value == other && column < other_column);
}
// Whether a column with this key could enter the list, allowing for the key's error. See core/measures.py.
inline bool may_beat(f32 key, Sum worst) {
    return is_nan(worst) || key < {{no_bound}}f || Sum(key - fabs(key) * {{key_error}}f - {{least_key}}f) <= worst;
}
// As may_beat, for the columns from `first` on. If they all follow the list's worst column, a tie is not enough.
inline bool may_replace(f32 key, i32 first, Sum worst, i32 worst_column) {
% if metric != "inner"
    if (first > worst_column && !is_nan(worst) && worst <= {{zero}}) { return false; }
% endif
    return may_beat(key, select(worst, worst - Sum({{grid}}f), first > worst_column));
}
% endset
// A team of threads (its lanes) keeps a sorted list of the best columns for one query. The segments are assigned to the
// lanes in turn. In each round of the first stage, a lane measures the best column of its most promising unvisited
// segment. In the second stage, the team measures the rest of each segment whose second key may beat the list's worst.
% if deals
// With an empty list, the first round deals the team's least keys out evenly, which leaves little for later rounds.
% endif
% call kernel("Sum values[{}]".format(threads), "i32 offers[{}]".format(threads), *["i32 dealt[{}]".format(lanes)] * deals + ["i32 uniform_value[1]"] * proves_uniformity, functions=functions)
const i32 IDLE = -2;
const i32 lane = thread % {{lanes}};
const i32 team = thread - lane;
const Index row = group * {{threads // lanes}} + thread / {{lanes}};
%   if lanes == 1
if (row >= m) { return; }
%   endif
{{ locate("0") }}
// An empty entry is NaN, which ranks last. Adding is_first makes it a run-time value, as WGSL rejects a constant NaN.
if (is_first != 0) {
    for (Index at = lane; at < count; at += {{lanes}}) {
        {{ hold("at", "Sum(from_bits(0x7fc00000u + u32(is_first)))", no_column) }}
    }
}
{{meet}}
Sum worst = {{ held_value("count - 1") }};
i32 worst_column = {{ held_column("count - 1") }};

// The first stage. A lane visits its segments in the order of their least keys. 3.4e38 is beyond every key.
f32 last_key = -3.4e38f;
i32 last_segment = -1;
bool is_busy = true;
%   if deals
bool is_dealing = is_first != 0;
%   endif
while (is_busy) {
    f32 next_key = 3.4e38f;
    i32 next_segment = -1;
    for (i32 segment = lane; segment < segments; segment += {{lanes}}) {
        const f32 key = {{ key("segment", 0) }};
        if (key < next_key && (key > last_key || (key == last_key && segment > last_segment))) {
            next_key = key;
            next_segment = segment;
        }
    }
    last_key = next_key;
    last_segment = next_segment;
    i32 column = select(IDLE, {{ column_of("next_segment", "next_key") }}, next_segment >= 0 && may_beat(next_key, worst));
    is_busy = false;
%   if deals
    if (is_dealing) {
        {{ deal() -}}
        is_dealing = false;
        is_busy = true;
    }
%   endif
    {{ round() -}}
    {{ make_uniform("is_busy", "bool") -}}
}

%   set span = [lanes, width]|min
// The second stage. Each lane posts its next segment that needs measuring in full. The team takes as many of those as
// it has lanes for, and measures all their columns but the best, which the first stage dealt with.
i32 own_segment = lane;
while (true) {
    while (own_segment < segments && !may_replace({{ key("min(own_segment, i32(segments) - 1)", 1) }}, own_segment * {{width}}, worst, worst_column)) { own_segment += {{lanes}}; }
    offers[thread] = select(IDLE, own_segment, own_segment < segments);
    {{meet}}
    i32 posted = 0;
    i32 taken = IDLE;
    for (i32 other = team; other < team + {{lanes}}; other += 1) {
        if (offers[other] >= 0) {
            if (posted == lane / {{span}}) { taken = offers[other]; }
            if (other == thread && posted < {{lanes // span}}) { own_segment += {{lanes}}; }
            posted += 1;
        }
    }
    {{meet}}
    {{ make_uniform("posted") -}}
    if (posted == 0) { break; }
    const i32 measured = i32(bits_of({{ key("max(taken, 0)", 0) }}) % {{width}}u);
    for (i32 first_place = 0; first_place < {{width}}; first_place += {{span}}) {
        const i32 place = first_place + lane % {{span}};
        const i32 column = select(IDLE, taken * {{width}} + place, taken >= 0 && place != measured && taken * {{width}} + place < n);
        {{ round() -}}
    }
}
% endcall
