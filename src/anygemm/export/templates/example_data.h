// `anygemm export` generated this. It holds the example's inputs, and the values that some of its results must have.
#include <math.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>

// Each input repeats one of these patterns of bytes.
% for array, pattern in data.patterns.items()
static const uint8_t {{ array }}_pattern[] = {
{{ pattern|numbers }}
};
% endfor

// The byte offset of a result, and the least and the greatest value that it may have, by a reference in 64 bits.
static const struct {
    size_t offset;
    double lowest, highest;
} samples[] = {
% for sample in data.samples
    {{ "{" }}{{ sample|join(", ") }}},
% endfor
};

// Returns new memory that is filled with a pattern.
static void* repeated(const uint8_t* pattern, size_t period, size_t size) {
    uint8_t* bytes = (uint8_t*)malloc(size);
    if (!bytes) abort();
    for (size_t at = 0; at < size; at += period) memcpy(bytes + at, pattern, size - at < period ? size - at : period);
    return bytes;
}

static double result_at(const void* out, size_t offset) {
    {{ product.arrays[-1].c_type }} stored;
    memcpy(&stored, (const char*)out + offset, sizeof stored);
% if data.float_format
%   set exponent_bits, fraction_bits = data.float_format
    // C has no {{ data.result }}, which has {{ exponent_bits }} bits of exponent and {{ fraction_bits }} of fraction.
    const int exponent = stored >> {{ fraction_bits }} & {{ 2 ** exponent_bits - 1 }}, fraction = stored & {{ 2 ** fraction_bits - 1 }};
    const double size = ldexp(fraction + (exponent ? {{ 2 ** fraction_bits }} : 0), (exponent ? exponent : 1) - {{ 2 ** (exponent_bits - 1) - 1 + fraction_bits }});
    return stored >> {{ exponent_bits + fraction_bits }} ? -size : size;
% else
    return (double)stored;
% endif
}

static double now(void) {
    struct timespec time;
    timespec_get(&time, TIME_UTC);
    return time.tv_sec + time.tv_nsec * 1e-9;
}

// Prints whether the result is right and, if it is, the speed. Returns the example's exit status.
static int report(const void* out, double seconds) {
    const size_t count = sizeof samples / sizeof *samples;
    for (size_t index = 0; index < count; ++index) {
        const double value = result_at(out, samples[index].offset);
        if (!(value >= samples[index].lowest && value <= samples[index].highest)) {
            printf("wrong: at byte %zu there is %g, not %g\n", samples[index].offset, value, samples[index].lowest);
            return 1;
        }
    }
    printf("passed: %zu values checked; %.3f us, %.1f GFLOP/s\n", count, seconds * 1e6, {{ product.case.flops / 1e9 }} / seconds);
    return 0;
}
