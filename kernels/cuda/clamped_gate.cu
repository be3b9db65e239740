// (up + 1) · gate · sigmoid(alpha · gate), of clamped neighbours (gate, up). With `dx`, `y` holds the gradient at first.
#include "common.cuh"

template <typename T>
INLINE void clamped_gate(const T* x, T* y, T* dx, float alpha, float limit, size_t count) {
    for_elements(count, aligned(x, y, dx), [&](auto lanes, size_t index) {
        constexpr int N = decltype(lanes)::N;
        Pack<N> both[2] = {load<N>(x + 2 * index), load<N>(x + 2 * index + N)};
        Pack<N> result = dx ? load<N>(y + index) : Pack<N>{};
        FOR_LANES(i, N) {
            float &first = both[2 * i / N][2 * i % N], &second = both[(2 * i + 1) / N][(2 * i + 1) % N];
            // Comparisons let a NaN through, as `fminf` would not.
            const float gate = first > limit ? limit : first;
            const float up = (second > limit ? limit : second < -limit ? -limit : second) + 1.f;
            const float sigmoid = __fdividef(1.f, 1.f + __expf(-alpha * gate)), value = gate * sigmoid;
            first = first > limit ? 0.f : result[i] * up * fmaf(value * (1.f - sigmoid), alpha, sigmoid);
            second = fabsf(second) > limit ? 0.f : result[i] * value;
            result[i] = up * value;
        }
        store(y + index, result);
        if (dx) store(dx + 2 * index, both[0]), store(dx + 2 * index + N, both[1]);
    });
}

#define CLAMPED_GATE(T)                                                                             \
    KERNEL clamped_gate_##T(const T* x, T* y, T* dx, float alpha, float limit, size_t count) {      \
        clamped_gate(x, y, dx, alpha, limit, count);                                                \
    }
FOR_EACH_TYPE(CLAMPED_GATE)
