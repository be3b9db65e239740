// Attention in 16 bits on Hopper, for heads of up to 128 elements.
//
// A consumer starts the last step's sums together with this step's scores, and the two take turns at that, so that one
// exponentiates while the other multiplies.
#include "attention_pipeline.cuh"
#include "attention_rows.cuh"

namespace {

// How many of the tile's steps over keys a warpgroup takes: those up to the last that its rows see.
template <int N>
INLINE int own_key_steps(const Problem& p, const Work& w, Blocks blocks, int warp) {
    const Blocks own = w.keys_seen<N>(p, w.row + warp / 4 * 64, w.row + warp / 4 * 64 + 64);
    return own.count ? own.first + own.count - blocks.first : 0;
}

// The rows that a backward pass streams in a step: as many as the registers can take.
INLINE constexpr int backward_step(int width, Extras extras) { return width == 64 && extras == NONE ? 128 : 64; }

constexpr int K = 0, V = 1;

// Streams the keys and values that a tile of queries sees. A stage of two parts has a barrier for each.
template <typename Memory, int D, int N, int PARTS>
INLINE void stream_keys(const Problem& p, const Maps& maps, const Work& w, typename Memory::Position& at) {
    const Blocks blocks = w.keys_seen<N>(p, w.row, w.row + TILE);
    const int kv_head = w.head / p.group();
#pragma unroll 1
    for (int step = 0, token = w.key_start + blocks.first * N; step < blocks.count; ++step, token += N, at.advance()) {
        const Barrier done = Memory::claim(at, K);
        copy_tile<D>(Memory::streamed(at, K), maps.k, kv_head, token, done);
        copy_tile<D>(Memory::streamed(at, V), maps.v, kv_head, token, PARTS == 2 ? Memory::claim(at, V) : done);
    }
}

template <int D, Extras EXTRAS>
INLINE void forward(const Problem& p, const Maps& maps, int* counter) {
    constexpr int N = 128, STAGES = D == 64 ? 4 : 3;
    using Memory = Shared<D, 1, N, STAGES, 2, false>;
    const auto produce = [&](const Work& w, Slot<STAGES>& at) {
        copy_tile<D>(Memory::held(0), maps.q, w.head, w.query_start + w.row, Memory::held_full());
        stream_keys<Memory, D, N, 2>(p, maps, w, at);
    };
    const auto consume = [&](const Work& w, Slot<STAGES>& at, int warp) {
        const Held<D, D> q(Memory::held(0), 16 * warp);
        Memory::release_held();
        const Blocks blocks = w.keys_seen<N>(p, w.row, w.row + TILE);
        const int steps = own_key_steps<N>(p, w, blocks, warp);
        ForwardRows<N, EXTRAS> rows(p, w, w.row + 16 * warp);
        float out[D / 2] = {};
        if (steps) {
            uint32_t weights[N / 4];
            auto last = at;
            const auto take_step = [&](int step, bool first) {
                float s[N / 2];
                if (!first) Memory::await(last, V);
                Memory::await(at, K);
                take_turn(warp);
                if (!first) accumulate(out, weights, Memory::streamed(last, V));
                score(s, q, Memory::streamed(at, K));
                pass_turn(warp);
                const auto patch = rows.patch((blocks.first + step) * N);
                await_products<0>(s);
                Memory::release(at, K);
                if (!first) pin(out), Memory::release(last, V);
                rows.weigh(weights, s, out, patch, first);
                last = at;
                at.advance();
            };
            take_step(0, true);
#pragma unroll 1
            for (int step = 1; step < steps; ++step) take_step(step, false);
            Memory::await(last, V);
            accumulate(out, weights, Memory::streamed(last, V));
            await_products<0>(out);
            Memory::release(last, V);
        }
        Memory::skip(blocks.count - steps, at, warp);
        rows.write(out);
    };
    Memory::template run<false>(p, counter, produce, consume);
}

template <int D, Extras EXTRAS>
INLINE void query_grad(const Problem& p, const Maps& maps, int* counter) {
    constexpr int N = backward_step(D, EXTRAS), STAGES = 32768 / (N * D);
    using Memory = Shared<D, 3, N, STAGES, 1, false>;
    const auto produce = [&](const Work& w, Slot<STAGES>& at) {
        copy_tile<D>(Memory::held(0), maps.q, w.head, w.query_start + w.row, Memory::held_full());
        copy_tile<D>(Memory::held(1), maps.d_out, w.head, w.query_start + w.row, Memory::held_full());
        copy_tile<D>(Memory::held(2), maps.out, w.head, w.query_start + w.row, Memory::held_full());
        stream_keys<Memory, D, N, 1>(p, maps, w, at);
    };
    const auto consume = [&](const Work& w, Slot<STAGES>& at, int warp) {
        QueryGradRows<N, EXTRAS> rows(p, w, w.row + 16 * warp);
        const Held<D, D> q(Memory::held(0), 16 * warp), d_out(Memory::held(1), 16 * warp);
        rows.find_deltas(Held<D, D>(Memory::held(2), 16 * warp).pairs, d_out.pairs);
        Memory::release_held();
        const Blocks blocks = w.keys_seen<N>(p, w.row, w.row + TILE);
        const int steps = own_key_steps<N>(p, w, blocks, warp);
        float dq[D / 2] = {};
        if (steps) {
            uint32_t grads[N / 4];
            auto last = at;
            const auto take_step = [&](int step, bool first) {
                const auto patch = rows.patch((blocks.first + step) * N);
                float s[N / 2], grad[N / 2];
                Memory::await(at);
                take_turn(warp);
                if (!first) accumulate(dq, grads, Memory::streamed(last, K));
                score(s, q, Memory::streamed(at, K));
                // The next product needs the registers of the first.
                if (!first) await_products<1>(dq), Memory::release(last);
                score(grad, d_out, Memory::streamed(at, V));
                pass_turn(warp);
                await_products<1>(s);
                rows.weigh(s, patch);
                await_products<0>(grad);
                rows.differentiate(grad, s, patch);
                pack(grads, grad);
                last = at;
                at.advance();
            };
            take_step(0, true);
#pragma unroll 1
            for (int step = 1; step < steps; ++step) take_step(step, false);
            accumulate(dq, grads, Memory::streamed(last, K));
            await_products<0>(dq);
            Memory::release(last);
        }
        Memory::skip(blocks.count - steps, at, warp);
        rows.write(dq);
    };
    Memory::template run<false>(p, counter, produce, consume);
}

template <int D, Extras EXTRAS>
INLINE void key_grad(const Problem& p, const Maps& maps, int* counter) {
    constexpr int N = backward_step(D, EXTRAS), STAGES = 32768 / (N * D), Q = 0, D_OUT = 1;
    constexpr bool IN_REGISTERS = D == 64 && N == 64;
    using Memory = Shared<D, 2, N, STAGES, 1, true>;
    const auto produce = [&](const Work& w, Slot<STAGES>& at) {
        copy_tile<D>(Memory::held(0), maps.k, w.head, w.key_start + w.row, Memory::held_full());
        copy_tile<D>(Memory::held(1), maps.v, w.head, w.key_start + w.row, Memory::held_full());
        const Blocks blocks = w.queries_seeing<N>(p, w.row, w.row + TILE);
#pragma unroll 1
        for (QuerySteps<N> step(p, w, blocks); step.query >= blocks.first * N; step.advance(), at.advance()) {
            const Barrier done = Memory::claim(at, 0);
            copy_tile<D>(Memory::streamed(at, Q), maps.q, step.head, w.query_start + step.query, done);
            copy_tile<D>(Memory::streamed(at, D_OUT), maps.d_out, step.head, w.query_start + step.query, done);
            copy_bytes(__cvta_generic_to_shared(Memory::statistics(at)), w.statistics(p, step.head, step.query),
                       Memory::STATISTICS_BYTES, done);
        }
    };
    const auto consume = [&](const Work& w, Slot<STAGES>& at, int warp) {
        const Held<D, IN_REGISTERS * D> k(Memory::held(0), 16 * warp), v(Memory::held(1), 16 * warp);
        const Blocks blocks = w.queries_seeing<N>(p, w.row, w.row + TILE);
        // The warpgroup stops after the first block that sees its own rows.
        const Blocks own = w.queries_seeing<N>(p, w.row + warp / 4 * 64, w.row + warp / 4 * 64 + 64);
        const int own_blocks = own.count ? blocks.first + blocks.count - own.first : 0;
        if (IN_REGISTERS || !own_blocks) Memory::release_held();
        const KeyGradRows<N, EXTRAS> rows{p, w, w.row + 16 * warp};
        float dk[D / 2] = {}, dv[D / 2] = {};
        if (own_blocks) {
            uint32_t weights[N / 4], grads[N / 4];
            QuerySteps<N> step(p, w, blocks);
            auto last = at;
            const auto sum = [&] {
                accumulate(dv, weights, Memory::streamed(last, D_OUT));
                accumulate(dk, grads, Memory::streamed(last, Q));
            };
            const auto take_step = [&](bool first) {
                const auto patch = rows.patch(step);
                float s[N / 2], grad[N / 2];
                Memory::await(at);
                take_turn(warp);
                if (!first) sum();
                score(s, k, Memory::streamed(at, Q));
                // The next product needs the registers of the sums' weights.
                if (!first) await_products<1>(dk, dv), Memory::release(last);
                score(grad, v, Memory::streamed(at, D_OUT));
                pass_turn(warp);
                await_products<1>(s);
                rows.weigh(s, patch, Memory::statistics(at));
                // ptxas moves a wait for products to the top of its basic block. A wait for a stage, even a full one,
                // ends the block, so that the exponentials overlap the product. Wide heads are faster without.
                if (D == 64) pin(s), Memory::await(at);
                await_products<0>(grad);
                rows.differentiate(grad, s, patch, Memory::statistics(at));
                pack(weights, s);
                pack(grads, grad);
                last = at;
                at.advance();
                step.advance();
            };
            take_step(true);
#pragma unroll 1
            while (step.query >= own.first * N) take_step(false);
            if (!IN_REGISTERS) Memory::release_held();
            sum();
            await_products<0>(dk, dv);
            Memory::release(last);
        }
        Memory::skip((blocks.count - own_blocks) * p.group(), at, warp);
        rows.write_keys(dk), rows.write_values(dv);
    };
    Memory::template run<true>(p, counter, produce, consume);
}

}  // namespace

#define KERNEL(pass, D, name, EXTRAS)                                                                       \
    extern "C" __global__ void __launch_bounds__(THREADS, 1)                                                \
        pass##_##D##name(const __grid_constant__ Problem p, const __grid_constant__ Maps maps, int* counter) { \
        pass<D, EXTRAS>(p, maps, counter);                                                                  \
    }
#define KERNELS(pass, D) KERNEL(pass, D, , NONE) KERNEL(pass, D, _bias, BIAS) KERNEL(pass, D, _extras, BIAS | DROPOUT)

KERNELS(forward, 64)
KERNELS(forward, 128)
KERNELS(query_grad, 64)
KERNELS(query_grad, 128)
KERNELS(key_grad, 64)
KERNELS(key_grad, 128)
KERNEL(forward, 128, _cap, CAP)
KERNEL(query_grad, 128, _cap, CAP)
KERNEL(key_grad, 128, _cap, CAP)
