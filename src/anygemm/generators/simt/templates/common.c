{#
What every kernel is written with. A view (views.py) is a matrix and the chunk, one element or a vector of them, by
which it is read. B's view is transposed, so that K is the column of both A and B.

A thread works on patches: a list of rows by a list of columns, each given as C expressions. Values live in variables
named for their place in the patch, never in arrays, because WGSL cannot be told to unroll a loop.
#}
% import target_file as target with context
% from "codes.c" import fill_levels, load_codes, weight, weight_function with context

{# The whole source: `caller` is the kernel's body, and the arguments declare its workgroup arrays and `functions`. #}
% macro kernel()
{{ target.types() }}
{{ arithmetic() }}
%   for view in views
{{ encoder(view) if view.written else decoder(view) }}
%     if view.coding
{{ weight_function(view) }}
%     endif
%   endfor
{{ epilogue }}{{ kwargs.get("functions", "") }}
%   set looked_up = views|selectattr("coding")|selectattr("coding.levels")|list
%   set arrays
%     for declaration in varargs + ("f32 levels[16]",) * looked_up|length
shared {{declaration}};
%     endfor
%   endset
{{ target.begin(arrays) -}}
{{ fill_levels(looked_up[0]) if looked_up -}}
{{ caller() -}}
}
% endmacro

% macro arithmetic()
%   if packed
{{ target.byte_functions(a.is_signed|int, b.is_signed|int) -}}
%   endif
%   set unsigned = "u" ~ sum_type[1:]
inline Sum multiply_add(Term a, Term b, Sum sum) {
%   if packed
    return Sum(add_dot4(a, b, u32(sum)));
%   elif sum_type[0] == "f"
    return fma(a, b, sum);
%   elif sum_type[0] == "c" and symmetric
    // Both cross terms are rounded, so that swapping a and b changes no bit.
    return {{sum_type}}(fma(-a.y, b.y, fma(a.x, b.x, sum.x)), sum.y + (unfused(a.x, b.y) + unfused(a.y, b.x)));
%   elif sum_type[0] == "c"
    return {{sum_type}}(fma(-a.y, b.y, fma(a.x, b.x, sum.x)), fma(a.y, b.x, fma(a.x, b.y, sum.y)));
%   else
    return Sum({{unsigned}}(a) * {{unsigned}}(b) + {{unsigned}}(sum));
%   endif
}
inline Sum add(Sum a, Sum b) {
%   if sum_type[0] == "c"
    return {{sum_type}}(a.x + b.x, a.y + b.y);
%   else
    return {{"a + b" if sum_type[0] == "f" else "Sum({0}(a) + {0}(b))".format(unsigned)}};
%   endif
}
% endmacro

{# The value at one place of a word that was read. Types wider than a word are read as themselves. #}
% macro decoder(view)
%   set bits = 8 * view.dtype.itemsize
inline {{view.value_type}} {{view.name}}_value({{view.word_type}} word, u32 place) {
%   if bits > 32
    const {{view.working_type}} value = {{view.type ~ "(word.x, -word.y)" if view.conjugate else "word"}};
%   elif bits == 32
    const {{view.working_type}} value = {{"from_bits" if view.type == "f32" else view.type}}(word);
%   elif view.is_signed
    const i32 value = i32(word << ({{32 - bits}}u - {{bits}}u * place)) >> {{32 - bits}}u;
%   else
    const u32 field = (word >> ({{bits}}u * place)) & {{2 ** bits - 1}}u;
    const {{view.working_type}} value = {{dict(bool="field != 0u", i32="i32(field)").get(view.working_type, "decode_" ~ view.type ~ "(field)")}};
%   endif
    return {{view.converted("value", dialect)}};
}
%- endmacro

% macro encoder(view)
%   set bits = 8 * view.dtype.itemsize
inline {{view.word_type}} {{view.name}}_field({{view.working_type}} value) {
%   if bits > 32
    return value;
%   elif view.working_type == "f32"
    return {{"bits_of" if bits == 32 else "encode_" ~ view.type}}(value);
%   else
    return u32(value) & {{2 ** bits - 1}}u;
%   endif
}
%- endmacro

{#
Finds the matrices of one product, and its share of K. Products count through the batch, then through the splits.
A lone product skips the divisions, which a small launch would wait for.
#}
% macro locate(product)
const Index outer = {{0 if is_lone else product ~ " / inner_count"}};
const Index inner = {{0 if is_lone else product ~ " - outer * inner_count"}};
const Index k_split = {{0 if is_lone else "outer / outer_count"}};
const Index k_begin = k_split * k_share;
Index k_end = min(k_begin + k_share, k_size);
%   for view in views
Index {{view.name}}_base = {{target.start(view)}} + {{"outer" if view.written else "(outer - k_split * outer_count)"}} * {{view.name}}_outer + inner * {{view.name}}_inner;
%   endfor
%- endmacro

{# Where a patch's rows start. Rows past the edge repeat the last ones, so loads need no test; they are never stored. #}
% macro find_rows(view, rows, extent)
%   for i in range(0, rows|length, view.chunk[0])
%     set row = "min({}, {} - {})".format(rows[i], extent, view.chunk[0])
%     if view.coding
const Index {{view.name}}_lane_{{i}} = {{row}} % 16;
const Index {{view.name}}_at_{{i}} = {{view.name}}_base + {{row}} / 16 * 16 * {{view.name}}_row + {{view.name}}_lane_{{i}};
%     else
const Index {{view.name}}_at_{{i}} = {{view.name}}_base + {{view.offset("row", row)}};
%     endif
%   endfor
%- endmacro

{# A patch's chunks, all zero. #}
% macro declare(view, row_count, column_count)
%   for i in range(0, row_count, view.chunk[0])
%     for j in range(0, column_count, view.chunk[1])
%       for name in view.chunk_names(i, j)
{{view.raw_type}} {{name}} = {{view.raw_zero}};
%       endfor
%     endfor
%   endfor
%- endmacro

{# Loads a declared patch. `guard`, with {} for a column, says which columns exist. #}
% macro load(view, row_count, columns, guard=None)
%   for j in range(0, columns|length, view.chunk[1])
%     if guard
if ({{guard.format(columns[j])}}) {
%     endif
%     for i in range(0, row_count, view.chunk[0])
%       set at, column = "{}_at_{}".format(view.name, i), "({})".format(columns[j])
%       if view.coding
{{ load_codes(view, i, j, column) -}}
%       else
{{view.name}}_{{i}}_{{j}} = {{ target.load(view, "{} + {}".format(at, view.offset("column", column))) }};
%       endif
%     endfor
%     if guard
}
%     endif
%   endfor
%- endmacro

{# The three steps above at once, for a patch of A or B. Past the end of K it holds zeros. #}
% macro fetch(view, rows, columns)
{{ find_rows(view, rows, "m" if view.name == "a" else "n") -}}
{{ declare(view, rows|length, columns|length) -}}
{{ load(view, rows|length, columns, "{} < k_end") -}}
% endmacro

{# One element of a loaded patch. #}
% macro value(view, i=0, j=0)
%   if view.coding and view.width > 1
{{view.name}}_value({{ weight(view, "{}_lane_{}".format(view.name, i), j, view.coded_words(i, j)) }}, 0u)
%-  else
{{view.name}}_value({{view.word(i, j)}}, {{view.place(i, j)}}u)
%-  endif
%- endmacro

% macro address(view, row, column)
{{view.name}}_base + {{view.offset("row", "({})".format(row))}} + {{view.offset("column", "({})".format(column))}}
%- endmacro

{# One element straight from memory, of a view whose chunk is one element. #}
% macro read(view, row, column)
{{view.name}}_value({{ target.load(view, address(view, row, column)) }}, 0u)
%- endmacro

{# The second word of a record, whose type may not be that of `out`. #}
% macro store_second(index, value, type)
%   set is_bits = type == "i32" and out.dtype.itemsize == 4
{{ target.store(out, index, ("u32({})" if is_bits else "out_field(" ~ out.type ~ "({}))").format(value)) }}
%- endmacro

% macro declare_sums(row_count, column_count)
%   for i in range(row_count)
%     for j in range(column_count)
Sum sum_{{i}}_{{j}} = {{zero}};
%     endfor
%   endfor
%- endmacro

% macro load_operands(rows, columns)
%   for view in operands
%     set clamped = []
%     for column in columns
%       set _ = clamped.append("min({}, n - {})".format(column, view.chunk[1]))
%     endfor
{{ find_rows(view, rows, "m") -}}
{{ declare(view, rows|length, columns|length) -}}
{{ load(view, rows|length, clamped) -}}
%   endfor
%- endmacro

{#
Applies the epilogue to a patch and stores it. `sums` names a sum, given its place in the patch plus `origin`.
All operands are loaded first, unless they have been: one may be `out` itself, so no load could move past a store.
#}
% macro finish(rows, columns, sums="sum_{}_{}", origin=(0, 0), row_end="m", has_operands=False)
{
{{ load_operands(rows, columns) if not has_operands -}}
%   for i in range(rows|length)
%     for j in range(0, columns|length, out.width)
if ({{rows[i]}} < {{row_end}} && {{columns[j]}} < n) {
%       for place in range(out.width)
const {{out.word_type}} field_{{place}} = out_field(epilogue({{sums.format(origin[0] + i, origin[1] + j + place)}}
{%- for view in operands %}, {{ value(view, i, j + place) }}{% endfor %}{% for scalar in scalars %}, {{scalar}}{% endfor %}));
%       endfor
{{ target.store(out, address(out, rows[i], columns[j]), out.joined("field_")) }}
}
%     endfor
%   endfor
}
%- endmacro

{# Finishes a register tile four rows by four columns at a time, which bounds the registers that operands take. #}
% macro finish_tile(rows, columns, row_end="m")
%   for i in range(0, rows|length, 4)
%     for j in range(0, columns|length, 4)
{{ finish(rows[i:i + 4], columns[j:j + 4], origin=(i, j), row_end=row_end) }}
%     endfor
%   endfor
%- endmacro

{# Runs its block for this thread's `row` and `column`, where each thread has one result. #}
% macro one_result()
const Index result = group * {{threads}} + thread;
if (result < result_count) {
    const Index row = result / n % m;
    const Index column = result % n;
    {{ locate("result / n / m") }}
    {{ caller() -}}
}
% endmacro

{# Gives the workgroup one tile of one product. #}
% macro claim_tile(tile_m, tile_n)
const Index column_tiles = (n + {{tile_n - 1}}) / {{tile_n}};
const Index row_tiles = (m + {{tile_m - 1}}) / {{tile_m}};
const Index first_column = group % column_tiles * {{tile_n}};
const Index first_row = group / column_tiles % row_tiles * {{tile_m}};
{{ locate("group / column_tiles / row_tiles") -}}
% endmacro
