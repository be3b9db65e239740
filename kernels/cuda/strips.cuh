// For sums over the tokens: a thread walks down one column of a strip of rows. `src/sum_rows.rs` sizes the grid.
#pragma once
#include "common.cuh"

// Calls `body(row, index)` for this thread's rows, where `index` counts the matrix's elements.
template <typename Body>
INLINE void for_strip(size_t tokens, size_t width, Body body) {
#pragma unroll 4
    for (size_t row = blockIdx.y; row < tokens; row += gridDim.y) body(row, row * width + grid_thread());
}

// Where this thread's partial sum goes.
INLINE size_t strip_sum(size_t width) { return blockIdx.y * width + grid_thread(); }

// `*out (+)=` the sum of `term(row)` over `rows`, in a fixed order, by a block of 32 warps with a column for each lane.
template <typename T, typename Term>
INLINE void sum_column(T* out, bool accumulate, bool has_column, size_t rows, Term term) {
    __shared__ float sums[32][32];
    const unsigned lane = threadIdx.x % 32, warp = threadIdx.x / 32;
    float sum = 0.f;
    if (has_column) {
#pragma unroll 8
        for (size_t row = warp; row < rows; row += 32) sum += term(row);
    }
    sums[warp][lane] = sum;
    __syncthreads();
    if (warp == 0 && has_column) {
        Pack<1> total{};
        FOR_LANES(other, 32) total[0] += sums[other][lane];
        store_or_add(out, total, accumulate);
    }
}
