{#
Quantised weights, one at a time; problem/coding.py has the layout. Their view is of 32-bit words. `at` is the first
word of a line's panel plus the line's place in that, which is its `lane`.
#}
% import target_file as target with context

% macro weight_function(view)
%   set coding = view.coding
%   if coding.is_normal
inline f32 normal_level(u32 code) {
%     for pair in view.levels|batch(2)
    const f32 level_1_{{loop.index0}} = select({{pair[0]}}, {{pair[1]}}, (code & 1u) != 0u);
%     endfor
%     for bit in (2, 4, 8)
%       for number in range(8 // bit)
    const f32 level_{{bit}}_{{number}} = select(level_{{bit // 2}}_{{2 * number}}, level_{{bit // 2}}_{{2 * number + 1}}, (code & {{bit}}u) != 0u);
%       endfor
%     endfor
    return level_8_0;
}
%   endif
inline f32 {{view.name}}_weight(u32 k, u32 lane, u32 low{{", u32 high" if coding.bits in (5, 6)}}{% for name in coding.fields %}, u32 {{name}}_word{% endfor %}) {
    const u32 byte_shift = (k & 8u) + (k & 1u) * 16u;
%   if coding.bits == 8
    const u32 code = (low >> byte_shift) & 255u;
%   else
    const u32 code = ((low >> (byte_shift + ((k >> 2u) & 4u))) & 15u)
%-    if coding.bits == 5
 | (((high >> (byte_shift + ((k >> 2u) & 4u) + ((k >> 1u) & 3u))) & 1u) << 4u)
%-    elif coding.bits == 6
 | (((high >> (byte_shift + (k & 6u))) & 3u) << 4u)
%-    endif
;
%   endif
%   for name, (_, dtype, _) in coding.fields.items()
%     set bits = 8 * dtype.itemsize
%     set field = "(({}_word >> (lane * {}u % 32u)) & {}u)".format(name, bits, 2 ** bits - 1)
    const f32 {{name}} = {{dict(
        float32="from_bits({}_word)".format(name), float16="decode_f16" ~ field, bfloat16="decode_bf16" ~ field,
        uint8="f32" ~ field, int8="f32(i32({} ^ 128u) - 128)".format(field))[dtype.name]}};
%   endfor
    const f32 level = {{"normal_level(code)" if coding.is_normal else "f32(code)"}} - {{"zeros" if coding.has_zeros else "f32({})".format(coding.fixed_zero)}};
    return level * (scales{{" * block_scales" if coding.is_nested}}){{" + minima" if coding.has_minima}}{{" * block_minima" if "block_minima" in coding.fields}};
}
%- endmacro

{# The bits of a float32. #}
% macro weight(view, at, lane, k)
%   set coding, block = view.coding, "{} + {} / 128 * {}".format(at, k, view.coding.block_bytes // 4)
%   set pair = "{} + {} % 128 / 32 * {}".format(block, k, 16 * coding.bits)
%   set words = ["{} + {} % 8 / 2 * 16".format(pair, k) ~ (" + {} % 32 / 16 * 64".format(k) if coding.bits == 8 else "")]
%   set _ = words.extend({5: [pair ~ " + 64"], 6: ["{} + 64 + {} % 32 / 16 * 16".format(pair, k)]}.get(coding.bits, []))
%   for offset, dtype, span in coding.fields.values()
%     set _ = words.append("{0} - {1} + {2} + ({3} % 128 / {4} * 16 + {1}) / {5}".format(block, lane, offset // 4, k, span, 4 // dtype.itemsize))
%   endfor
bits_of({{view.name}}_weight(u32({{k}}), u32({{lane}}){% for word in words %}, {{ target.load(view, word)|trim }}{% endfor %}))
%- endmacro
