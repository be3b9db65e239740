// RWKV-4's recurrence; `src/wkv.rs` has the mathematics. A thread takes one channel of one sample through its tokens.
#include "common.cuh"

// The sums of weighted values and of weights, both divided by e^scale.
struct State {
    float values, weights, scale;
};

// What a state and a token count for in a sum, both divided by e^scale.
struct Shares {
    float past, token, scale;
};

INLINE Shares shares(float scale, float shift, float exponent) {
    const float top = fmaxf(scale + shift, exponent);
    return {expf((scale - top) + shift), expf(exponent - top), top};
}

INLINE State add(const State& state, const Shares& of, float value) {
    return {of.past * state.values + of.token * value, of.past * state.weights + of.token, of.scale};
}

// A state is three rows of `width`.
INLINE State read_state(const float* at, size_t width) { return {at[0], at[width], at[2 * width]}; }

INLINE void write_state(float* at, size_t width, const State& state) {
    at[0] = state.values, at[width] = state.weights, at[2 * width] = state.scale;
}

template <typename T>
struct Inputs {
    const T *decay, *first, *k, *v;
    // Null for samples that start here.
    const float* state;
    const uint32_t* starts;
    size_t samples, width;
};

// What is the same for all of a thread's tokens.
struct Channel {
    size_t sample, column, begin, end;
    float w, u;
    State state;

    template <typename T>
    INLINE Channel(const Inputs<T>& in) {
        sample = grid_thread() / in.width, column = grid_thread() % in.width;
        begin = in.starts[sample], end = in.starts[sample + 1];
        w = -expf(load<1>(in.decay + column)[0]), u = load<1>(in.first + column)[0];
        state = in.state ? read_state(in.state + 3 * sample * in.width + column, in.width) : State{0.f, 0.f, -1e30f};
    }
};

// Tokens whose loads are issued together, since a thread would otherwise wait for memory at every one.
constexpr int AHEAD = 8;

// Calls `visit(token, key, value)` with the state before each token, and leaves the state after the last.
template <typename T, typename Visit>
INLINE void walk(const Inputs<T>& in, Channel& own, Visit visit) {
    for (size_t token = own.begin; token < own.end; token += AHEAD) {
        float keys[AHEAD], values[AHEAD];
        FOR_LANES(i, AHEAD) {
            const size_t index = min(token + i, own.end - 1) * in.width + own.column;
            keys[i] = load<1>(in.k + index)[0], values[i] = load<1>(in.v + index)[0];
        }
        FOR_LANES(i, AHEAD) {
            if (token + i >= own.end) continue;
            visit(token + i, keys[i], values[i]);
            own.state = add(own.state, shares(own.state.scale, own.w, keys[i]), values[i]);
        }
    }
}

template <typename T>
INLINE void forward(const Inputs<T>& in, T* y, float* last_state) {
    if (grid_thread() >= in.samples * in.width) return;
    Channel own(in);
    walk(in, own, [&](size_t token, float key, float value) {
        const State seen = add(own.state, shares(own.state.scale, 0.f, own.u + key), value);
        store(y + token * in.width + own.column, Pack<1>{seen.values / seen.weights});
    });
    write_state(last_state + 3 * own.sample * in.width + own.column, in.width, own.state);
}

// `history` is room for a state a token. A state's gradient is two rows of `width`; null is zero.
template <typename T>
INLINE void backward(const Inputs<T>& in, const T* dy, const float* d_last, float* history, T* dk, T* dv, float* d_state,
                     float* d_decay, float* d_first) {
    if (grid_thread() >= in.samples * in.width) return;
    Channel own(in);
    const size_t width = in.width, of_sample = 2 * own.sample * width + own.column;
    walk(in, own, [&](size_t token, float, float) { write_state(history + 3 * token * width + own.column, width, own.state); });
    float d_values = d_last ? d_last[of_sample] : 0.f, d_weights = d_last ? d_last[of_sample + width] : 0.f;
    float dw = 0.f, du = 0.f;
    for (size_t left = own.end - own.begin; left > 0; left -= min(left, size_t(AHEAD))) {
        float keys[AHEAD], values[AHEAD], grads[AHEAD];
        State states[AHEAD];
        FOR_LANES(i, AHEAD) {
            const size_t token = own.begin + left - min(left, size_t(i + 1)), index = token * width + own.column;
            keys[i] = load<1>(in.k + index)[0], values[i] = load<1>(in.v + index)[0], grads[i] = load<1>(dy + index)[0];
            states[i] = read_state(history + 3 * token * width + own.column, width);
        }
        FOR_LANES(i, AHEAD) {
            if (size_t(i) >= left) continue;
            const size_t index = (own.begin + left - 1 - i) * width + own.column;
            const Shares now = shares(states[i].scale, 0.f, own.u + keys[i]), later = shares(states[i].scale, own.w, keys[i]);
            const State seen = add(states[i], now, values[i]);
            const float y = seen.values / seen.weights, grad = grads[i] / seen.weights;
            const float d_bonus = grad * now.token * (values[i] - y);
            store(dk + index, Pack<1>{d_bonus + later.token * (d_values * values[i] + d_weights)});
            store(dv + index, Pack<1>{grad * now.token + d_values * later.token});
            du += d_bonus;
            dw += later.past * (d_values * states[i].values + d_weights * states[i].weights);
            d_values = d_values * later.past + grad * now.past;
            d_weights = d_weights * later.past - grad * now.past * y;
        }
    }
    d_state[of_sample] = d_values, d_state[of_sample + width] = d_weights;
    d_decay[grid_thread()] = dw * own.w, d_first[grid_thread()] = du;
}

#define WKV(T)                                                                                                    \
    KERNEL wkv_##T(Inputs<T> in, T* y, float* last_state) { forward(in, y, last_state); }                         \
    KERNEL wkv_backward_##T(Inputs<T> in, const T* dy, const float* d_last, float* history, T* dk, T* dv,         \
                            float* d_state, float* d_decay, float* d_first) {                                     \
        backward(in, dy, d_last, history, dk, dv, d_state, d_decay, d_first);                                     \
    }
FOR_EACH_TYPE(WKV)
