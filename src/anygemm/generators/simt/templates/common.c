{#
The macros that every kernel is written with.

A *view* (see simt/views.py) is a matrix together with its *chunk*: the single element, or the vector, that one access
moves. B's view is transposed, so K runs along the rows of both `a` and `b`.

A thread works on *patches*. A patch is a list of rows by a list of columns, each given as a C expression. Its values
live in variables that are named for their place in the patch, never in arrays, because WGSL cannot be told to unroll a
loop.

Every kernel has these names, from targets/ and simt/source.py:

    thread, group   the thread's index in its workgroup, and the workgroup's index in the launch
    m, n, k_size    the sizes of the product
    Index           the type of sizes and offsets
    Sum             the accumulator's type
    Term, Terms     an input of multiply_add, and a vector of four. A term is a Sum, or four bytes of K if `packed`.
#}
% import target_file as target with context
% from "codes.c" import fill_levels, load_codes, weight, weight_function with context

{#
Expands to a kernel's whole source. The call block is the kernel's body. Each positional argument declares an array in
workgroup memory, and the keyword `functions` is source to put ahead of the kernel.
#}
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
%   set looked_up = views|selectattr("coding")|selectattr("coding.table")|list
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

{#
Defines multiply_add and add for the type Sum. Integers go through the unsigned type, so that overflow wraps. If the
problem has another algebra (see core/algebra.py), the two functions are its step and its fold.
#}
% macro arithmetic()
{{ algebra -}}
%   if packed
{{ target.byte_functions(a.is_signed|int, b.is_signed|int) -}}
%   endif
%   set unsigned = "u" ~ sum_type[1:]
inline Sum multiply_add(Term a, Term b, Sum sum) {
%   if algebra
    return fold_term(sum, Sum(a), Sum(b));
%   elif packed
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
%   if algebra
    return fold_sums(a, b);
%   elif sum_type[0] == "c"
    return {{sum_type}}(a.x + b.x, a.y + b.y);
%   else
    return {{"a + b" if sum_type[0] == "f" else "Sum({0}(a) + {0}(b))".format(unsigned)}};
%   endif
}
% endmacro

{#
Defines NAME_value, which extracts the element at `place` in a loaded word and converts it to the view's value type. For
a type wider than 32 bits, the word is the element itself.
#}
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

{# Defines NAME_field, which converts a value of the working type to the bits that are stored. #}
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
Declares NAME_base, the offset of each view's matrix for one product, and k_begin and k_end, that product's part of K.
`product` counts through the batch, and then through the splits of K. A launch with only one product (`is_lone`) skips
the divisions, whose latency would show in a small launch.
#}
% macro locate(product)
const Index outer = {{0 if is_lone else product ~ " / inner_count"}};
const Index inner = {{0 if is_lone else product ~ " - outer * inner_count"}};
const Index k_split = {{0 if is_lone else "outer / outer_count"}};
Index k_begin = k_split * k_share;
Index k_end = min(k_begin + k_share, k_size);
%   for view in views
Index {{view.name}}_base = {{target.start(view)}} + {{"outer" if view.written else "(outer - k_split * outer_count)"}} * {{view.name}}_outer + inner * {{view.name}}_inner;
%   endfor
%- endmacro

{#
Declares NAME_at_i, the offset of row i of a patch. Rows at or past `extent` are clamped to the last ones, so loads need
no bounds test. The results of such rows are never stored. codes.c describes the offsets of quantised weights.
#}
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

{# Declares the variables that hold a patch's chunks, and sets them to zero. #}
% macro declare(view, row_count, column_count)
%   for i in range(0, row_count, view.chunk[0])
%     for j in range(0, column_count, view.chunk[1])
%       for name in view.chunk_names(i, j)
{{view.raw_type}} {{name}} = {{view.raw_zero}};
%       endfor
%     endfor
%   endfor
%- endmacro

{# Loads a declared patch. `guard` is a condition, with {} for the column, under which a column is loaded. #}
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

{#
Loads a declared patch of A or B in the first step, whose columns may start before k_begin. Such columns keep their
zeros. If zeros would change the algebra's minimum or maximum, the columns repeat the first few of K instead, which
changes nothing. Both factors repeat the same ones, a whole chunk at a time.
#}
% macro load_padded(view, row_count, columns)
%   if pads_with_zeros
{{ load(view, row_count, columns, "{} >= k_begin") -}}
%   else
%     set repeated = []
%     for column in columns
%       set last = [a.chunk[1], b.chunk[1]]|max - 1
%       set _ = repeated.append("max({0}, k_begin + (({0}) & {1}))".format(column, last))
%     endfor
{{ load(view, row_count, repeated) -}}
%   endif
%- endmacro

{# Does find_rows, declare and load for a patch of A or B. Columns past the end of K hold zeros. #}
% macro fetch(view, rows, columns)
{{ find_rows(view, rows, "m" if view.name == "a" else "n") -}}
{{ declare(view, rows|length, columns|length) -}}
{{ load(view, rows|length, columns, "{} < k_end") -}}
% endmacro

{# Expands to the decoded element at row i and column j of a loaded patch. #}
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

{# Expands to one element, loaded from memory and decoded. The view's chunk must be a single element. #}
% macro read(view, row, column)
{{view.name}}_value({{ target.load(view, address(view, row, column)) }}, 0u)
%- endmacro

{# Stores the second word of a record (see core/reduction.py) in `out`. `type` may differ from the type of `out`. #}
% macro store_second(index, value, type)
%   set is_bits = type == "i32" and out.dtype.itemsize == 4
{{ target.store(out, index, ("u32({})" if is_bits else "out_field(" ~ out.type ~ "({}))").format(value)) }}
%- endmacro

% macro declare_sums(row_count, column_count)
%   for i in range(row_count)
%     for j in range(column_count)
Sum sum_{{i}}_{{j}} = {{identity}};
%     endfor
%   endfor
%- endmacro

{#
Loads a patch of each epilogue operand. Rows and columns past the edge are clamped. An operand among `stacks` has a
matrix for each group of rows: see grouped.c.
#}
% macro load_operands(rows, columns)
%   for view in operands
%     set clamped = []
%     for column in columns
%       set _ = clamped.append("min({}, n - {})".format(column, view.chunk[1]))
%     endfor
{{ find_rows(view, rows, "m") -}}
{{ declare(view, rows|length, columns|length) -}}
{{ load(view, rows|length, clamped, "has_matrices" if view.name in stacks else None) -}}
%   endfor
%- endmacro

{#
Applies the epilogue to a patch of sums, and stores the results that lie inside the matrix. `sums` is the format of a
sum's name, and is given the sum's row and column in the patch plus `origin`.

All the operands are loaded before any store, unless `has_operands` says that the caller has loaded them. An operand may
be `out` itself, so the compiler could not move a load ahead of a store.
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

{# Does `finish` on a register tile, 4 x 4 sums at a time, which bounds the registers that the operands take. #}
% macro finish_tile(rows, columns, row_end="m")
%   for i in range(0, rows|length, 4)
%     for j in range(0, columns|length, 4)
{{ finish(rows[i:i + 4], columns[j:j + 4], origin=(i, j), row_end=row_end) }}
%     endfor
%   endfor
%- endmacro

{# Gives each thread one result, and runs the call block with `result` (its number), `row` and `column` declared. #}
% macro one_result()
const Index result = group * {{threads}} + thread;
if (result < result_count) {
    const Index row = result / n % m;
    const Index column = result % n;
    {{ locate("result / n / m") }}
    {{ caller() -}}
}
% endmacro

{# Gives the workgroup one tile of one product: declares first_row and first_column, and does `locate`. #}
% macro claim_tile(tile_m, tile_n)
const Index column_tiles = (n + {{tile_n - 1}}) / {{tile_n}};
const Index row_tiles = (m + {{tile_m - 1}}) / {{tile_m}};
const Index first_column = group % column_tiles * {{tile_n}};
const Index first_row = group / column_tiles % row_tiles * {{tile_m}};
{{ locate("group / column_tiles / row_tiles") -}}
% endmacro
