// Attention in 16 bits on the tensor cores of compute capability 8.0 and later, within 99 KB of shared memory.
//
// A block of 8 warps takes one work item. It copies the next step's two tiles while it works on this step's. Heads
// narrower than D, and rows past the sample's end, are padded with zeros on the way.
#include "attention_rows.cuh"

namespace {

constexpr int THREADS = 256;

// HELD tiles, then two stages of two streamed tiles, then two stages of statistics. `src/attention/cuda.rs` has the
// sizes.
template <int D, int N, int HELD>
struct Shared {
    static constexpr int HELD_BYTES = TILE * D * 2, STREAMED_BYTES = N * D * 2;

    static INLINE char* base() {
        extern __shared__ __align__(128) char memory[];
        return memory;
    }
    static INLINE uint32_t address(int offset) { return uint32_t(__cvta_generic_to_shared(base())) + offset; }
    static INLINE Swizzled<TILE> held(int which) { return {address(which * HELD_BYTES)}; }
    static INLINE Swizzled<N> streamed(int step, int which) {
        return {address(HELD * HELD_BYTES + (step % 2 * 2 + which) * STREAMED_BYTES)};
    }
    static INLINE float* statistics(int step) {
        return reinterpret_cast<float*>(base() + HELD * HELD_BYTES + 4 * STREAMED_BYTES) + step % 2 * N * STATISTICS;
    }
};

INLINE void copy_chunk(uint32_t to, const void* from, bool present) {
    asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(to), "l"(from), "r"(present ? 16 : 0)
                 : "memory");
}

// Starts to copy a tile of one head from `token`. `rows` of its rows are within the sample.
template <int D, int ROWS>
INLINE void copy_tile(Swizzled<ROWS> to, const Problem& p, const View& view, int head, int token, int rows) {
    constexpr int CHUNKS = D / 8, ROWS_AT_ONCE = THREADS / CHUNKS;
    const int chunk = threadIdx.x % CHUNKS, row = threadIdx.x / CHUNKS;
    const Half* from = view.at<Half>(token + row, head * p.head_dim + chunk * 8);
    UNROLL for (int i = 0; i < ROWS; i += ROWS_AT_ONCE) {
        const bool present = row + i < rows && chunk * 8 < p.head_dim;
        copy_chunk(to.chunk(row, chunk) + i * 128, present ? from + i * view.stride : view.data, present);
    }
}

INLINE void await_copies() {
    asm volatile("cp.async.wait_all;" ::: "memory");
    __syncthreads();
}

INLINE void mma(float* d, const uint32_t* a, uint32_t b0, uint32_t b1) {
    asm("mma.sync.aligned.m16n8k16.row.col.f32." HALF "." HALF ".f32"
        " {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
        : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3])
        : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1));
}

// s += a times columns 16k to 16k + 15 of the tile, transposed.
template <int N>
INLINE void score_columns(float (&s)[N / 2], const uint32_t* a, Swizzled<N> tile, int k) {
    UNROLL for (int n = 0; n < N / 16; ++n) {
        uint32_t b[4];
        tile.load(b, 16 * n, k);
        mma(s + 8 * n, a, b[0], b[2]);
        mma(s + 8 * n + 4, a, b[1], b[3]);
    }
}

// s += the warp's held rows times the tile, transposed.
template <int N, int PAIRS>
INLINE void score(float (&s)[N / 2], const uint32_t (&held)[PAIRS], Swizzled<N> tile) {
    UNROLL for (int k = 0; k < PAIRS / 4; ++k) score_columns(s, held + 4 * k, tile, k);
}

INLINE int warp_row() { return threadIdx.x / 32 * 16; }

// The same, where the registers have no room for the held rows.
template <int D, int N>
INLINE void score(float (&s)[N / 2], Swizzled<TILE> held, Swizzled<N> tile) {
    UNROLL for (int k = 0; k < D / 16; ++k) {
        uint32_t a[4];
        held.load(a, warp_row(), k);
        score_columns(s, a, tile, k);
    }
}

// sums += weights times the tile.
template <int N, int COUNT>
INLINE void accumulate(float (&sums)[COUNT], const uint32_t (&weights)[N / 4], Swizzled<N> tile) {
    UNROLL for (int k = 0; k < N / 16; ++k) UNROLL for (int n = 0; n < COUNT / 8; ++n) {
        uint32_t b[4];
        asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
                     : "=r"(b[0]), "=r"(b[1]), "=r"(b[2]), "=r"(b[3])
                     : "r"(tile.chunk(threadIdx.x % 16, 2 * n + threadIdx.x % 32 / 16) + 16 * k * 128)
                     : "memory");
        mma(sums + 8 * n, weights + 4 * k, b[0], b[1]);
        mma(sums + 8 * n + 4, weights + 4 * k, b[2], b[3]);
    }
}

template <int N, int COUNT>
INLINE void accumulate(float (&sums)[COUNT], const float (&weights)[N / 2], Swizzled<N> tile) {
    uint32_t pairs[N / 4];
    pack(pairs, weights);
    accumulate(sums, pairs, tile);
}

// Starts to copy the keys and values of a step, if there is such a step.
template <int D, int N, typename Memory>
INLINE void fetch_keys(const Problem& p, const Work& w, int kv_head, Blocks blocks, int step) {
    if (step >= blocks.count) return;
    const int key = (blocks.first + step) * N;
    copy_tile<D>(Memory::streamed(step, 0), p, p.k, kv_head, w.key_start + key, w.key_length - key);
    copy_tile<D>(Memory::streamed(step, 1), p, p.v, kv_head, w.key_start + key, w.key_length - key);
}

template <int D, Extras EXTRAS>
INLINE void forward(const Problem& p) {
    constexpr int N = 64;
    using Memory = Shared<D, N, 1>;
    const Work w = locate<false>(p, blockIdx.x);
    const Blocks blocks = w.keys_seen<N>(p, w.row, w.row + TILE);
    const int kv_head = w.head / p.group();
    copy_tile<D>(Memory::held(0), p, p.q, w.head, w.query_start + w.row, w.query_length - w.row);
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
    copy_tile<D>(Memory::held(0), p, p.q, w.head, w.query_start + w.row, w.query_length - w.row);
    copy_tile<D>(Memory::held(1), p, p.d_out, w.head, w.query_start + w.row, w.query_length - w.row);
    fetch_keys<D, N, Memory>(p, w, kv_head, blocks, 0);
    QueryGradRows<N, EXTRAS> rows(p, w, w.row + warp_row());
    uint32_t q[D / 4], out[D / 4], d_out[D / 4];
    UNROLL for (int i = 0; i < D / 4; ++i) {
        const int query = rows.row + quad() + i % 2 * 8, column = i / 2 * 8 + 2 * place();
        const Half* pair = p.out.at<Half>(w.query_start + query, w.head * p.head_dim + column);
        out[i] = query < w.query_length && column < p.head_dim ? *reinterpret_cast<const uint32_t*>(pair) : 0;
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
        copy_tile<D>(Memory::streamed(step, 0), p, p.q, next.head, token, present);
        copy_tile<D>(Memory::streamed(step, 1), p, p.d_out, next.head, token, present);
        if (threadIdx.x < N * STATISTICS / 4)
            copy_chunk(__cvta_generic_to_shared(Memory::statistics(step) + 4 * threadIdx.x),
                       w.statistics(p, next.head, next.query) + 4 * threadIdx.x, true);
    };
    copy_tile<D>(Memory::held(0), p, p.k, w.head, w.key_start + w.row, w.key_length - w.row);
    copy_tile<D>(Memory::held(1), p, p.v, w.head, w.key_start + w.row, w.key_length - w.row);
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
    rows.write(dk, dv);
}

}  // namespace

#define KERNEL(pass, D, name, EXTRAS, BLOCKS)                     \
    extern "C" __global__ void __launch_bounds__(THREADS, BLOCKS) \
        pass##_##D##name(const __grid_constant__ Problem p) {     \
        pass<D, EXTRAS>(p);                                       \
    }
#define KERNELS(pass, D, BLOCKS) KERNEL(pass, D, , NONE, BLOCKS) KERNEL(pass, D, _extras, ALL, BLOCKS)

KERNELS(forward, 64, 2)
KERNELS(forward, 128, 1)
KERNELS(query_grad, 64, 1)
KERNELS(query_grad, 128, 1)
KERNELS(key_grad, 64, 1)
KERNELS(key_grad, 128, 1)
