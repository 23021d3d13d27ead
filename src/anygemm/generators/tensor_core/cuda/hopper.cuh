// Wrappers for Hopper's PTX instructions: clusters, mbarriers, TMA copies and wgmma. Addresses in shared memory are
// u32. A box is the rectangle of a matrix that one TMA instruction copies.

struct alignas(128) TensorMap {
    char opaque[128];
};

// Returns true in one lane of a converged warp, always the same one.
DEVICE bool is_leader() {
    u32 elected;
    asm volatile("{ .reg .pred p; elect.sync _|p, 0xffffffff; selp.u32 %0, 1, 0, p; }" : "=r"(elected));
    return elected;
}

// Returns the address of the same place in the shared memory of the cluster's block `rank`.
DEVICE u32 in_block(int rank, u32 address) {
    asm("mapa.shared::cluster.u32 %0, %0, %1;" : "+r"(address) : "r"(rank));
    return address;
}

DEVICE void arrive_at_cluster() { asm volatile("barrier.cluster.arrive.relaxed;" ::: "memory"); }
DEVICE void wait_for_cluster() { asm volatile("barrier.cluster.wait;" ::: "memory"); }
DEVICE void meet_cluster() { arrive_at_cluster(), wait_for_cluster(); }

// Stores four words in another block's shared memory, and counts their bytes on an mbarrier in that block.
DEVICE void post(u32 target, const void* four, u32 barrier) {
    const u32* words = (const u32*)four;
    asm volatile("st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.v4.b32 [%0], {%1, %2, %3, %4}, [%5];"
                 ::"r"(target), "r"(words[0]), "r"(words[1]), "r"(words[2]), "r"(words[3]), "r"(barrier) : "memory");
}

// Two warpgroups take turns: `group` waits in await_turn until the other calls give_turn(group). They use the named
// barriers 1 and 2, for their 256 threads.
DEVICE void await_turn(int group) {
    if (group) asm volatile("bar.sync 2, 256;" ::: "memory");
    else asm volatile("bar.sync 1, 256;" ::: "memory");
}

DEVICE void give_turn(int group) {
    if (group) asm volatile("bar.arrive 2, 256;" ::: "memory");
    else asm volatile("bar.arrive 1, 256;" ::: "memory");
}

// Synchronises one warpgroup's 128 threads, on a named barrier from 3 up.
DEVICE void meet_warpgroup(int group) { asm volatile("bar.sync %0, 128;" ::"r"(3 + group) : "memory"); }

DEVICE void barrier_init(u32 barrier, int arrivals) {
    asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(barrier), "r"(arrivals) : "memory");
}

// Makes the mbarriers that this thread has initialised visible to the cluster.
DEVICE void publish_barriers() { asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory"); }

DEVICE void barrier_arrive(u32 barrier_in_cluster) {
    asm volatile("mbarrier.arrive.shared::cluster.b64 _, [%0];" ::"r"(barrier_in_cluster) : "memory");
}

// Arrives on an mbarrier, and makes its current phase wait for `bytes` more of asynchronous copies as well.
DEVICE void barrier_expect(u32 barrier, int bytes) {
    asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(barrier), "r"(bytes) : "memory");
}

// Waits until the barrier's phase of this parity is over.
DEVICE void barrier_wait(u32 barrier, int parity) {
    asm volatile("{ .reg .pred over;\n"
                 "AGAIN: mbarrier.try_wait.parity.shared::cta.b64 over, [%0], %1;\n"
                 "@!over bra AGAIN; }" ::"r"(barrier), "r"(parity) : "memory");
}

DEVICE void prefetch_map(const TensorMap& map) { asm volatile("prefetch.tensormap [%0];" ::"l"(&map)); }

DEVICE void load_box(u32 target, const TensorMap& map, int4 at, u32 barrier) {
    asm volatile("cp.async.bulk.tensor.4d.shared::cluster.global.mbarrier::complete_tx::bytes"
                 " [%0], [%1, {%2, %3, %4, %5}], [%6];"
                 ::"r"(target), "l"(&map), "r"(at.x), "r"(at.y), "r"(at.z), "r"(at.w), "r"(barrier) : "memory");
}

// Loads a box that nothing else reads, and tells L2 to evict it first. Any cache policy slows the loading of a box that
// several blocks read.
DEVICE void stream_box(u32 target, const TensorMap& map, int4 at, u32 barrier) {
    u64 policy;
    asm("createpolicy.fractional.L2::evict_first.b64 %0;" : "=l"(policy));
    asm volatile("cp.async.bulk.tensor.4d.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint"
                 " [%0], [%1, {%2, %3, %4, %5}], [%6], %7;"
                 ::"r"(target), "l"(&map), "r"(at.x), "r"(at.y), "r"(at.z), "r"(at.w), "r"(barrier), "l"(policy)
                 : "memory");
}

// Loads a box into every block in the mask, and counts its bytes on each of those blocks' own mbarrier.
DEVICE void multicast_box(u32 target, const TensorMap& map, int4 at, u32 barrier, u16 mask) {
    asm volatile("cp.async.bulk.tensor.4d.shared::cluster.global.mbarrier::complete_tx::bytes.multicast::cluster"
                 " [%0], [%1, {%2, %3, %4, %5}], [%6], %7;"
                 ::"r"(target), "l"(&map), "r"(at.x), "r"(at.y), "r"(at.z), "r"(at.w), "r"(barrier), "h"(mask)
                 : "memory");
}

// If `is_wanted`, starts to copy 16 bytes to shared memory without TMA. Unless the source `exists`, it writes zeros.
DEVICE void copy_chunk(u32 target, const char* source, bool exists, bool is_wanted) {
    asm volatile("{ .reg .pred wanted, absent; setp.ne.b32 wanted, %3, 0; setp.eq.b32 absent, %2, 0;\n"
                 "@wanted cp.async.cg.shared.global [%0], [%1], 16, absent; }"
                 ::"r"(target), "l"(source), "r"(int(exists)), "r"(int(is_wanted)));
}

// Arrives on an mbarrier once this thread's chunks have landed.
DEVICE void arrive_after_chunks(u32 barrier) {
    asm volatile("cp.async.mbarrier.arrive.noinc.shared::cta.b64 [%0];" ::"r"(barrier) : "memory");
}

DEVICE void store_box(const TensorMap& map, int4 at, u32 source) {
    asm volatile("cp.async.bulk.tensor.4d.global.shared::cta.bulk_group [%0, {%1, %2, %3, %4}], [%5];"
                 ::"l"(&map), "r"(at.x), "r"(at.y), "r"(at.z), "r"(at.w), "r"(source) : "memory");
}

DEVICE void commit_stores() { asm volatile("cp.async.bulk.commit_group;" ::: "memory"); }

// Waits until all but the newest PENDING stores of this thread have read their source.
template <int PENDING>
DEVICE void wait_for_stores() {
    asm volatile("cp.async.bulk.wait_group.read %0;" ::"n"(PENDING) : "memory");
}

// Makes this thread's writes to shared memory visible to TMA.
DEVICE void publish_shared() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }

// Stores COUNT (two or four) 8 x 8 matrices of 16-bit elements to shared memory.
template <bool TRANSPOSED, int COUNT>
DEVICE void store_matrices(u32 address, const u32* pairs) {
#define STORE_MATRICES(form, registers)                                                                       \
    asm volatile("stmatrix.sync.aligned.m8n8." form ".shared.b16 [%0], {" registers "};"                      \
                 ::"r"(address), "r"(pairs[0]), "r"(pairs[1]), "r"(pairs[COUNT - 2]), "r"(pairs[COUNT - 1]) : "memory")
    if constexpr (COUNT == 4 && TRANSPOSED) STORE_MATRICES("x4.trans", "%1, %2, %3, %4");
    else if constexpr (COUNT == 4) STORE_MATRICES("x4", "%1, %2, %3, %4");
    else if constexpr (TRANSPOSED) STORE_MATRICES("x2.trans", "%1, %2");
    else STORE_MATRICES("x2", "%1, %2");
}

DEVICE void begin_products() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }

DEVICE void commit_products() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }

template <int PENDING>
DEVICE void wait_for_products() {
    asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(PENDING) : "memory");
}

// Tells the compiler that a value may change here, at no cost in instructions. wgmma writes its registers
// asynchronously, so this is what keeps a use of them from being moved across a wait.
DEVICE void pin(f32& value) { asm volatile("" : "+f"(value)::"memory"); }
DEVICE void pin(u32& value) { asm volatile("" : "+r"(value)::"memory"); }
DEVICE void pin(i32& value) { asm volatile("" : "+r"(value)::"memory"); }

template <class T, int COUNT>
DEVICE void pin(T (&values)[COUNT]) {
#pragma unroll
    for (int i = 0; i < COUNT; ++i) pin(values[i]);
}
