{#
Loads and decodes quantised weights. core/encoding.py gives their layout, and defines a line, panel (16 lines), block
(128 weights of each), slab (16 weights), quad and field.

The view of the weights counts in 32-bit words. For row i of a patch, NAME_lane_i is the line's place in its panel, and
NAME_at_i is the offset of the panel's first word plus that lane. A chunk is either one weight, which is decoded as it
is loaded, or a pair of slabs, whose words stay in registers until their weights are used.
#}
% import target_file as target with context

{# Expands to the bit at which a plane of the code of weight `k` starts in its word. #}
% macro shift_in(plane)
%   set for_slab, for_quad = plane.shift_steps
(k & 8u) + (k & 1u) * 16u{{" + ((k >> 2u) & 4u)" if for_slab}}{{" + ((k >> 1u) & 3u) * {}u".format(for_quad) if for_quad}}
%- endmacro

{#
Defines two functions. NAME_shift gives the bit at which the code of weight k starts in its word. NAME_weight decodes
that weight, from the words that hold its code (or from its level, if there is a table) and its fields.
#}
% macro weight_function(view)
%   set coding = view.coding
%   set low, high = (coding.planes + [none])[:2]
inline u32 {{view.name}}_shift(u32 k) { return {{ shift_in(low) }}; }
inline f32 {{view.name}}_weight(u32 k, u32 lane, {{"f32 level" if coding.table else "u32 low"}}{{", u32 high" if high}}{% for name in coding.fields %}, u32 {{name}}_word{% endfor %}) {
%   for name, (_, dtype, _) in coding.fields.items()
%     set bits = 8 * dtype.itemsize
%     set field = "(({}_word >> (lane * {}u % 32u)) & {}u)".format(name, bits, 2 ** bits - 1)
    const f32 {{name}} = {{dict(
        float32="from_bits({}_word)".format(name), float16="decode_f16" ~ field, bfloat16="decode_bf16" ~ field,
        float8_e4m3fn="decode_e4m3" ~ field, float8_e8m0fnu="from_bits(max({} << 23u, 0x400000u))".format(field),
        uint8="f32" ~ field, int8="f32(i32({} ^ 128u) - 128)".format(field))[dtype.name]}};
%   endfor
%   if coding.is_float8
    const f32 level = decode_e4m3((low >> {{view.name}}_shift(k)) & 255u);
%   elif not coding.table
    // Convert the code without an integer-to-float instruction. It is ORed into the fraction of the float `magic`,
    // whose exponent (127 + 23 - place) gives bit `place` the value 1. Subtracting `magic` then leaves the code.
    const u32 shift = {{view.name}}_shift(k);
    const u32 place = shift % 16u;
    const u32 magic = (150u - place) << 23u;
    u32 raised = ((low >> (shift - place)) & ({{2 ** low.width - 1}}u << place)) | magic;
%     if high
    raised |= ((high >> ({{ shift_in(high) }})) & {{2 ** high.width - 1}}u) << (place + {{high.place}}u);
%     endif
    const f32 level = from_bits(raised) - (from_bits(magic) + {{"zeros" if coding.has_zeros else "f32({})".format(coding.fixed_zero)}});
%   endif
    return level * (scales{{" * block_scales" if coding.is_nested}}){{" + minima" if coding.has_minima}}{{" * block_minima" if "block_minima" in coding.fields}};
}
%- endmacro

{# Fills `levels`, the table in workgroup memory that maps a 4-bit code to its level, as for NormalFloat. #}
% macro fill_levels(view)
if (thread == 0) {
%   for level in view.levels
    levels[{{loop.index0}}] = {{level}};
%   endfor
}
barrier();
% endmacro

{# Expands to the bits of one decoded float32 weight. `words` hold its code, and then each of its fields. #}
% macro weight(view, lane, k, words)
%   set first = "levels[({} >> {}_shift(u32({}))) & 15u]".format(words[0], view.name, k) if view.coding.table else words[0]
bits_of({{view.name}}_weight(u32({{k}}), u32({{lane}}), {{([first] + words[1:])|join(", ")}}))
%- endmacro

{# Loads the chunk at row i and column j of a patch. `k` is the chunk's position along its line. #}
% macro load_codes(view, i, j, k)
%   set coding, lane = view.coding, "{}_lane_{}".format(view.name, i)
%   set block = "{}_at_{} + {} / 128 * {}".format(view.name, i, k, coding.block_bytes // 4)
%   if view.width == 1
%     set rows = []
%     for plane in coding.planes
%       set _ = rows.append("{k} % 32 / 16 * {} + {k} % 8 / 2 * {} + {place}".format(k=k, place=plane.place, *plane.word_steps))
%     endfor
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
