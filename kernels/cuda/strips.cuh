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
