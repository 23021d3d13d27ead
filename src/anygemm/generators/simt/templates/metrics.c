{# Leaves the measure of two rows, as problem/metrics.py has it, in `sum_0_0`. One thread reads both. #}
% from "common.c" import find_rows, declare, load, value with context

% macro measure(row, column)
%   set sums = ["total", "a_squares", "b_squares"] if metric == "cosine" else ["total"]
{{ find_rows(a, [row], "m") -}}
{{ find_rows(b, [column], "n") -}}
%   for name in sums
Sum {{name}}_0 = {{zero}};
Sum {{name}}_1 = {{zero}};
%   endfor
for (Index k = 0; k < k_size; k += {{step}}) {
%   for view in (a, b)
    {{ declare(view, 1, step) -}}
    {{ load(view, 1, spread("k", step), "{} < k_size") -}}
%   endfor
%   if is_brisk
    // A step whose sum is safely within float32's range keeps twenty bits there, and converts just once.
    f32 brisk = 0.0f;
%     for j in range(step)
    const f32 gap_{{j}} = {{ value(a, 0, j) }} - {{ value(b, 0, j) }};
    brisk = fma(gap_{{j}}, gap_{{j}}, brisk);
%     endfor
    if (brisk > 1e-30f && brisk < 1e30f) {
        total_0 += Sum(brisk);
        continue;
    }
%   endif
%   for j in range(step)
    const Sum left_{{j}} = Sum({{ value(a, 0, j) }}){{" - Sum({})".format(value(b, 0, j)) if metric == "euclidean"}};
    const Sum right_{{j}} = {{"left_{}".format(j) if metric == "euclidean" else "Sum({})".format(value(b, 0, j))}};
%     for name in sums
%       set factors = dict(total=("left", "right"), a_squares=("left", "left"), b_squares=("right", "right"))[name]
    {{name}}_{{j % 2}} = fma({{factors[0]}}_{{j}}, {{factors[1]}}_{{j}}, {{name}}_{{j % 2}});
%     endfor
%   endfor
}
%   for name in sums
const Sum {{name}} = {{name}}_0 + {{name}}_1;
%   endfor
%   if metric == "cosine"
const Sum turned = Sum(1) - total / a_squares * sqrt(a_squares / b_squares);
const bool is_parallel = total == a_squares && total == b_squares;  // not every device rounds its division
const bool has_zeros = (a_squares == {{zero}} || b_squares == {{zero}}) && !is_nan(total);
const Sum clipped = select(min(max(turned, {{zero}}), Sum(2)), turned, is_nan(turned));
const Sum sum_0_0 = select(select(clipped, {{zero}}, is_parallel && !is_nan(turned)), Sum(1), has_zeros);
%   else
const Sum sum_0_0 = {{"total / Sum(2)" if metric == "euclidean" else "-total"}};
%   endif
% endmacro
