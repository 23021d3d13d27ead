% from "common.c" import kernel, locate, read, address, store_second with context
% from "metrics.c" import measure with context
% import target_file as target with context
% set meet = "memory_barrier();" if lanes > 1 else ""

{# Every lane has worked out the same value. WGSL allows a barrier in a branch on it only if it can prove that, so one
   lane hands its value to the others. #}
% set proves_uniformity = lanes > 1 and dialect.name == "webgpu"
% macro make_uniform(name, type="i32")
%   if proves_uniformity
if (thread == 0) { uniform_value[0] = i32({{name}}); }
{{name}} = {{type}}(workgroupUniformLoad(&uniform_value[0]));
%   endif
% endmacro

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
% macro key(segment, which)
{{ read(records, "row", "2 * {} + {}".format(segment, which)) }}
%- endmacro

% macro column_of(segment, first_key)
{{segment}} * {{width}} + i32(bits_of({{first_key}}) % {{width}}u)
%- endmacro

{# Gives each lane at most one `column`, from all keys under a limit. If three lanes in five own such a key, there are
   nearly as many keys as lanes. A lane whose keys find no seats keeps them for later rounds. #}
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

{# Leaves in `low` how many of a sorted run come before an item. `value` and `column` are those at `middle`. #}
% macro count_before(length, value, column, item)
i32 low = 0;
i32 high = {{length}};
while (low < high) {
    const i32 middle = (low + high) / 2;
    if (precedes({{value}}, {{column}}, {{item}})) { low = middle + 1; } else { high = middle; }
}
% endmacro

{# Each lane measures its `column`, unless that is negative, and the team merges the good ones into its list. #}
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
    i32 own_place = i32(count);
    if (offer >= 0) {
        offers[team + rank] = offer;
        values[team + rank] = found;
        {{ count_before("i32(count)", held_value("middle"), held_column("middle"), "found, offer") -}}
        own_place = rank + low;
    }
    {{meet}}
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
inline bool precedes(Sum value, i32 column, Sum other, i32 other_column) {
    if (is_nan(value) || is_nan(other)) { return is_nan(other) && (!is_nan(value) || column < other_column); }
    return value < other || (value == other && column < other_column);
}
inline bool may_beat(f32 key, Sum worst) {
    return is_nan(worst) || key < {{no_bound}}f || Sum(key - fabs(key) * {{key_error}}f - {{least_key}}f) <= worst;
}
% endset
// A team of {{lanes}} keeps a sorted list of the best rows for one query. Each lane owns every {{lanes}}th segment. In each
// round of the first stage it measures the best column of its most promising one. In the second, the team measures
// whole segments whose second key may also beat the list's worst. A list is rewritten in place, from its end, with
// a barrier between the reads and the writes.
% if deals
// The first round deals the team's least keys out among the lanes instead, which leaves little for the others.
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
if (is_first != 0) {
    for (Index at = lane; at < count; at += {{lanes}}) {
        {{ hold("at", "Sum(from_bits(0x7fc00000u + u32(is_first)))", no_column) }}
    }
}
{{meet}}
Sum worst = {{ held_value("count - 1") }};
i32 worst_column = {{ held_column("count - 1") }};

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
i32 own_segment = lane;
while (true) {
    while (own_segment < segments && !may_beat({{ key("min(own_segment, i32(segments) - 1)", 1) }}, worst)) { own_segment += {{lanes}}; }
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
