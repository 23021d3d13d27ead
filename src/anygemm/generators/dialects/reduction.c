{#
The functions that build the record of one segment of a reduced row. core/reduction.py defines records, keys and tags.

    first word  = fold_first  over key_of(value, place in the segment)
    second word = fold_second over second_term(key, first word, tag)

T is the type of the values and of the first word, and S is the type of the tags and of the second word.
#}
% set op = reduction.op
inline {{T}} key_of({{T}} value, i32 place) {
% if op == "least_two"
    const f32 lowest = -{{largest_key}};
%   if is_cuda
    u32 key;  // lop3 with table 0xea is (a & b) | c, for which the compiler would use two instructions
    asm("lop3.b32 %0, %1, %2, %3, 0xea;" : "=r"(key) : "r"(bits_of(fmaxf(value, lowest))), "r"(-{{reduction.width}}), "r"(place));
    return from_bits(key);
%   else
    const f32 finite = select(value, lowest, is_nan(value) || value < lowest);
    return from_bits((bits_of(finite) & {{2 ** 32 - reduction.width}}u) | u32(place));
%   endif
% else
    return value;
% endif
}
inline {{T}} fold_first({{T}} a, {{T}} b) { return {{folded}}; }
% if reduction.words == 2
inline {{S}} second_term({{T}} key, {{T}} first, {{S}} tag) {
%   if op == "least_two"
    return select(key, {{largest_key}}, bits_of(key) == bits_of(first));
%   elif op == "logsumexp"
    const {{T}} shift = select({{T}}(0), first, fabs(first) <= {{largest}});
    return tag * {{"quick_exp" if is_cuda and T == "f32" else "exp"}}(key - shift);
%   else
    return select({{S}}({{no_column}}), tag, key == first{{" || is_nan(key)" if T[0] == "f"}});
%   endif
}
inline {{S}} fold_second({{S}} a, {{S}} b) { return {{"a + b" if op == "logsumexp" else "min(a, b)"}}; }
% endif
