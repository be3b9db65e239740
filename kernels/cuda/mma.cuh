// Copies to shared memory and products on the tensor cores, for compute capability 8.0 and later.
#pragma once
#include "fragments.cuh"

INLINE void copy_chunk(uint32_t to, const void* from, bool present) {
    asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(to), "l"(from), "r"(present ? 16 : 0)
                 : "memory");
}

// Starts to copy a tile of WIDTH columns. Past the `rows` and `columns` that there are, it reads nothing and gives zeros.
template <int THREADS, int WIDTH, int ROWS>
INLINE void copy_rows(Swizzled<ROWS> to, const Half* from, size_t stride, int rows = ROWS, int columns = WIDTH) {
    constexpr int CHUNKS = WIDTH / 8, ROWS_AT_ONCE = THREADS / CHUNKS;
    static_assert(ROWS_AT_ONCE % 8 == 0, "a thread's rows share their swizzle");
    const int chunk = threadIdx.x % CHUNKS, row = threadIdx.x / CHUNKS;
    from += row * stride + chunk * 8;
    UNROLL for (int i = 0; i < ROWS; i += ROWS_AT_ONCE)
        copy_chunk(to.chunk(row, chunk) + i * 128, from + i * stride, row + i < rows && chunk * 8 < columns);
}

INLINE void await_copies() {
    asm volatile("cp.async.wait_all;" ::: "memory");
    __syncthreads();
}

INLINE void commit_copies() { asm volatile("cp.async.commit_group;" ::: "memory"); }

// Like `await_copies`, but not for the group that was committed last.
INLINE void await_earlier_copies() {
    asm volatile("cp.async.wait_group 1;" ::: "memory");
    __syncthreads();
}

// d += a times b, transposed, where both are 16 x 16 and laid out as left operands.
INLINE void mma(float* d, const uint32_t* a, const uint32_t* b) {
    UNROLL for (int n = 0; n < 2; ++n) {
        asm("mma.sync.aligned.m16n8k16.row.col.f32." HALF "." HALF ".f32"
            " {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
            : "+f"(d[4 * n]), "+f"(d[4 * n + 1]), "+f"(d[4 * n + 2]), "+f"(d[4 * n + 3])
            : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[n]), "r"(b[n + 2]));
    }
}

// s += a times columns 16k to 16k + 15 of the tile, transposed.
template <int N>
INLINE void score_columns(float (&s)[N / 2], const uint32_t* a, Swizzled<N> tile, int k) {
    UNROLL for (int n = 0; n < N / 16; ++n) {
        uint32_t b[4];
        tile.load(b, 16 * n, k);
        mma(s + 8 * n, a, b);
    }
}

// s += the warp's held rows times the tile, transposed.
template <int N, int PAIRS>
INLINE void score(float (&s)[N / 2], const uint32_t (&held)[PAIRS], Swizzled<N> tile) {
    UNROLL for (int k = 0; k < PAIRS / 4; ++k) score_columns(s, held + 4 * k, tile, k);
}

INLINE int warp_row() { return threadIdx.x / 32 * 16; }

// The same, where the registers have no room for the held rows.
template <int D, int N, int ROWS>
INLINE void score(float (&s)[N / 2], Swizzled<ROWS> held, Swizzled<N> tile) {
    UNROLL for (int k = 0; k < D / 16; ++k) {
        uint32_t a[4];
        held.load(a, warp_row(), k);
        score_columns(s, a, tile, k);
    }
}

// sums += weights times the tile.
template <int N, int COUNT>
INLINE void accumulate(float (&sums)[COUNT], const uint32_t (&weights)[N / 4], Swizzled<N> tile) {
    UNROLL for (int k = 0; k < N / 16; ++k) UNROLL for (int n = 0; n < COUNT / 8; ++n) {
        uint32_t b[4];
        tile.load_transposed(b, 16 * k, n);
        mma(sums + 8 * n, weights + 4 * k, b);
    }
}

template <int N, int COUNT>
INLINE void accumulate(float (&sums)[COUNT], const float (&weights)[N / 2], Swizzled<N> tile) {
    uint32_t pairs[N / 4];
    pack(pairs, weights);
    accumulate(sums, pairs, tile);
}
