// `anygemm export` generated this. The kernels come first, and then the host code. {{ name }}.h describes the product.
#include "{{ name }}.h"

#include <stdint.h>
#include <stdio.h>
#include <string.h>

#define COUNT(array) (sizeof(array) / sizeof(*(array)))

% for source, _ in kernels
static const char* source{{ loop.index0 }}[] = {
{{ source|c_lines }}
};

% endfor
// Writes the build options that give correctly rounded division, and the device's dot product of bytes if it has one.
static void find_options(cl_device_id device, char options[static 128]) {
    char extensions[16384] = "", version[256] = "";
    cl_device_fp_config floats = 0;
    clGetDeviceInfo(device, CL_DEVICE_EXTENSIONS, sizeof extensions, extensions, NULL);
    clGetDeviceInfo(device, CL_DEVICE_VERSION, sizeof version, version, NULL);
    clGetDeviceInfo(device, CL_DEVICE_SINGLE_FP_CONFIG, sizeof floats, &floats, NULL);
    strcpy(options, floats & CL_FP_CORRECTLY_ROUNDED_DIVIDE_SQRT ? "-w -cl-fp32-correctly-rounded-divide-sqrt" : "-w");
    if (strstr(extensions, "cl_nv_device_attribute_query")) {
        cl_uint major = 0, minor = 0;
        clGetDeviceInfo(device, 0x4000, sizeof major, &major, NULL);  // CL_DEVICE_COMPUTE_CAPABILITY_MAJOR_NV
        clGetDeviceInfo(device, 0x4001, sizeof minor, &minor, NULL);
        sprintf(options + strlen(options), " -DNVIDIA_CAPABILITY=%u", 10 * major + minor);
    }
    if (strstr(extensions, "cl_khr_integer_dot_product") && !strncmp(version, "OpenCL 3", 8)) strcat(options, " -cl-std=CL3.0");
}

static cl_int build_kernel(cl_kernel* kernel, cl_context context, cl_device_id device, const char** lines, cl_uint count, const char* entry) {
    char options[128];
    find_options(device, options);
    cl_int error;
    cl_program program = clCreateProgramWithSource(context, count, lines, NULL, &error);
    if (error) return error;
    error = clBuildProgram(program, 1, &device, options, NULL, NULL);
    if (error) {
        char log[16384] = "";
        clGetProgramBuildInfo(program, device, CL_PROGRAM_BUILD_LOG, sizeof log, log, NULL);
        fprintf(stderr, "%s\n", log);
    } else {
        *kernel = clCreateKernel(program, entry, &error);
    }
    clReleaseProgram(program);
    return error;
}

cl_int {{ name }}_build({{ name }}_kernels* built, cl_context context, cl_device_id device) {
    memset(built, 0, sizeof *built);
    cl_int error = CL_SUCCESS;
% for _, entry in kernels
    if (!error) error = build_kernel(&built->kernels[{{ loop.index0 }}], context, device, source{{ loop.index0 }}, COUNT(source{{ loop.index0 }}), "{{ entry }}");
% endfor
    if (error) {{ name }}_release(built);
    return error;
}

void {{ name }}_release({{ name }}_kernels* built) {
    for (size_t index = 0; index < COUNT(built->kernels); ++index) {
        if (built->kernels[index]) clReleaseKernel(built->kernels[index]);
        built->kernels[index] = NULL;
    }
}

typedef struct {
    size_t size;
    const void* value;
} Argument;

#define ARGUMENT(type, ...) {sizeof(type), &(type)__VA_ARGS__}

static cl_int enqueue(cl_command_queue queue, cl_kernel kernel, const Argument* arguments, cl_uint count, size_t groups, size_t threads) {
    cl_int error = CL_SUCCESS;
    for (cl_uint index = 0; index < count && !error; ++index) {
        error = clSetKernelArg(kernel, index, arguments[index].size, arguments[index].value);
    }
    const size_t all_threads = groups * threads;
    return error ? error : clEnqueueNDRangeKernel(queue, kernel, 1, NULL, &all_threads, &threads, 0, NULL, NULL);
}

cl_int {{ name }}({% for array in product.arrays %}cl_mem {{ array.name }}, {% endfor %}cl_mem workspace, const {{ name }}_kernels* built, cl_command_queue queue) {
    cl_int error = CL_SUCCESS;
% for unused in unused_buffers
    (void){{ unused }};
% endfor
% for launch, kernel, arguments in calls
    if (!error) {  // {{ launch.summary }}
        const Argument arguments[] = {
%   for parameter, (type, value) in arguments
            ARGUMENT({{ type }}, {{ value }}),  // {{ parameter }}
%   endfor
        };
        error = enqueue(queue, built->kernels[{{ kernel }}], arguments, COUNT(arguments), {{ launch.grid[0] }}, {{ launch.block[0] }});
    }
% endfor
    return error;
}
