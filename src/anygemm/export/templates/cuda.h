{{ product.heading|comment }}
//
// Compile {{ name }}.cu as the Makefile does, with nvcc 12.5 or later, for {{ product.device.architecture }}.
// Strides count elements. `out` must not overlap an input{{ ", except that it may be `c` itself" if product.case.beta }}.
#ifndef {{ NAME }}_H
#define {{ NAME }}_H

#include <cuda_runtime_api.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

% include "sizes.h"
// The workspace needs no initial values, and serves one stream at a time. If its size is 0, it may be NULL.
#define {{ NAME }}_WORKSPACE_BYTES ((size_t){{ product.workspace_bytes }})

// Queues the product on a stream of the current device. It does not synchronise, and can be captured in a graph.
// The arrays must be aligned to {{ alignment }} bytes and the workspace to 256, as cudaMalloc's are. If one is not, nothing is
// queued, and the result is cudaErrorInvalidValue.
cudaError_t {{ name }}({{ product.arrays|map(attribute="c_parameter")|join(", ") }}, void* workspace, cudaStream_t stream);

#ifdef __cplusplus
}
#endif
#endif
