// The gated delta rule in true f32 arithmetic, a token at a time, for any type and alignment; and its gates.
//
// Each element of a value has a recurrence of its own, over a row of the state. A warp takes one such row at a time,
// with its lanes along the key. The grid is (samples times heads, parts of the value).
#include "common.cuh"
#include "delta.cuh"

namespace {

// Each lane's elements of a key. `src/delta/mod.rs` has the limit that follows.
constexpr int OWN = 8;
using Row = Pack<OWN>;

#define FOR_OWN(i, column) FOR_LANES(i, OWN) if (const int column = 32 * i + threadIdx.x; column < p.k.width)

template <typename T>
INLINE Row read(const Delta& p, const T* from) {
    Row row{};
    FOR_OWN(i, column) row[i] = load<1>(from + column)[0];
    return row;
}

INLINE float dot(const Row& a, const Row& b) {
    float sum = 0.f;
    FOR_LANES(i, OWN) sum = fmaf(a[i], b[i], sum);
    return warp_sum(sum);
}

// One token's part in the recurrence of one element.
template <typename T>
struct Token {
    Row q, k;
    float value, decay, strength;

    INLINE Token(const Delta& p, size_t token, int head, int element)
        : q(read(p, p.q.at<T>(token, head / p.group))), k(read(p, p.k.at<T>(token, head / p.group))),
          value(load<1>(p.v.at<T>(token, head) + element)[0]), decay(expf(p.log_decays[token * p.heads + head])),
          strength(p.strengths[token * p.heads + head]) {}

    // Decays the state, and returns what the key then adds to it.
    INLINE float update(Row& state) const {
        FOR_LANES(i, OWN) state[i] *= decay;
        return strength * (value - dot(state, k));
    }
};

template <typename T>
INLINE void forward(const Delta& p) {
    const int sample = blockIdx.x / p.heads, head = blockIdx.x % p.heads, element = blockIdx.y;
    Row state = p.first_state ? read(p, p.first_state + p.state_row(sample, head, element)) : Row{};
    for (size_t token = p.starts[sample]; token < p.starts[sample + 1]; ++token) {
        const Token<T> own(p, token, head, element);
        const float update = own.update(state);
        FOR_LANES(i, OWN) state[i] += update * own.k[i];
        const Pack<1> out{dot(state, own.q)};
        if (threadIdx.x == 0) store(p.out.at<T>(token, head) + element, out);
    }
    if (p.last_state) FOR_OWN(i, column) p.last_state[p.state_row(sample, head, element) + column] = state[i];
}

// Each part of the value has its own `tokens` rows of `history`, and of the f32 gradients that are sums over the value.
template <typename T>
INLINE void backward(const Delta& p, float* history, size_t tokens) {
    const int sample = blockIdx.x / p.heads, head = blockIdx.x % p.heads;
    const size_t first = p.starts[sample], end = p.starts[sample + 1];
    const auto slot = [&](size_t token) { return (blockIdx.y * tokens + token) * p.heads + head; };
    for (int element = blockIdx.y; element < p.v.width; element += gridDim.y) {
        const auto add = [&](float* sum, float term) { *sum = element == blockIdx.y ? term : *sum + term; };
        Row state{}, grad{};
        for (size_t token = first; token < end; ++token) {
            FOR_OWN(i, column) history[slot(token) * p.k.width + column] = state[i];
            const Token<T> own(p, token, head, element);
            const float update = own.update(state);
            FOR_LANES(i, OWN) state[i] += update * own.k[i];
        }
        for (size_t token = end; token-- > first;) {
            const Token<T> own(p, token, head, element);
            state = read(p, history + slot(token) * p.k.width);
            const float update = own.update(state), d_out = load<1>(p.out.at<T>(token, head) + element)[0];
            FOR_LANES(i, OWN) grad[i] += d_out * own.q[i];
            const float d_update = dot(grad, own.k), d_value = own.strength * d_update;
            FOR_OWN(i, column) {
                const size_t row = blockIdx.y * tokens + token;
                add(p.dq.at<float>(row, head) + column, d_out * (state[i] + update * own.k[i]));
                add(p.dk.at<float>(row, head) + column, update * grad[i] - d_value * state[i]);
                grad[i] -= d_value * own.k[i];
            }
            const float d_log_decay = dot(grad, state);
            FOR_LANES(i, OWN) grad[i] *= own.decay;
            if (threadIdx.x == 0) {
                store(p.dv.at<T>(token, head) + element, Pack<1>{d_value});
                add(p.d_log_decays + slot(token), d_log_decay), add(p.d_log_strengths + slot(token), d_update * update);
            }
        }
    }
}

// A row of `x` has each head's logit of the strength, then each one's time step. With `dx`, the two results hold the
// gradients of their logarithms instead, and take the terms of those of `bias` and of `log_rate`.
template <typename T>
INLINE void gates(const T* x, const float* log_rate, const float* bias, float* strengths, float* log_decays, T* dx,
                  size_t tokens, size_t heads) {
    for_matrix(tokens, heads, false, [&](auto, size_t token, size_t head) {
        const size_t in = 2 * token * heads + head, out = token * heads + head;
        const float logit = load<1>(x + in)[0], step = load<1>(x + in + heads)[0] + bias[head], rate = -expf(log_rate[head]);
        const float log_decay = rate * (fmaxf(step, 0.f) + log1pf(expf(-fabsf(step))));
        if (!dx) {
            strengths[out] = 1.f / (1.f + expf(-logit)), log_decays[out] = log_decay;
            return;
        }
        const float d_step = log_decays[out] * rate / (1.f + expf(-step));
        store(dx + in, Pack<1>{strengths[out] / (1.f + expf(logit))}), store(dx + in + heads, Pack<1>{d_step});
        strengths[out] = d_step, log_decays[out] *= log_decay;
    });
}

}  // namespace

#define DELTA(T)                                                                                                   \
    KERNEL forward_##T(const __grid_constant__ Delta p) { forward<T>(p); }                                         \
    KERNEL backward_##T(const __grid_constant__ Delta p, float* history, size_t tokens) {                          \
        backward<T>(p, history, tokens);                                                                           \
    }                                                                                                              \
    KERNEL gates_##T(const T* x, const float* log_rate, const float* bias, float* strengths, float* log_decays,    \
                     T* dx, size_t tokens, size_t heads) {                                                         \
        gates(x, log_rate, bias, strengths, log_decays, dx, tokens, heads);                                        \
    }
FOR_EACH_TYPE(DELTA)
