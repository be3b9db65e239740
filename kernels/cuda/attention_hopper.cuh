// Hopper's asynchronous instructions: barriers in shared memory, the tensor copy engine, and warpgroup products.
#pragma once
#include "attention_fragments.cuh"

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

// A `CUtensorMap` of (column, head, token) that copies 64 columns of 64 tokens. It gives zeros past its ends.
struct __align__(128) TensorMap {
    char opaque[128];
};

template <int D, int ROWS>
INLINE void copy_tile(Swizzled<ROWS> to, const TensorMap& map, int head, int token, Barrier done) {
    UNROLL for (int column = 0; column < D; column += 64) UNROLL for (int row = 0; row < ROWS; row += 64) {
        asm volatile("cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes"
                     " [%0], [%1, {%2, %3, %4}], [%5];"
                     ::"r"(to.chunk(row, column / 8)), "l"(&map), "r"(column), "r"(head), "r"(token + row),
                       "r"(done.address) : "memory");
    }
}

INLINE void copy_bytes(uint32_t to, const void* from, int bytes, Barrier done) {
    asm volatile("cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1], %2, [%3];"
                 ::"r"(to), "l"(from), "r"(bytes), "r"(done.address) : "memory");
}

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
#define REGISTERS_32(kind, i) \
    REGISTERS_8(kind, i), REGISTERS_8(kind, i + 8), REGISTERS_8(kind, i + 16), REGISTERS_8(kind, i + 24)
#define FIRST_32                                                              \
    "%0, %1, %2, %3, %4, %5, %6, %7, %8, %9, %10, %11, %12, %13, %14, %15, " \
    "%16, %17, %18, %19, %20, %21, %22, %23, %24, %25, %26, %27, %28, %29, %30, %31"
#define SECOND_32                                                                       \
    "%32, %33, %34, %35, %36, %37, %38, %39, %40, %41, %42, %43, %44, %45, %46, %47, " \
    "%48, %49, %50, %51, %52, %53, %54, %55, %56, %57, %58, %59, %60, %61, %62, %63"
#define WGMMA_OF(N) "wgmma.mma_async.sync.aligned.m64n" #N "k16.f32." HALF "." HALF
// Overwriting declares the result as output only, so that what its registers held before counts as dead.
#define WGMMA_AS(kind, operands_64, operands_128, ...)                                 \
    if constexpr (COUNT == 32)                                                         \
        asm volatile(WGMMA_OF(64) " {" FIRST_32 "}, " operands_64 ";"                  \
                     : REGISTERS_32(kind, 0)                                           \
                     : __VA_ARGS__);                                                   \
    else                                                                               \
        asm volatile(WGMMA_OF(128) " {" FIRST_32 ", " SECOND_32 "}, " operands_128 ";" \
                     : REGISTERS_32(kind, 0), REGISTERS_32(kind, 32)                   \
                     : __VA_ARGS__)
#define WGMMA(...) if constexpr (ADD) { WGMMA_AS("+f", __VA_ARGS__); } else { WGMMA_AS("=f", __VA_ARGS__); }

// d (+)= a times b, over 16 terms. Those run along b's rows in memory, or down its columns if DOWN.
template <bool ADD, bool DOWN, int COUNT>
INLINE void wgmma(float (&d)[COUNT], const uint32_t* a, uint64_t b) {
    WGMMA("{%32, %33, %34, %35}, %36, %37, 1, 1, %38", "{%64, %65, %66, %67}, %68, %69, 1, 1, %70",
          "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b), "n"(int(ADD)), "n"(int(DOWN)))
}

template <bool ADD, bool DOWN, int COUNT>
INLINE void wgmma(float (&d)[COUNT], uint64_t a, uint64_t b) {
    WGMMA("%32, %33, %34, 1, 1, 0, %35", "%64, %65, %66, 1, 1, 0, %67", "l"(a), "l"(b), "n"(int(ADD)), "n"(int(DOWN)))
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

// A warpgroup's 64 rows of a held tile, as a left operand: copied to registers, or left in shared memory.
template <int D, bool IN_REGISTERS>
struct Held {
    uint32_t pairs[D / 4];

    template <int ROWS>
    INLINE Held(Swizzled<ROWS> tile, int warp_row) { tile.load(pairs, warp_row); }
    INLINE const uint32_t* columns(int k) const { return pairs + 4 * k; }
};

template <int D>
struct Held<D, false> {
    uint64_t first;
    int panel;

    template <int ROWS>
    INLINE Held(Swizzled<ROWS> tile, int warp_row)
        : first(describe(tile, warp_row / 64 * 64, 0)), panel(tile.PANEL_BYTES >> 4) {}
    INLINE uint64_t columns(int k) const { return first + k / 4 * panel + k % 4 * 2; }
};

// Starts one product: s = the held rows times the tile, transposed.
template <int N, int D, bool IN_REGISTERS>
INLINE void score(float (&s)[N / 2], const Held<D, IN_REGISTERS>& held, Swizzled<N> tile) {
    begin_products();
    wgmma<false, false>(s, held.columns(0), describe(tile, 0, 0));
    UNROLL for (int k = 1; k < D / 16; ++k) wgmma<true, false>(s, held.columns(k), describe(tile, 0, 16 * k));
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
