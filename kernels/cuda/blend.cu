// A blend of each token with the one before it, with a share for each column. `src/blend.rs` describes the operands.
#include "common.cuh"

constexpr uint32_t NO_SAMPLE = ~0u;

template <typename T>
struct Inputs {
    const T *x, *carried, *share;
    const uint32_t* opened;
    size_t tokens, width;

    INLINE const T* before(size_t token) const {
        return opened[token] == NO_SAMPLE ? x + (token - 1) * width : carried + opened[token] * width;
    }
};

template <typename T>
INLINE void forward(const Inputs<T>& in, T* y) {
    for_matrix(in.tokens, in.width, aligned(in.x, in.carried, in.share, y), [&](auto lanes, size_t token, size_t column) {
        constexpr int N = decltype(lanes)::N;
        const size_t index = token * in.width + column;
        const Pack<N> others = load<N>(in.before(token) + column), shares = load<N>(in.share + column);
        Pack<N> values = load<N>(in.x + index);
        FOR_LANES(i, N) values[i] = values[i] * shares[i] + others[i] * (1.f - shares[i]);
        store(y + index, values);
    });
}

// A thread walks down N columns of a strip. The grid has one for each column, so with N > 1 the last blocks are idle.
template <int N, typename T>
INLINE void backward(const Inputs<T>& in, const T* dy, T* dx, T* d_carried, float* partials) {
    const size_t column = grid_thread() * N;
    if (column >= in.width) return;
    const Pack<N> shares = load<N>(in.share + column);
    Pack<N> sums{};
    for (size_t token = blockIdx.y; token < in.tokens; token += gridDim.y) {
        const size_t index = token * in.width + column;
        const Pack<N> grads = load<N>(dy + index), values = load<N>(in.x + index);
        const Pack<N> others = load<N>(in.before(token) + column);
        Pack<N> own = load<N>(dx + index), next{};
        if (in.opened[token + 1] == NO_SAMPLE) next = load<N>(dy + index + in.width);
        FOR_LANES(i, N) {
            sums[i] += grads[i] * (values[i] - others[i]);
            own[i] += grads[i] * shares[i] + next[i] * (1.f - shares[i]);
        }
        store(dx + index, own);
        if (const uint32_t sample = in.opened[token]; sample != NO_SAMPLE) {
            FOR_LANES(i, N) own[i] = grads[i] * (1.f - shares[i]);
            store_or_add(d_carried + sample * in.width + column, own, true);
        }
    }
    store(partials + blockIdx.y * in.width + column, sums);
}

#define BLEND(T)                                                                                        \
    KERNEL blend_##T(Inputs<T> in, T* y) { forward(in, y); }                                            \
    KERNEL blend_backward_##T(Inputs<T> in, const T* dy, T* dx, T* d_carried, float* partials) {        \
        if (in.width % PACK == 0 && aligned(in.x, in.carried, in.share, dy, dx, d_carried, partials)) { \
            backward<PACK>(in, dy, dx, d_carried, partials);                                            \
        } else {                                                                                        \
            backward<1>(in, dy, dx, d_carried, partials);                                               \
        }                                                                                               \
    }
FOR_EACH_TYPE(BLEND)
