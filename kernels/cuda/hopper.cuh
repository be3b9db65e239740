// Hopper's asynchronous instructions: barriers in shared memory, the tensor copy engine, and warpgroup products.
#pragma once
#include "fragments.cuh"

// The value of lane 0. The compiler then knows that the warp agrees on it, and keeps it out of the threads' registers.
INLINE int uniform(int value) { return __shfl_sync(WARP, value, 0); }

struct Barrier {
    uint32_t address;

    INLINE void init(int arrivals) const {
        asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(address), "r"(arrivals) : "memory");
    }

    INLINE void arrive() const { asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(address) : "memory"); }

    // One arrival for the whole warp, once all its threads have come this far.
    INLINE void arrive_as_warp() const {
        __syncwarp();
        if (threadIdx.x % 32 == 0) arrive();
    }

    // Arrives at the barrier that has this place in the cluster's block `rank`.
    INLINE void arrive_in_block(int rank) const {
        asm volatile("{ .reg .b32 there; mapa.shared::cluster.u32 there, %0, %1;"
                     " mbarrier.arrive.shared::cluster.b64 _, [there]; }" ::"r"(address), "r"(rank) : "memory");
    }

    // Arrives, and holds the phase open until copies have delivered `bytes`.
    INLINE void expect(int bytes) const {
        asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(address), "r"(bytes) : "memory");
    }

    // Until the phase of this parity is over. On a new barrier, parity 1 counts as over.
    INLINE void wait(int parity) const {
        asm volatile(
            "{ .reg .pred over;\n"
            "again: mbarrier.try_wait.parity.shared::cta.b64 over, [%0], %1;\n"
            "@!over bra again; }" ::"r"(address), "r"(parity) : "memory");
    }
};

// The position in a ring of stages, and the parity of the lap.
template <int STAGES>
struct Slot {
    int stage = 0, lap = 0;

    INLINE void advance() {
        if (++stage == STAGES) stage = 0, lap ^= 1;
    }
};

// A `CUtensorMap` of three axes, which copies boxes of 64 columns. It gives zeros past its ends.
struct __align__(128) TensorMap {
    char opaque[128];
};

INLINE void copy_box(uint32_t to, const TensorMap& map, int column, int second, int third, Barrier done) {
    asm volatile("cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes"
                 " [%0], [%1, {%2, %3, %4}], [%5];"
                 ::"r"(to), "l"(&map), "r"(column), "r"(second), "r"(third), "r"(done.address) : "memory");
}

INLINE void copy_bytes(uint32_t to, const void* from, int bytes, Barrier done) {
    asm volatile("cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1], %2, [%3];"
                 ::"r"(to), "l"(from), "r"(bytes), "r"(done.address) : "memory");
}

// To the same place in both blocks of a cluster of two, each of which has its own barrier `done` told.
INLINE void copy_bytes_to_pair(uint32_t to, const void* from, int bytes, Barrier done) {
    asm volatile("cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes.multicast::cluster"
                 " [%0], [%1], %2, [%3], %4;"
                 ::"r"(to), "l"(from), "r"(bytes), "r"(done.address), "h"(uint16_t(3)) : "memory");
}

// Starts to write a box, or to `add` it to what is there. What lies past the map's ends is left out.
INLINE void store_box(const TensorMap& map, int column, int second, int third, uint32_t from, bool add) {
#define BOX " [%0, {%1, %2, %3}], [%4];" ::"l"(&map), "r"(column), "r"(second), "r"(third), "r"(from) : "memory"
    if (add) asm volatile("cp.reduce.async.bulk.tensor.3d.global.shared::cta.add.tile.bulk_group" BOX);
    else asm volatile("cp.async.bulk.tensor.3d.global.shared::cta.tile.bulk_group" BOX);
#undef BOX
    asm volatile("cp.async.bulk.commit_group;" ::: "memory");
}

// Until no more than the thread's last PENDING boxes are still being read.
template <int PENDING>
INLINE void await_stores_read() {
    asm volatile("cp.async.bulk.wait_group.read %0;" ::"n"(PENDING) : "memory");
}

INLINE void await_cluster() { asm volatile("barrier.cluster.arrive; barrier.cluster.wait;" ::: "memory"); }

// Describes part of a swizzled tile to `wgmma`: the address, the bytes between panels and the bytes between groups of 8
// rows, all in units of 16, and the kind of swizzle. Columns within a panel are reached by adding to the address.
template <int ROWS>
INLINE uint64_t describe(Swizzled<ROWS> tile, int row, int column) {
    const uint32_t offset = column / 64 * tile.PANEL_BYTES + row * 128 + column % 64 * 2;
    const uint32_t low = (tile.address >> 4) + (offset >> 4) + (tile.PANEL_BYTES >> 4 << 16);
    return low | uint64_t(1024 >> 4 | 1 << 30) << 32;
}

#define REGISTERS_8(kind, i)                                                                                    \
    kind(d[i]), kind(d[i + 1]), kind(d[i + 2]), kind(d[i + 3]), kind(d[i + 4]), kind(d[i + 5]), kind(d[i + 6]), \
        kind(d[i + 7])
#define REGISTERS_16(kind, i) REGISTERS_8(kind, i), REGISTERS_8(kind, i + 8)
#define REGISTERS_32(kind, i) REGISTERS_16(kind, i), REGISTERS_16(kind, i + 16)
#define REGISTERS_64(kind, i) REGISTERS_32(kind, i), REGISTERS_32(kind, i + 32)
#define NAMES_16 \
    "%0, %1, %2, %3, %4, %5, %6, %7, %8, %9, %10, %11, %12, %13, %14, %15"
#define NAMES_32 NAMES_16 \
    ", %16, %17, %18, %19, %20, %21, %22, %23, %24, %25, %26, %27, %28, %29, %30, %31"
#define NAMES_64 NAMES_32 \
    ", %32, %33, %34, %35, %36, %37, %38, %39, %40, %41, %42, %43, %44, %45, %46, %47" \
    ", %48, %49, %50, %51, %52, %53, %54, %55, %56, %57, %58, %59, %60, %61, %62, %63"
#define NAMES_128 NAMES_64 \
    ", %64, %65, %66, %67, %68, %69, %70, %71, %72, %73, %74, %75, %76, %77, %78, %79" \
    ", %80, %81, %82, %83, %84, %85, %86, %87, %88, %89, %90, %91, %92, %93, %94, %95" \
    ", %96, %97, %98, %99, %100, %101, %102, %103, %104, %105, %106, %107, %108, %109, %110, %111" \
    ", %112, %113, %114, %115, %116, %117, %118, %119, %120, %121, %122, %123, %124, %125, %126, %127"
// What follows the result, given the numbers of the operands after its own.
#define FROM_REGISTERS(a0, a1, a2, a3, b, add, down) \
    "{%" #a0 ", %" #a1 ", %" #a2 ", %" #a3 "}, %" #b ", %" #add ", 1, 1, %" #down ";"
#define FROM_MEMORY(a, b, add, a_down, down, ...) "%" #a ", %" #b ", %" #add ", 1, 1, %" #a_down ", %" #down ";"
#define WGMMA_OF(N, names) "wgmma.mma_async.sync.aligned.m64n" #N "k16.f32." HALF "." HALF " {" names "}, "
// Overwriting declares the result as output only, so that what its registers held before counts as dead.
#define WGMMA_AS(kind, FROM, ...)                                                                                    \
    if constexpr (COUNT == 16)                                                                                       \
        asm volatile(WGMMA_OF(32, NAMES_16) FROM(16, 17, 18, 19, 20, 21, 22) : REGISTERS_16(kind, 0) : __VA_ARGS__); \
    else if constexpr (COUNT == 32)                                                                                  \
        asm volatile(WGMMA_OF(64, NAMES_32) FROM(32, 33, 34, 35, 36, 37, 38) : REGISTERS_32(kind, 0) : __VA_ARGS__); \
    else if constexpr (COUNT == 64)                                                                                  \
        asm volatile(WGMMA_OF(128, NAMES_64) FROM(64, 65, 66, 67, 68, 69, 70) : REGISTERS_64(kind, 0) : __VA_ARGS__); \
    else                                                                                                             \
        asm volatile(WGMMA_OF(256, NAMES_128) FROM(128, 129, 130, 131, 132, 133, 134)                                \
                     : REGISTERS_64(kind, 0), REGISTERS_64(kind, 64)                                                 \
                     : __VA_ARGS__)
#define WGMMA(...) if constexpr (ADD) { WGMMA_AS("+f", __VA_ARGS__); } else { WGMMA_AS("=f", __VA_ARGS__); }

// d (+)= a times b, over 16 terms. Those run along b's rows in memory, or down its columns if DOWN.
template <bool ADD, bool DOWN, int COUNT>
INLINE void wgmma(float (&d)[COUNT], const uint32_t* a, uint64_t b) {
    WGMMA(FROM_REGISTERS, "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b), "n"(int(ADD)), "n"(int(DOWN)))
}

template <bool ADD, bool DOWN, bool A_DOWN = false, int COUNT>
INLINE void wgmma(float (&d)[COUNT], uint64_t a, uint64_t b) {
    WGMMA(FROM_MEMORY, "l"(a), "l"(b), "n"(int(ADD)), "n"(int(A_DOWN)), "n"(int(DOWN)))
}

// Keeps the compiler from moving arithmetic on these registers across the instructions on either side.
template <int COUNT>
INLINE void pin(float (&values)[COUNT]) {
    UNROLL for (int i = 0; i < COUNT; ++i) asm volatile("" : "+f"(values[i])::"memory");
}

template <int COUNT>
INLINE void pin(uint32_t (&values)[COUNT]) {
    UNROLL for (int i = 0; i < COUNT; ++i) asm volatile("" : "+r"(values[i])::"memory");
}

INLINE void begin_products() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
INLINE void commit_products() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }

// Waits until no more than the last PENDING products are in flight. `results` are those that are then ready.
template <int PENDING, typename... Results>
INLINE void await_products(Results&... results) {
    asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(PENDING) : "memory");
    (pin(results), ...);
}

// A warpgroup's 64 rows of a held tile of D columns, as a left operand. The first COPIED columns are copied to registers,
// and the others are left in shared memory.
template <int D, int COPIED>
struct Held {
    uint32_t pairs[COPIED ? COPIED / 4 : 4];
    uint64_t first;
    int panel;

    template <int ROWS>
    INLINE Held(Swizzled<ROWS> tile, int warp_row)
        : first(describe(tile, warp_row / 64 * 64, 0)), panel(tile.PANEL_BYTES >> 4) {
        if (COPIED) tile.load(pairs, warp_row);
    }

    // s (+)= columns 16k to 16k + 15 times b.
    template <bool ADD, int COUNT>
    INLINE void times(float (&s)[COUNT], int k, uint64_t b) const {
        if (16 * k < COPIED) wgmma<ADD, false>(s, pairs + 4 * k, b);
        else wgmma<ADD, false>(s, first + k / 4 * panel + k % 4 * 2, b);
    }
};

// Starts one product: s = the held rows times the tile, transposed.
template <int N, int D, int COPIED>
INLINE void score(float (&s)[N / 2], const Held<D, COPIED>& held, Swizzled<N> tile) {
    begin_products();
    held.template times<false>(s, 0, describe(tile, 0, 0));
    UNROLL for (int k = 1; k < D / 16; ++k) held.template times<true>(s, k, describe(tile, 0, 16 * k));
    commit_products();
}

// Starts one product: sums += weights times the tile.
template <int N, int COUNT>
INLINE void accumulate(float (&sums)[COUNT], uint32_t (&weights)[N / 4], Swizzled<N> tile) {
    pin(sums);
    pin(weights);
    begin_products();
    UNROLL for (int k = 0; k < N / 16; ++k) wgmma<true, true>(sums, weights + 4 * k, describe(tile, 16 * k, 0));
    commit_products();
}
