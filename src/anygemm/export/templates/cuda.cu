// `anygemm export` generated this. The kernels come first, and then the host code. {{ name }}.h describes the product.
#include "{{ name }}.h"

% if has_tensor_maps
#include <cuda.h>

#include <initializer_list>
% endif
#include <utility>

// The kernels are written for many shapes, so a variable or a branch may be idle for this one.
#pragma nv_diag_suppress 111, 128, 177, 186, 550

namespace {

% for source, macros in kernels
namespace kernel{{ loop.index0 }} {

{{ source }}
%   for macro in macros
#undef {{ macro }}
%   endfor
}  // namespace kernel{{ loop.index0 }}

% endfor
// `fields(x, y, ...)` has the bytes of a C struct with those members. It stands for one of a kernel's own structs.
template <size_t INDEX, class T>
struct Field { T value; };
template <class Indices, class... T>
struct Fields;
template <size_t... INDEX, class... T>
struct Fields<std::index_sequence<INDEX...>, T...> : Field<INDEX, T>... {};
template <class... T>
Fields<std::index_sequence_for<T...>, T...> fields(const T&... values) { return {{ "{{values}...}" }}; }

struct Launch {
    dim3 grid, block, cluster;
    int shared_bytes;    // of dynamic shared memory
    bool is_persistent;  // whether the kernel loops over its work, so that grid.z need only fill the GPU
    bool starts_early;   // whether the kernel may start before the one ahead of it ends
    const void* kernel = nullptr;
    int device = -1;     // the device for which `resident_z` was found
    unsigned resident_z = 0;
};

// Lets the kernel have its shared memory on a device, and finds how deep a grid that device runs at once.
cudaError_t prepare(Launch& launch, int device, const cudaLaunchConfig_t& config) {
    const auto limit = cudaFuncAttributeMaxDynamicSharedMemorySize;
    cudaFuncAttributes attributes;
    int most = 0, cores = 0, count = 0;
    cudaError_t error = cudaFuncGetAttributes(&attributes, launch.kernel);
    if (!error) error = cudaDeviceGetAttribute(&most, cudaDevAttrMaxSharedMemoryPerBlockOptin, device);
    if (!error) error = cudaFuncSetAttribute(launch.kernel, limit, most - int(attributes.sharedSizeBytes));
    if (!error) error = cudaDeviceGetAttribute(&cores, cudaDevAttrMultiProcessorCount, device);
    launch.resident_z = launch.grid.z;
    if (!error && launch.is_persistent) {
        const int cluster = launch.cluster.x * launch.cluster.y, threads = launch.block.x * launch.block.y * launch.block.z;
        error = cluster > 1 ? cudaOccupancyMaxActiveClusters(&count, launch.kernel, &config)
                            : cudaOccupancyMaxActiveBlocksPerMultiprocessor(&count, launch.kernel, threads, launch.shared_bytes);
        const unsigned layers = count * (cluster > 1 ? cluster : cores) / (launch.grid.x * launch.grid.y);
        if (layers < launch.grid.z) launch.resident_z = layers ? layers : 1;
    }
    if (!error) launch.device = device;
    return error;
}

// Queues a kernel, unless making its arguments has set `error`.
template <class... Parameters, class... Arguments>
void queue(cudaError_t& error, cudaStream_t stream, Launch& launch, void (*kernel)(Parameters...), const Arguments&... values) {
    static_assert(((sizeof(Parameters) == sizeof(Arguments)) && ...));
    void* arguments[] = {(void*)&values...};
    launch.kernel = (const void*)kernel;
    cudaLaunchAttribute attributes[2] = {};
    cudaLaunchConfig_t config = {dim3(launch.grid.x, launch.grid.y), launch.block, size_t(launch.shared_bytes), stream, attributes, 0};
    if (launch.cluster.x * launch.cluster.y > 1) {
        attributes[0].id = cudaLaunchAttributeClusterDimension;
        attributes[config.numAttrs++].val.clusterDim = {launch.cluster.x, launch.cluster.y, 1};
    }
    int device = 0;
    if (!error) error = cudaGetDevice(&device);
    if (!error && device != launch.device) error = prepare(launch, device, config);
    if (launch.starts_early) {
        attributes[config.numAttrs].id = cudaLaunchAttributeProgrammaticStreamSerialization;
        attributes[config.numAttrs++].val.programmaticStreamSerializationAllowed = 1;
    }
    config.gridDim.z = launch.resident_z;
    if (!error) error = cudaLaunchKernelExC(&config, launch.kernel, arguments);
}

% if has_tensor_maps
struct alignas(128) TensorMap { CUtensorMap map; };

// Returns a descriptor for the tensor memory accelerator (TMA), or sets `error`. The contiguous axis comes first.
TensorMap tensor_map(cudaError_t& error, const void* base, std::initializer_list<cuuint64_t> shape,
                     std::initializer_list<cuuint64_t> strides, std::initializer_list<cuuint32_t> box,
                     CUtensorMapDataType type, CUtensorMapSwizzle swizzle, CUtensorMapL2promotion promotion) {
    static const auto encode = [] {
        void* function = nullptr;
        cudaGetDriverEntryPointByVersion("cuTensorMapEncodeTiled", &function, 12000, cudaEnableDefault);
        return reinterpret_cast<decltype(&cuTensorMapEncodeTiled)>(function);
    }();
    const cuuint32_t steps[] = {1, 1, 1, 1, 1};
    CUtensorMap map = {};
    if (!encode || encode(&map, type, shape.size(), const_cast<void*>(base), shape.begin(), strides.begin(), box.begin(), steps,
                          CU_TENSOR_MAP_INTERLEAVE_NONE, swizzle, promotion, CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE)) {
        error = cudaErrorInvalidValue;
    }
    return {map};
}

% endif
}  // namespace

cudaError_t {{ name }}({{ product.arrays|map(attribute="c_parameter")|join(", ") }}, void* workspace, cudaStream_t stream) {
    if (({% for array in product.arrays %}uintptr_t({{ array.name }}){{ " | " if not loop.last }}{% endfor %}) % {{ alignment }} || uintptr_t(workspace) % 256) {
        return cudaErrorInvalidValue;
    }
    // Setting the device makes its context current in this thread, as the driver's own functions require.
    int device = 0;
    cudaError_t error = cudaGetDevice(&device);
    if (!error) error = cudaSetDevice(device);
% for launch, function, arguments in calls
    {  // {{ launch.summary }}
        static thread_local Launch launch = {
            .grid = dim3{{ launch.grid }}, .block = dim3{{ launch.block }}, .cluster = dim3{{ launch.cluster }}, .shared_bytes = {{ launch.shared_memory }},
            .is_persistent = {{ launch.persistent|lower }}, .starts_early = {{ (launch.starts_early and product.device.capability >= 90)|lower }}};
        queue(error, stream, launch, {{ function }},
%   for parameter, value in arguments
            /* {{ parameter }} */ {{ value|indent(12) }}{{ ");" if loop.last else "," }}
%   endfor
    }
% endfor
    return error;
}
