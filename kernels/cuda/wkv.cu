// RWKV-4's recurrence; `src/wkv.rs` has the mathematics.
//
// A thread for each sample and channel would leave most of a GPU idle, so a block takes 32 channels of one sample, and
// each of its warps a part of the tokens. The recurrence is linear: a warp first sums its part up from nothing, the
// earlier parts' sums give it the state that it starts from, and it goes through the part again. So too for gradients.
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

// Tokens whose loads are issued together, since a thread would otherwise wait for memory at every one. The backward keeps
// a state for each such group. `src/wkv.rs` sizes buffers and grids by both numbers.
constexpr int GROUP = 8, PARTS = 16;

INLINE State no_state() { return {0.f, 0.f, -1e30f}; }

// One channel of one part of a sample.
struct Channel {
    size_t sample, column;
    // All parts but the last have `part_tokens`, in whole groups. Warps beyond the last have no tokens.
    unsigned lane, part, last_part, part_tokens;
    size_t begin, end;
    // If not, the thread has no tokens either.
    bool has_column;
    float w, u;

    template <typename T>
    INLINE Channel(const Inputs<T>& in) : lane(threadIdx.x % 32), part(threadIdx.x / 32) {
        const size_t blocks = (in.width + 31) / 32;
        sample = blockIdx.x / blocks, column = blockIdx.x % blocks * 32 + lane;
        has_column = column < in.width, column = min(column, in.width - 1);
        const size_t start = in.starts[sample], tokens = has_column ? in.starts[sample + 1] - start : 0;
        part_tokens = (tokens + PARTS * GROUP - 1) / (PARTS * GROUP) * GROUP;
        last_part = tokens ? (tokens - 1) / part_tokens : 0;
        begin = start + min(size_t(part) * part_tokens, tokens), end = min(begin + part_tokens, start + tokens);
        w = -expf(load<1>(in.decay + column)[0]), u = load<1>(in.first + column)[0];
    }

    // The group that starts at `token`. Past the part's end, the last token's value repeats.
    template <typename T>
    INLINE Pack<GROUP> group(const T* matrix, size_t token, size_t width) const {
        Pack<GROUP> values;
        FOR_LANES(i, GROUP) values[i] = load<1>(matrix + min(token + i, end - 1) * width + column)[0];
        return values;
    }
};

// The state before this thread's part. Every thread of the block must call it.
template <typename T>
INLINE State first_state(const Inputs<T>& in, const Channel& own) {
    __shared__ State sums[PARTS][32];
    State sum = no_state();
    for (size_t token = own.begin; token < own.end && own.part < own.last_part; token += GROUP) {
        const Pack<GROUP> keys = own.group(in.k, token, in.width), values = own.group(in.v, token, in.width);
        FOR_LANES(i, GROUP) sum = add(sum, shares(sum.scale, own.w, keys[i]), values[i]);
    }
    sums[own.part][own.lane] = sum;
    __syncthreads();
    State state = in.state ? read_state(in.state + 3 * own.sample * in.width + own.column, in.width) : no_state();
    // Never fused into the sums that it enters, so that the forward and the backward arrive at the same scales.
    const float shift = __fmul_rn(float(own.part_tokens), own.w);
    for (unsigned part = 0; part < min(own.part, own.last_part); ++part) {
        const State next = sums[part][own.lane];
        const Shares of = shares(state.scale, shift, next.scale);
        state = {of.past * state.values + of.token * next.values, of.past * state.weights + of.token * next.weights,
                 of.scale};
    }
    return state;
}

template <typename T>
INLINE void forward(const Inputs<T>& in, T* y, float* last_state) {
    const Channel own(in);
    State state = first_state(in, own);
    for (size_t token = own.begin; token < own.end; token += GROUP) {
        const Pack<GROUP> keys = own.group(in.k, token, in.width), values = own.group(in.v, token, in.width);
        FOR_LANES(i, GROUP) {
            if (token + i >= own.end) continue;
            const State seen = add(state, shares(state.scale, 0.f, own.u + keys[i]), values[i]);
            store(y + (token + i) * in.width + own.column, Pack<1>{seen.values / seen.weights});
            state = add(state, shares(state.scale, own.w, keys[i]), values[i]);
        }
    }
    if (own.has_column && own.part == own.last_part) {
        write_state(last_state + 3 * own.sample * in.width + own.column, in.width, state);
    }
}

// Of a state's two scaled sums.
struct Gradient {
    float values, weights;
};

// A token's mean `y`, and its gradient over the sum of the weights.
struct Mean {
    Shares of;
    float y, grad;

    INLINE Mean(const State& before, float exponent, float value, float dy) : of(shares(before.scale, 0.f, exponent)) {
        const State seen = add(before, of, value);
        const float inverse = 1.f / seen.weights;
        y = seen.values * inverse, grad = dy * inverse;
    }
};

// The gradient of a part's first state is `of_means`, plus `kept` times that of its last.
struct Passage {
    Gradient of_means;
    float kept, first_scale, last_scale;
};

// The gradient of the state after this thread's part, from `last`, the sample's. Every thread of the block must call it.
INLINE Gradient last_gradient(const Channel& own, const Passage& passage, Gradient last) {
    __shared__ Passage passages[PARTS][32];
    passages[own.part][own.lane] = passage;
    __syncthreads();
    for (unsigned part = own.last_part; part > own.part; --part) {
        const Passage next = passages[part][own.lane];
        // Rounding gives a part's last state another scale than the next one's first.
        const float rescale = expf(passages[part - 1][own.lane].last_scale - next.first_scale);
        last = {(next.of_means.values + next.kept * last.values) * rescale,
                (next.of_means.weights + next.kept * last.weights) * rescale};
    }
    return last;
}

// `history` is room for `tokens / GROUP + samples` states. A state's gradient is two rows of `width`; null is zero.
// `d_decay` and `d_first` get a row for each part of each sample.
template <typename T>
INLINE void backward(const Inputs<T>& in, const T* dy, const float* d_last, float* history, T* dk, T* dv, float* d_state,
                     float* d_decay, float* d_first) {
    const Channel own(in);
    const size_t width = in.width, of_sample = 2 * own.sample * width + own.column;
    const auto state_before = [&](size_t token) { return history + 3 * (token / GROUP + own.sample) * width + own.column; };

    State state = first_state(in, own);
    Passage passage{{0.f, 0.f}, 1.f, state.scale, 0.f};
    for (size_t token = own.begin; token < own.end; token += GROUP) {
        const Pack<GROUP> keys = own.group(in.k, token, width), values = own.group(in.v, token, width);
        const Pack<GROUP> grads = own.group(dy, token, width);
        write_state(state_before(token), width, state);
        FOR_LANES(i, GROUP) {
            if (token + i >= own.end) continue;
            const Mean mean(state, own.u + keys[i], values[i], grads[i]);
            const Shares later = shares(state.scale, own.w, keys[i]);
            const float grad = passage.kept * mean.grad * mean.of.past;
            passage.of_means.values += grad, passage.of_means.weights -= grad * mean.y;
            passage.kept *= later.past;
            state = add(state, later, values[i]);
        }
    }
    passage.last_scale = state.scale;
    Gradient d = last_gradient(own, passage, d_last ? Gradient{d_last[of_sample], d_last[of_sample + width]} : Gradient{});

    float dw = 0.f, du = 0.f;
    for (size_t groups = (own.end - own.begin + GROUP - 1) / GROUP; groups > 0; --groups) {
        const size_t token = own.begin + (groups - 1) * GROUP;
        const Pack<GROUP> keys = own.group(in.k, token, width), values = own.group(in.v, token, width);
        const Pack<GROUP> grads = own.group(dy, token, width);
        State states[GROUP];
        Shares later[GROUP];
        FOR_LANES(i, GROUP) {
            states[i] = i ? add(states[i - 1], later[i - 1], values[i - 1]) : read_state(state_before(token), width);
            later[i] = shares(states[i].scale, own.w, keys[i]);
        }
        FOR_LANES(back, GROUP) {
            const int i = GROUP - 1 - back;
            if (token + i >= own.end) continue;
            const size_t index = (token + i) * width + own.column;
            const Mean mean(states[i], own.u + keys[i], values[i], grads[i]);
            const float d_bonus = mean.grad * mean.of.token * (values[i] - mean.y), d_past = mean.grad * mean.of.past;
            store(dk + index, Pack<1>{d_bonus + later[i].token * (d.values * values[i] + d.weights)});
            store(dv + index, Pack<1>{mean.grad * mean.of.token + d.values * later[i].token});
            du += d_bonus;
            dw += later[i].past * (d.values * states[i].values + d.weights * states[i].weights);
            d = {d.values * later[i].past + d_past, d.weights * later[i].past - d_past * mean.y};
        }
    }
    if (!own.has_column) return;
    if (own.part == 0) d_state[of_sample] = d.values, d_state[of_sample + width] = d.weights;
    const size_t of_part = (own.sample * PARTS + own.part) * width + own.column;
    d_decay[of_part] = dw * own.w, d_first[of_part] = du;
}

#define WKV(T)                                                                                                          \
    KERNEL __launch_bounds__(32 * PARTS) wkv_##T(Inputs<T> in, T* y, float* last_state) { forward(in, y, last_state); } \
    KERNEL __launch_bounds__(32 * PARTS)                                                                                \
        wkv_backward_##T(Inputs<T> in, const T* dy, const float* d_last, float* history, T* dk, T* dv, float* d_state,  \
                         float* d_decay, float* d_first) {                                                              \
        backward(in, dy, d_last, history, dk, dv, d_state, d_decay, d_first);                                           \
    }
FOR_EACH_TYPE(WKV)
