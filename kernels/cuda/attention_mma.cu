// Attention in 16 bits on the tensor cores of compute capability 8.0 and later, within 99 KB of shared memory.
//
// A block of 8 warps takes one work item. It copies the next step's two tiles while it works on this step's. Heads
// narrower than D, and rows past the sample's end, are padded with zeros on the way.
#include "attention_rows.cuh"
#include "mma.cuh"

namespace {

constexpr int THREADS = 256;

// HELD tiles, then two stages of two streamed tiles, then two stages of statistics. `src/attention/cuda.rs` has the
// sizes.
template <int D, int N, int HELD>
struct Shared {
    static constexpr int HELD_BYTES = TILE * D * 2, STREAMED_BYTES = N * D * 2;

    static INLINE Swizzled<TILE> held(int which) { return {shared_address(which * HELD_BYTES)}; }
    static INLINE Swizzled<N> streamed(int step, int which) {
        return {shared_address(HELD * HELD_BYTES + (step % 2 * 2 + which) * STREAMED_BYTES)};
    }
    static INLINE float* statistics(int step) {
        return reinterpret_cast<float*>(shared_memory() + HELD * HELD_BYTES + 4 * STREAMED_BYTES) +
               step % 2 * N * STATISTICS;
    }
};

// Starts to copy a tile of one head from `token`. `rows` of its rows are within the sample.
template <int D, int ROWS>
INLINE void copy_tile(Swizzled<ROWS> to, const View& view, int head, int token, int rows) {
    copy_rows<THREADS, D>(to, view.at<Half>(token, head, 0), view.stride, rows, view.width);
}

// Starts to copy the keys and values of a step, if there is such a step.
template <int D, int N, typename Memory>
INLINE void fetch_keys(const Problem& p, const Work& w, int kv_head, Blocks blocks, int step) {
    if (step >= blocks.count) return;
    const int key = (blocks.first + step) * N;
    copy_tile<D>(Memory::streamed(step, 0), p.k, kv_head, w.key_start + key, w.key_length - key);
    copy_tile<D>(Memory::streamed(step, 1), p.v, kv_head, w.key_start + key, w.key_length - key);
}

template <int D, Extras EXTRAS>
INLINE void forward(const Problem& p) {
    constexpr int N = 64;
    using Memory = Shared<D, N, 1>;
    const Work w = locate<false>(p, blockIdx.x);
    const Blocks blocks = w.keys_seen<N>(p, w.row, w.row + TILE);
    const int kv_head = w.head / p.group();
    copy_tile<D>(Memory::held(0), p.q, w.head, w.query_start + w.row, w.query_length - w.row);
    fetch_keys<D, N, Memory>(p, w, kv_head, blocks, 0);
    ForwardRows<N, EXTRAS> rows(p, w, w.row + warp_row());
    await_copies();
    uint32_t q[D / 4];
    Memory::held(0).load(q, warp_row());

    float out[D / 2] = {};
    for (int step = 0; step < blocks.count; ++step, await_copies()) {
        fetch_keys<D, N, Memory>(p, w, kv_head, blocks, step + 1);
        const auto patch = rows.patch((blocks.first + step) * N);
        if (rows.row >= w.query_length || patch.is_hidden()) continue;
        float s[N / 2] = {};
        score(s, q, Memory::streamed(step, 0));
        uint32_t weights[N / 4];
        rows.weigh(weights, s, out, patch, step == 0);
        accumulate(out, weights, Memory::streamed(step, 1));
    }
    rows.write(out);
}

template <int D, Extras EXTRAS>
INLINE void query_grad(const Problem& p) {
    constexpr int N = 4096 / D;
    using Memory = Shared<D, N, 2>;
    const Work w = locate<false>(p, blockIdx.x);
    const Blocks blocks = w.keys_seen<N>(p, w.row, w.row + TILE);
    const int kv_head = w.head / p.group();
    copy_tile<D>(Memory::held(0), p.q, w.head, w.query_start + w.row, w.query_length - w.row);
    copy_tile<D>(Memory::held(1), p.d_out, w.head, w.query_start + w.row, w.query_length - w.row);
    fetch_keys<D, N, Memory>(p, w, kv_head, blocks, 0);
    QueryGradRows<N, EXTRAS> rows(p, w, w.row + warp_row());
    uint32_t q[D / 4], out[D / 4], d_out[D / 4];
    UNROLL for (int i = 0; i < D / 4; ++i) {
        const int query = rows.row + quad() + i % 2 * 8, column = i / 2 * 8 + 2 * place();
        const Half* pair = p.out.at<Half>(w.query_start + query, w.head, column);
        out[i] = query < w.query_length && column < p.out.width ? *reinterpret_cast<const uint32_t*>(pair) : 0;
    }
    await_copies();
    Memory::held(1).load(d_out, warp_row());
    rows.find_deltas(out, d_out);
    Memory::held(0).load(q, warp_row());

    float dq[D / 2] = {};
    for (int step = 0; step < blocks.count; ++step, await_copies()) {
        fetch_keys<D, N, Memory>(p, w, kv_head, blocks, step + 1);
        const auto patch = rows.patch((blocks.first + step) * N);
        if (rows.row >= w.query_length || patch.is_hidden()) continue;
        float s[N / 2] = {}, grad[N / 2] = {};
        score(s, q, Memory::streamed(step, 0));
        rows.weigh(s, patch);
        score(grad, d_out, Memory::streamed(step, 1));
        rows.differentiate(grad, s, patch);
        accumulate(dq, grad, Memory::streamed(step, 0));
    }
    rows.write(dq);
}

template <int D, Extras EXTRAS>
INLINE void key_grad(const Problem& p) {
    constexpr int N = 4096 / D;
    using Memory = Shared<D, N, 2>;
    const Work w = locate<true>(p, blockIdx.x);
    const Blocks blocks = w.queries_seeing<N>(p, w.row, w.row + TILE);
    const int steps = blocks.count * p.group();
    QuerySteps<N> next(p, w, blocks);
    const auto fetch = [&](int step) {
        if (step >= steps) return;
        const int token = w.query_start + next.query, present = w.query_length - next.query;
        copy_tile<D>(Memory::streamed(step, 0), p.q, next.head, token, present);
        copy_tile<D>(Memory::streamed(step, 1), p.d_out, next.head, token, present);
        if (threadIdx.x < N * STATISTICS / 4)
            copy_chunk(__cvta_generic_to_shared(Memory::statistics(step) + 4 * threadIdx.x),
                       w.statistics(p, next.head, next.query) + 4 * threadIdx.x, true);
    };
    copy_tile<D>(Memory::held(0), p.k, w.head, w.key_start + w.row, w.key_length - w.row);
    copy_tile<D>(Memory::held(1), p.v, w.head, w.key_start + w.row, w.key_length - w.row);
    fetch(0);
    const KeyGradRows<N, EXTRAS> rows{p, w, w.row + warp_row()};
    await_copies();

    float dk[D / 2] = {}, dv[D / 2] = {};
    for (int step = 0; step < steps; ++step, await_copies()) {
        const auto patch = rows.patch(next);
        next.advance();
        fetch(step + 1);
        if (rows.row >= w.key_length || patch.is_hidden()) continue;
        float s[N / 2] = {}, grad[N / 2] = {};
        score<D>(s, Memory::held(0), Memory::streamed(step, 0));
        rows.weigh(s, patch, Memory::statistics(step));
        score<D>(grad, Memory::held(1), Memory::streamed(step, 1));
        rows.differentiate(grad, s, patch, Memory::statistics(step));
        accumulate(dv, s, Memory::streamed(step, 1));
        accumulate(dk, grad, Memory::streamed(step, 0));
    }
    rows.write_keys(dk), rows.write_values(dv);
}

}  // namespace

#define KERNEL(pass, D, name, EXTRAS, BLOCKS)                     \
    extern "C" __global__ void __launch_bounds__(THREADS, BLOCKS) \
        pass##_##D##name(const __grid_constant__ Problem p) {     \
        pass<D, EXTRAS>(p);                                       \
    }
#define KERNELS(pass, D, BLOCKS) KERNEL(pass, D, , NONE, BLOCKS) KERNEL(pass, D, _extras, BIAS | DROPOUT, BLOCKS)

KERNELS(forward, 64, 2)
KERNELS(forward, 128, 1)
KERNELS(query_grad, 64, 1)
KERNELS(query_grad, 128, 1)
KERNELS(key_grad, 64, 1)
KERNELS(key_grad, 128, 1)
