// `anygemm export` generated this example. It runs the product on the first GPU, or else on the first device of any
// kind, times it and checks it.
#include "{{ name }}.h"

#include "example_data.h"

static void require(cl_int error) {
    if (error) {
        printf("OpenCL failed with error %d\n", error);
        exit(1);
    }
}

static cl_device_id first_device(cl_device_type type) {
    cl_platform_id platforms[16];
    cl_uint count = 0;
    require(clGetPlatformIDs(16, platforms, &count));
    cl_device_id device = NULL;
    for (cl_uint index = 0; index < count && index < 16; ++index) {
        if (!clGetDeviceIDs(platforms[index], type, 1, &device, NULL)) return device;
    }
    return NULL;
}

// Returns a buffer that is filled with a pattern, or NULL if its size is 0.
static cl_mem filled_buffer(cl_context context, const uint8_t* pattern, size_t period, size_t size) {
    if (!size) return NULL;
    cl_int error;
    void* values = repeated(pattern, period, size);
    cl_mem buffer = clCreateBuffer(context, CL_MEM_COPY_HOST_PTR, size, values, &error);
    require(error);
    free(values);
    return buffer;
}

int main(void) {
    cl_device_id device = first_device(CL_DEVICE_TYPE_GPU);
    if (!device) device = first_device(CL_DEVICE_TYPE_ALL);
    cl_int error;
    cl_context context = clCreateContext(NULL, 1, &device, NULL, NULL, &error);
    require(error);
    cl_command_queue queue = clCreateCommandQueue(context, device, 0, &error);
    require(error);
    {{ name }}_kernels built;
    require({{ name }}_build(&built, context, device));

    const uint8_t poison = 0xff;
% for array in product.arrays[:-1]
    cl_mem {{ array.name }} = filled_buffer(context, {{ array.name }}_pattern, sizeof {{ array.name }}_pattern, {{ NAME }}_{{ array.name|upper }}_BYTES);
% endfor
    cl_mem out = filled_buffer(context, &poison, 1, {{ NAME }}_OUT_BYTES);
    cl_mem workspace = filled_buffer(context, &poison, 1, {{ NAME }}_WORKSPACE_BYTES);

    double seconds = 0;
    long calls = 1;
    for (; seconds < 0.1 || calls < 4; calls *= 2) {  // a driver may finish compiling in the first call
        const double start = now();
        for (long call = 0; call < calls; ++call) require({{ name }}({{ product.arrays|join(", ", "name") }}, workspace, &built, queue));
        require(clFinish(queue));
        seconds = now() - start;
    }

    void* result = malloc({{ NAME }}_OUT_BYTES);
    require(clEnqueueReadBuffer(queue, out, CL_TRUE, 0, {{ NAME }}_OUT_BYTES, result, 0, NULL, NULL));
    {{ name }}_release(&built);
    return report(result, seconds / (calls / 2));
}
