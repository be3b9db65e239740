// The last step of a vector's gradient.
#include "common.cuh"

// Sums the rows of `partials` in a fixed order. A block of 32 warps takes 32 columns.
template <typename T>
INLINE void sum_rows(const float* partials, T* out, bool accumulate, size_t rows, size_t width) {
    __shared__ float sums[32][32];
    const unsigned lane = threadIdx.x % 32, warp = threadIdx.x / 32;
    const size_t column = size_t(blockIdx.x) * 32 + lane;
    float sum = 0.f;
    if (column < width) {
#pragma unroll 8
        for (size_t row = warp; row < rows; row += 32) sum += partials[row * width + column];
    }
    sums[warp][lane] = sum;
    __syncthreads();
    if (warp == 0 && column < width) {
        Pack<1> total{};
        FOR_LANES(other, 32) total[0] += sums[other][lane];
        store_or_add(out + column, total, accumulate);
    }
}

#define SUM_ROWS(T)                                                                                          \
    KERNEL __launch_bounds__(1024) sum_rows_##T(const float* partials, T* out, bool accumulate, size_t rows, \
                                                size_t width) {                                              \
        sum_rows(partials, out, accumulate, rows, width);                                                    \
    }
FOR_EACH_TYPE(SUM_ROWS)
