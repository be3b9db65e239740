// The arguments of every form of the gated delta rule, which `src/delta/mod.rs` defines.
#pragma once
#include "view.cuh"
#include "warp.cuh"

// `src/delta/cuda.rs` has the same fields.
struct Delta {
    // `out` is the output, or in a backward its gradient. `dq` and `dk` have a head for each value head.
    View q, k, v, out, dq, dk, dv;
    const float *log_decays, *strengths;  // [tokens, heads]
    float *d_log_decays, *d_log_strengths;
    const float* first_state;  // null, or [samples, heads, value width, key width]
    float* last_state;         // likewise
    const uint32_t* starts;    // each sample's first token, then the total
    int heads, group;

    INLINE size_t state_row(int sample, int head, int row) const {
        return ((size_t(sample) * heads + head) * v.width + row) * k.width;
    }
};
