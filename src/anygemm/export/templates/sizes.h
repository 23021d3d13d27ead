#define {{ NAME }}_M {{ product.case.m }}
#define {{ NAME }}_N {{ product.case.n }}
#define {{ NAME }}_K {{ product.case.k }}
% for array in product.arrays
#define {{ NAME }}_{{ array.name|upper }}_BYTES ((size_t){{ array.byte_count }})
% endfor


