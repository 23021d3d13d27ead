{#
Computes the *measure* of a row of `a` and a row of `b` directly (see core/measures.py). One thread reads both rows
from global memory, `step` elements at a time. simt/searches.py supplies the constants.
#}
% from "common.c" import find_rows, declare, load, value with context

% set sums = ["total", "a_squares", "b_squares"] if metric == "cosine" else ["total"]

{# Loads `count` elements of both rows from `k` on, with zeros past their end. #}
% macro load_both(k, count)
%   for view in (a, b)
{{ declare(view, 1, count) -}}
{{ load(view, 1, spread(k, count), "{} < k_size") -}}
%   endfor
% endmacro

{# Expands to value * factor, if there is a factor. WGSL needs a fence, as regrouping could undo the scaling. #}
% macro scaled(value, factor)
%   if not factor
{{value}}
%-  elif dialect.name == "webgpu"
fenced({{value}} * {{factor}})
%-  else
({{value}} * {{factor}})
%-  endif
% endmacro

{#
Adds the terms from `start` to `end` to each of `sums`, in the type Sum, loading `count` at a time. Both rows are first
scaled by `factor`, if it is given. Each sum has two accumulators, for the even and the odd places in a load.
#}
% macro add_exactly(start, end, count, factor="")
for (Index k = {{start}}; k < {{end}}; k += {{count}}) {
    {{ load_both("k", count) -}}
%   for j in range(count)
%     set left = scaled("Sum({})".format(value(a, 0, j)), factor)
%     set right = scaled("Sum({})".format(value(b, 0, j)), factor)
%     if metric == "manhattan"
    total_{{j % 2}} += fabs({{left}} - {{right}});
%     elif metric == "chebyshev"
    const Sum gap_{{j}} = fabs({{left}} - {{right}});
    total_0 = select(total_0, gap_{{j}}, gap_{{j}} > total_0 || is_nan(gap_{{j}}));
%     else
    const Sum left_{{j}} = {{left}}{{" - " ~ right if metric == "euclidean"}};
    const Sum right_{{j}} = {{"left_{}".format(j) if metric == "euclidean" else right}};
%     for name in sums
%       set factors = dict(total=("left", "right"), a_squares=("left", "left"), b_squares=("right", "right"))[name]
    {{name}}_{{j % 2}} = fma({{factors[0]}}_{{j}}, {{factors[1]}}_{{j}}, {{name}}_{{j % 2}});
%     endfor
%     endif
%   endfor
}
% endmacro

{# Declares `sum_0_0`, the measure of row `row` of `a` and row `column` of `b`. #}
% macro measure(row, column)
{{ find_rows(a, [row], "m") -}}
{{ find_rows(b, [column], "n") -}}
{{ (measure_bits if metric in ("hamming", "jaccard") else measure_numbers)() -}}
% endmacro

% macro measure_bits()
u32 differing = 0u;
u32 either = 0u;
for (Index k = 0; k < k_size; k += {{step}}) {
    {{ load_both("k", step) -}}
%   for j in range(step)
    differing += bit_count({{ value(a, 0, j) }} ^ {{ value(b, 0, j) }});
    either += bit_count({{ value(a, 0, j) }} | {{ value(b, 0, j) }});
%   endfor
}
const Sum sum_0_0 = Sum(differing){{" / Sum(max(either, 1u))" if metric == "jaccard"}};
% endmacro

% macro measure_numbers()
%   for name in sums
Sum {{name}}_0 = {{zero}};
Sum {{name}}_1 = {{zero}};
%   endfor
%   if is_brisk
// Each step is summed in float32, which keeps at least 18 bits, and is converted to float64 only once. A step whose sum
// is not well within float32's range may have overflowed or underflowed, so it is summed again in float64.
for (Index first = 0; first < k_size; first += {{step}}) {
    f32 brisk = 0.0f;
    {
        {{ load_both("first", step) -}}
%     for j in range(step)
        const f32 gap_{{j}} = {{ value(a, 0, j) }} - {{ value(b, 0, j) }};
        brisk = fma(gap_{{j}}, gap_{{j}}, brisk);
%     endfor
    }
    if (brisk > 1e-30f && brisk < 1e30f) {
        total_0 += Sum(brisk);
    } else {
        {{ add_exactly("first", "min(first + {}, k_size)".format(step), [a.width, b.width]|max) -}}
    }
}
%   else
{{ add_exactly(0, "k_size", step) -}}
%   endif
%   for name in sums
const Sum {{name}} = {{name}}_0 + {{name}}_1;
%   endfor
%   if metric == "cosine"
const Sum larger = max(a_squares, b_squares);  // so that the order of the two rows does not matter
const Sum turned = Sum(1) - total / larger * (sqrt(larger) / sqrt(min(a_squares, b_squares)));
const bool is_parallel = total == a_squares && total == b_squares;  // division is inexact on some devices
const bool has_zeros = (a_squares == {{zero}} || b_squares == {{zero}}) && !is_nan(total);
const Sum clipped = select(min(max(turned, {{zero}}), Sum(2)), turned, is_nan(turned));
const Sum sum_0_0 = select(select(clipped, {{zero}}, is_parallel && !is_nan(turned)), Sum(1), has_zeros);
%   elif shrink
Sum sum_0_0 = -total;
if (is_nan(total) || fabs(total) > {{largest}}) {  // a term may have overflowed, so sum again with scaled-down rows
    total_0 = {{zero}};
    total_1 = {{zero}};
    {{ add_exactly(0, "k_size", step if saves_trips else [a.width, b.width]|max, shrink) -}}
    const Sum again = {{ scaled(scaled("(total_0 + total_1)", grow), grow) }};
    sum_0_0 = select(-again, sum_0_0, is_nan(again));
}
%   else
const Sum sum_0_0 = {{dict(euclidean="total / Sum(2)", inner="-total").get(metric, "total")}};
%   endif
% endmacro
