{#
Quantised weights; problem/coding.py has the layout. Their view is of 32-bit words. `at` is the first word of a line's
panel plus the line's place in that, which is its `lane`. A chunk is one weight, which is decoded as it is loaded, or
a pair of slabs, whose words wait in registers.
#}
% import target_file as target with context

% macro weight_function(view)
%   set coding = view.coding
inline u32 {{view.name}}_shift(u32 k) { return (k & 8u) + (k & 1u) * 16u{{" + ((k >> 2u) & 4u)" if coding.bits < 8}}; }
inline f32 {{view.name}}_weight(u32 k, u32 lane, {{"f32 level" if coding.levels else "u32 low"}}{{", u32 high" if coding.bits in (5, 6)}}{% for name in coding.fields %}, u32 {{name}}_word{% endfor %}) {
%   for name, (_, dtype, _) in coding.fields.items()
%     set bits = 8 * dtype.itemsize
%     set field = "(({}_word >> (lane * {}u % 32u)) & {}u)".format(name, bits, 2 ** bits - 1)
    const f32 {{name}} = {{dict(
        float32="from_bits({}_word)".format(name), float16="decode_f16" ~ field, bfloat16="decode_bf16" ~ field,
        uint8="f32" ~ field, int8="f32(i32({} ^ 128u) - 128)".format(field))[dtype.name]}};
%   endfor
%   if not coding.levels
    // The code stays where it lies, in a float whose exponent makes that the place of the units.
    const u32 shift = {{view.name}}_shift(k);
    const u32 place = shift % 16u;
    const u32 magic = (150u - place) << 23u;
    u32 raised = ((low >> (shift - place)) & ({{255 if coding.bits == 8 else 15}}u << place)) | magic;
%     if coding.bits == 5
    raised |= ((high >> (shift + ((k >> 1u) & 3u))) & 1u) << (place + 4u);
%     elif coding.bits == 6
    raised |= ((high >> ((shift & 24u) + (k & 6u))) & 3u) << (place + 4u);
%     endif
    const f32 level = from_bits(raised) - (from_bits(magic) + {{"zeros" if coding.has_zeros else "f32({})".format(coding.fixed_zero)}});
%   endif
    return level * (scales{{" * block_scales" if coding.is_nested}}){{" + minima" if coding.has_minima}}{{" * block_minima" if "block_minima" in coding.fields}};
}
%- endmacro

{# Fills the workgroup's table of NormalFloat. #}
% macro fill_levels(view)
if (thread == 0) {
%   for level in view.levels
    levels[{{loop.index0}}] = {{level}};
%   endfor
}
barrier();
% endmacro

{# The bits of a float32, from the words that hold a weight's code and then its fields. #}
% macro weight(view, lane, k, words)
%   set first = "levels[({} >> {}_shift(u32({}))) & 15u]".format(words[0], view.name, k) if view.coding.levels else words[0]
bits_of({{view.name}}_weight(u32({{k}}), u32({{lane}}), {{([first] + words[1:])|join(", ")}}))
%- endmacro

{# Loads the chunk at (i, j) of a patch. #}
% macro load_codes(view, i, j, k)
%   set coding, lane = view.coding, "{}_lane_{}".format(view.name, i)
%   set block = "{}_at_{} + {} / 128 * {}".format(view.name, i, k, coding.block_bytes // 4)
%   if view.width == 1
%     set rows = ["{} % 8 / 2".format(k) ~ (" + {} % 32 / 16 * 4".format(k) if coding.bits == 8 else "")]
%     set rows = rows + {5: [4], 6: ["4 + {} % 32 / 16".format(k)]}.get(coding.bits, [])
%   else
%     set rows = range(coding.bits)
%   endif
%   set words = []
%   for row in rows
%     set _ = words.append(target.load(view, "{} + ({} % 128 / 32 * {} + {}) * 16".format(block, k, coding.bits, row))|trim)
%   endfor
%   for offset, dtype, span in coding.fields.values()
%     for first in range(0, view.width, span)
%       set item = "({} % 128 + {}) / {} * 16 + {}".format(k, first, span, lane)
%       set _ = words.append(target.load(view, "{} - {} + {} + ({}) / {}".format(block, lane, offset // 4, item, 4 // dtype.itemsize))|trim)
%     endfor
%   endfor
%   if view.width == 1
{{view.name}}_{{i}}_{{j}} = {{ weight(view, lane, k, words) }};
%   else
%     for word in words
{{view.chunk_names(i, j)[loop.index0]}} = {{word}};
%     endfor
%   endif
% endmacro
