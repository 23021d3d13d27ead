// `anygemm export` generated this example. It runs the product, times it and checks it.
#include "{{ name }}.h"

#include "example_data.h"

static void require(cudaError_t error) {
    if (error) {
        printf("CUDA failed: %s\n", cudaGetErrorString(error));
        exit(1);
    }
}

static void* allocate(size_t size) {
    void* memory = nullptr;
    require(cudaMalloc(&memory, size));
    return memory;
}

static void* input(const uint8_t* pattern, size_t period, size_t size) {
    void *values = repeated(pattern, period, size), *memory = allocate(size);
    require(cudaMemcpy(memory, values, size, cudaMemcpyHostToDevice));
    free(values);
    return memory;
}

int main() {
% for array in product.arrays[:-1]
    auto {{ array.name }} = (const {{ array.c_type }}*)input({{ array.name }}_pattern, sizeof {{ array.name }}_pattern, {{ NAME }}_{{ array.name|upper }}_BYTES);
% endfor
    auto out = ({{ product.arrays[-1].c_type }}*)allocate({{ NAME }}_OUT_BYTES);
    void* workspace = allocate({{ NAME }}_WORKSPACE_BYTES);
    require(cudaMemset(out, 0xff, {{ NAME }}_OUT_BYTES));
    cudaStream_t stream;
    require(cudaStreamCreate(&stream));

    double seconds = 0;
    long calls = 1;
    for (; seconds < 0.1 || calls < 4; calls *= 2) {  // the first call also loads the kernels
        const double start = now();
        for (long call = 0; call < calls; ++call) require({{ name }}({{ product.arrays|join(", ", "name") }}, workspace, stream));
        require(cudaStreamSynchronize(stream));
        seconds = now() - start;
    }

    void* result = malloc({{ NAME }}_OUT_BYTES);
    require(cudaMemcpy(result, out, {{ NAME }}_OUT_BYTES, cudaMemcpyDeviceToHost));
    return report(result, seconds / (calls / 2));
}
