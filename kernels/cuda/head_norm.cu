// Root-mean-square normalisation of each head of aligned rows. A power of two of lanes takes a head, with up to two packs
// each.
#include "common.cuh"
#include "warp.cuh"

// `src/head_norm.rs` has the same number and fields.
constexpr int THREADS = 256, PACKS = 2;

struct Heads {
    size_t x_stride, y_stride;
    uint32_t count, in_row, dim, lanes;
    float eps, shift;
};

// With BACKWARD, `y` holds the result's gradient and takes the input's, and a block leaves a row of `partials`.
template <bool BACKWARD, typename T>
INLINE void normalise(const Heads& p, const T* x, const T* weight, T* y, float* partials) {
    const uint32_t lane = threadIdx.x % p.lanes, at_once = THREADS / p.lanes;
    const auto column = [&](int pack) { return (lane + pack * p.lanes) * PACK; };
    const auto mean_over_head = [&](float sum) {
        for (int step = p.lanes / 2; step; step /= 2) sum += __shfl_xor_sync(WARP, sum, step);
        return sum / float(p.dim);
    };
    Pack<PACK> weights[PACKS]{}, sums[PACKS]{};
    FOR_LANES(pack, PACKS) {
        if (column(pack) < p.dim) weights[pack] = load<PACK>(weight + column(pack));
        FOR_LANES(i, PACK) weights[pack][i] += p.shift;
    }
    for (uint32_t first = blockIdx.x * at_once; first < p.count; first += gridDim.x * at_once) {
        const uint32_t head = first + threadIdx.x / p.lanes, row = head / p.in_row, start = head % p.in_row * p.dim;
        const uint32_t dim = head < p.count ? p.dim : 0;
        Pack<PACK> values[PACKS]{}, grads[PACKS]{};
        float squares = 0.f, product = 0.f;
        FOR_LANES(pack, PACKS) if (column(pack) < dim) {
            values[pack] = load<PACK>(x + row * p.x_stride + start + column(pack));
            if (BACKWARD) grads[pack] = load<PACK>(y + row * p.y_stride + start + column(pack));
        }
        FOR_LANES(pack, PACKS) FOR_LANES(i, PACK) {
            squares = fmaf(values[pack][i], values[pack][i], squares);
            product = fmaf(grads[pack][i] * weights[pack][i], values[pack][i], product);
        }
        const float factor = rsqrtf(mean_over_head(squares) + p.eps);
        const float projection = BACKWARD ? mean_over_head(product) * factor : 0.f;
        FOR_LANES(pack, PACKS) if (column(pack) < dim) {
            FOR_LANES(i, PACK) {
                const float normed = values[pack][i] * factor, grad = grads[pack][i], weight = weights[pack][i];
                sums[pack][i] = fmaf(grad, normed, sums[pack][i]);
                values[pack][i] = BACKWARD ? factor * (grad * weight - normed * projection) : normed * weight;
            }
            store(y + row * p.y_stride + start + column(pack), values[pack]);
        }
    }
    if (!partials) return;
    __shared__ __align__(16) float all[THREADS * PACKS * PACK];
    FOR_LANES(pack, PACKS) if (column(pack) < p.dim) store(all + threadIdx.x / p.lanes * p.dim + column(pack), sums[pack]);
    __syncthreads();
    for (uint32_t index = threadIdx.x; index < p.dim; index += THREADS) {
        float sum = 0.f;
        for (uint32_t other = 0; other < at_once; ++other) sum += all[other * p.dim + index];
        partials[blockIdx.x * p.dim + index] = sum;
    }
}

#define HEAD_NORM(NAME, BACKWARD, T)                                                                               \
    KERNEL __launch_bounds__(THREADS) NAME##_##T(const __grid_constant__ Heads p, const T* x, const T* weight, T* y, \
                                                 float* partials) {                                                \
        normalise<BACKWARD>(p, x, weight, y, BACKWARD ? partials : nullptr);                                       \
    }
#define BOTH(T) HEAD_NORM(head_norm, false, T) HEAD_NORM(head_norm_backward, true, T)
FOR_EACH_TYPE(BOTH)
