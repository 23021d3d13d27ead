{# Defines gather_bytes for OpenCL and WGSL. The function packs byte `place` of each of four words into one word. #}
% macro gather()
inline u32 gather_bytes(u32 first, u32 second, u32 third, u32 fourth, u32 place) {
    const u32 shift = 8u * place;
    const u32 low = ((first >> shift) & 0xffu) | (((second >> shift) & 0xffu) << 8u);
    return low | (((third >> shift) & 0xffu) << 16u) | ((fourth >> shift) << 24u);
}
% endmacro
