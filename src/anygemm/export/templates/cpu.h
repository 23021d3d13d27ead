% extends "header.h"
% block building
// Link with {{ name }}.o, which needs only the C library.
% if isa.features
// The CPU must have {{ isa.features|join(", ") }}.
% endif
% endblock
% block includes
#include <stddef.h>
#include <stdint.h>
% endblock
% block declarations
// The workspace needs no alignment and no initial values, and serves one call at a time. Only the parts that this
// product needs are ever touched. Large products run quickest if it lies in huge pages.
#define {{ NAME }}_WORKSPACE_BYTES_FOR(threads) ({{ fixed_bytes }} + (size_t)(threads) * {{ thread_bytes }})
#define {{ NAME }}_WORKSPACE_BYTES {{ NAME }}_WORKSPACE_BYTES_FOR(1)

// The product has enough work for this many threads. Any more are left idle.
#define {{ NAME }}_USEFUL_THREADS {{ most_threads }}

% set arrays = product.arrays|map(attribute="c_parameter")|join(", ")
% set returns = "It returns 0, or -1 if the system refuses AMX." if isa.has("amx-tile") else "It returns 0."
// Computes the product on the calling thread. {{ returns }}
int {{ name }}({{ arrays }}, void* workspace);

// One thread's share of a launch. It runs tasks until none is left.
typedef void (*{{ name }}_member)(void* team, int64_t thread);

// Your function that calls `member(team, thread)` once for each `thread` from 0 to `threads - 1`, and returns when all
// those calls have. They may run at the same time or in any order, as none waits for another.
typedef void (*{{ name }}_run_team)(void* pool, int64_t threads, {{ name }}_member member, void* team);

// Computes the product on up to `threads` of your own threads, with the same bits for any number of them. `pool` is
// passed on to `run_team`. The workspace needs {{ NAME }}_WORKSPACE_BYTES_FOR(threads). It returns what {{ name }} does.
int {{ name }}_on_threads({{ arrays }}, void* workspace,
    int64_t threads, {{ name }}_run_team run_team, void* pool);
% endblock
