// Sums of squares: a partial sum from each block, and then one block adds those. The order is fixed.
#include "common.cuh"

template <typename T>
INLINE void squares(const T* x, double* partials, size_t count) {
    __shared__ double scratch[32];
    double sum = 0;
    for_elements(count, aligned(x), [&](auto lanes, size_t index) {
        constexpr int N = decltype(lanes)::N;
        const Pack<N> pack = load<N>(x + index);
        // A pack is summed in f32, because most GPUs are too slow in f64 to take each element.
        float in_pack = 0.f;
        FOR_LANES(i, N) in_pack = fmaf(pack[i], pack[i], in_pack);
        sum += in_pack;
    });
    sum = block_sum(sum, scratch);
    if (threadIdx.x == 0) partials[blockIdx.x] = sum;
}

#define SQUARES(T) \
    KERNEL squares_##T(const T* x, double* partials, size_t count) { squares(x, partials, count); }
FOR_EACH_TYPE(SQUARES)

KERNEL add_partials(const double* partials, double* total, size_t count) {
    const double sum = sum_in_block(partials, count);
    if (threadIdx.x == 0) *total += sum;
}
