% extends "header.h"
% block building
// Compile {{ name }}.cu as the Makefile does, with nvcc 12.5 or later, for {{ product.device.architecture }}.
% endblock
% block includes
#include <cuda_runtime_api.h>
#include <stdint.h>
% endblock
% block declarations
// The workspace needs no initial values, and serves one stream at a time. If its size is 0, it may be NULL.
#define {{ NAME }}_WORKSPACE_BYTES ((size_t){{ product.workspace_bytes }})

// Queues the product on a stream of the current device. It does not synchronise, and can be captured in a graph.
// The arrays must be aligned to {{ alignment }} bytes and the workspace to 256, as cudaMalloc's are. If one is not, nothing is
// queued, and the result is cudaErrorInvalidValue.
cudaError_t {{ name }}({{ product.arrays|map(attribute="c_parameter")|join(", ") }}, void* workspace, cudaStream_t stream);
% endblock
