// The last step of a vector's gradient.
#include "strips.cuh"

// Sums the rows of `partials` in a fixed order. A block of 32 warps takes 32 columns.
template <typename T>
INLINE void sum_rows(const float* partials, T* out, bool accumulate, size_t rows, size_t width) {
    const size_t column = size_t(blockIdx.x) * 32 + threadIdx.x % 32;
    sum_column(out + column, accumulate, column < width, rows, [&](size_t row) { return partials[row * width + column]; });
}

#define SUM_ROWS(T)                                                                                          \
    KERNEL __launch_bounds__(1024) sum_rows_##T(const float* partials, T* out, bool accumulate, size_t rows, \
                                                size_t width) {                                              \
        sum_rows(partials, out, accumulate, rows, width);                                                    \
    }
FOR_EACH_TYPE(SUM_ROWS)
