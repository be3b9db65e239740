// SiLU of a short causal convolution of each channel. A thread walks down a strip of rows with a window of them.
#include "common.cuh"

// `src/convolution.rs` has the same numbers.
constexpr int TAPS = 4, STRIP = 32;
constexpr uint32_t NO_SAMPLE = 0xffffffffu;

// With BACKWARD, `out` takes the input's gradient, and a strip leaves a row of `partials` for the weight's.
template <int N, bool BACKWARD, typename T>
INLINE void convolve(const T* __restrict__ x, const T* weight, const uint32_t* __restrict__ opened, const T* __restrict__ dy,
                     T* __restrict__ out, float* partials, int tokens, size_t width, int taps) {
    const size_t column = (size_t(blockIdx.y) * blockDim.x + threadIdx.x) * N;
    if (column >= width) return;
    const int first = blockIdx.x * STRIP, end = min(first + STRIP, tokens), unused = TAPS - taps;
    // The newest row comes last. `depth` of them are of its sample.
    Pack<N> weights[TAPS]{}, window[TAPS]{}, dx[TAPS]{}, d_weights[TAPS]{};
    FOR_LANES(tap, TAPS) if (tap >= unused) FOR_LANES(i, N) weights[tap][i] = load<1>(weight + (column + i) * taps + tap - unused)[0];
    int depth = 0;
    // Rounds of TAPS rows, which are all loaded before any is used.
    for (int round = first - TAPS; round < end + (BACKWARD ? TAPS - 1 : 0); round += TAPS) {
        Pack<N> rows[TAPS], grads[TAPS]{};
        bool opens[TAPS];
        FOR_LANES(r, TAPS) {
            const size_t row = min(max(round + r, 0), tokens - 1);
            rows[r] = load<N>(x + row * width + column), opens[r] = opened[row] != NO_SAMPLE;
            if (BACKWARD && round >= first && round + r < tokens) grads[r] = load<N>(dy + row * width + column);
        }
        FOR_LANES(r, TAPS) {
            const int row = round + r;
            FOR_LANES(tap, TAPS - 1) window[tap] = window[tap + 1], dx[tap] = dx[tap + 1];
            window[TAPS - 1] = rows[r], dx[TAPS - 1] = {}, depth = opens[r] ? 1 : depth + 1;
            if (round < first) continue;
            Pack<N> result{};
            FOR_LANES(tap, TAPS) if (TAPS - tap <= depth) FOR_LANES(i, N) result[i] += weights[tap][i] * window[tap][i];
            FOR_LANES(i, N) {
                const float sigmoid = __fdividef(1.f, 1.f + __expf(-result[i])), value = result[i] * sigmoid;
                result[i] = BACKWARD ? grads[r][i] * fmaf(value, 1.f - sigmoid, sigmoid) : value;
            }
            if (BACKWARD) FOR_LANES(tap, TAPS) if (TAPS - tap <= depth) FOR_LANES(i, N) {
                dx[tap][i] += weights[tap][i] * result[i];
                if (row < end) d_weights[tap][i] += window[tap][i] * result[i];
            }
            const int done = BACKWARD ? row - (TAPS - 1) : row;
            if (done >= first && done < end) store(out + done * width + column, BACKWARD ? dx[0] : result);
        }
    }
    if (!(BACKWARD && partials)) return;
    float* own = partials + (blockIdx.x * width + column) * taps;
    FOR_LANES(i, N) {
        if (taps == TAPS) store(own + i * TAPS, Pack<TAPS>{d_weights[0][i], d_weights[1][i], d_weights[2][i], d_weights[3][i]});
        else FOR_LANES(tap, TAPS) if (tap >= unused) own[i * taps + tap - unused] = d_weights[tap][i];
    }
}

#define CONVOLVE(NAME, BACKWARD, T)                                                                                 \
    KERNEL __launch_bounds__(128) NAME##_##T(const T* x, const T* weight, const uint32_t* opened, const T* dy,      \
                                             T* out, float* partials, size_t tokens, size_t width, size_t taps,     \
                                             bool packed) {                                                         \
        if (packed) return convolve<4, BACKWARD>(x, weight, opened, dy, out, partials, tokens, width, taps);        \
        convolve<1, BACKWARD>(x, weight, opened, dy, out, partials, tokens, width, taps);                           \
    }
#define BOTH(T) CONVOLVE(convolve, false, T) CONVOLVE(convolve_backward, true, T)
FOR_EACH_TYPE(BOTH)
