{# The outline of each target's C header. #}
{{ product.heading|comment }}
//
% block building
% endblock
// Strides count elements. `out` must not overlap an input{{ ", except that it may be `c` itself" if product.case.beta }}.
#ifndef {{ NAME }}_H
#define {{ NAME }}_H

% block includes
% endblock
{{ "" }}
#ifdef __cplusplus
extern "C" {
#endif

#define {{ NAME }}_M {{ product.case.m }}
#define {{ NAME }}_N {{ product.case.n }}
#define {{ NAME }}_K {{ product.case.k }}
% for array in product.arrays
#define {{ NAME }}_{{ array.name|upper }}_BYTES ((size_t){{ array.byte_count }})
% endfor
{{ "" }}
% block declarations
% endblock
{{ "" }}
#ifdef __cplusplus
}
#endif
#endif
