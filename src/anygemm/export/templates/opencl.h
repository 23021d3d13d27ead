% extends "header.h"
% block building
// Compile {{ name }}.c, and link with OpenCL 1.2 or later. Each array starts where its buffer does.
% endblock
% block includes
#ifndef CL_TARGET_OPENCL_VERSION
#define CL_TARGET_OPENCL_VERSION 120
#endif
#ifdef __APPLE__
#include <OpenCL/opencl.h>
#else
#include <CL/cl.h>
#endif
% endblock
% block declarations
// The workspace needs no initial values, and serves one queue at a time. If its size is 0, it may be NULL.
#define {{ NAME }}_WORKSPACE_BYTES ((size_t){{ product.workspace_bytes }})

// The built kernels. OpenCL lets only one thread at a time set their arguments, so each thread needs its own.
typedef struct {
    cl_kernel kernels[{{ kernels|length }}];
} {{ name }}_kernels;

// Builds the kernels for a device. If the driver refuses one, its log goes to standard error.
cl_int {{ name }}_build({{ name }}_kernels* built, cl_context context, cl_device_id device);
void {{ name }}_release({{ name }}_kernels* built);

// Enqueues the product on an in-order queue, and does not wait for it.
cl_int {{ name }}({% for array in product.arrays %}cl_mem {{ array.name }}, {% endfor %}cl_mem workspace, const {{ name }}_kernels* built, cl_command_queue queue);
% endblock
