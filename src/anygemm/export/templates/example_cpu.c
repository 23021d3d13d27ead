// `anygemm export` generated this example. It runs the product, times it and checks it. Usage: ./example [THREADS]
#include "{{ name }}.h"

#include "example_data.h"
#ifdef _OPENMP
#include <omp.h>
#endif
#ifdef __linux__
#include <sys/mman.h>
#endif

// Any thread pool will do in place of OpenMP.
static void run_team(void* pool, int64_t threads, {{ name }}_member member, void* team) {
    (void)pool;
#ifdef _OPENMP
#pragma omp parallel for num_threads(threads)
#endif
    for (int64_t thread = 0; thread < threads; ++thread) member(team, thread);
}

// Returns memory that lies in huge pages if the system allows, as a large NumPy array does.
static void* allocate(size_t size) {
    const size_t huge_page = 2 << 20, whole_pages = (size + huge_page - 1) / huge_page * huge_page;
    void* memory = aligned_alloc(huge_page, whole_pages);
    if (!memory) abort();
#ifdef MADV_HUGEPAGE
    madvise(memory, whole_pages, MADV_HUGEPAGE);
#endif
    return memory;
}

static void* input(const uint8_t* pattern, size_t period, size_t size) {
    void* values = repeated(pattern, period, size);
    void* memory = memcpy(allocate(size), values, size);
    free(values);
    return memory;
}

int main(int count, char** words) {
    int threads = 1;
#ifdef _OPENMP
    threads = omp_get_max_threads();
#endif
    if (count > 1 && atoi(words[1]) > 0) threads = atoi(words[1]);
% for array in product.arrays[:-1]
    {{ array.c_parameter }} = input({{ array.name }}_pattern, sizeof {{ array.name }}_pattern, {{ NAME }}_{{ array.name|upper }}_BYTES);
% endfor
    {{ product.arrays[-1].c_parameter }} = memset(allocate({{ NAME }}_OUT_BYTES), 0xff, {{ NAME }}_OUT_BYTES);
    void* workspace = allocate({{ NAME }}_WORKSPACE_BYTES_FOR(threads));

    double seconds = 0;
    long calls = 1;
    for (; seconds < 0.1; calls *= 2) {
        const double start = now();
        for (long call = 0; call < calls; ++call) {
            if ({{ name }}_on_threads({{ product.arrays|join(", ", "name") }}, workspace, threads, run_team, NULL)) {
                puts("the system refuses AMX");
                return 1;
            }
        }
        seconds = now() - start;
    }
    return report(out, seconds / (calls / 2));
}
