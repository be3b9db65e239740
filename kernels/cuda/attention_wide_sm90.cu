// Attention in 16 bits on Hopper, for heads of up to 256 elements.
//
// Two held tiles take more than half of the shared memory, so a step streams only 32 rows. A consumer waits for each of
// its products, while the other keeps the tensor cores busy.
#include "attention_pipeline.cuh"
#include "attention_wide.cuh"

namespace {

template <Pass PASS, Extras EXTRAS>
INLINE void run(const Problem& p, const Maps& maps, int* counter) {
    constexpr bool BY_KEYS = holds_keys(PASS), TWO = holds_two(PASS);
    constexpr int D = SLICE, N = 32, STAGES = TWO ? 3 : 5;
    // Scores of so few rows wait for shared memory, unless their held operand comes from registers.
    constexpr int COPIED = PASS == VALUE_GRAD ? D : PASS == FORWARD ? 192 : 128;
    using Memory = Shared<D, 1 + TWO, N, STAGES, 1, BY_KEYS>;
    const auto produce = [&](const Work& w, Slot<STAGES>& at) {
        const int held = (BY_KEYS ? w.key_start : w.query_start) + w.row;
        copy_tile<D, N>(Memory::held(0), BY_KEYS ? maps.k : maps.q, w.head, held, Memory::held_full());
        if (TWO) copy_tile<D, N>(Memory::held(1), BY_KEYS ? maps.v : maps.d_out, w.head, held, Memory::held_full());
        const Steps<PASS, N> steps(p, w, w.row, TILE);
#pragma unroll 1
        for (auto step = steps.first(); steps.has(step); steps.advance(step), at.advance()) {
            const Barrier done = Memory::claim(at, 0);
            const int token = (BY_KEYS ? w.query_start : w.key_start) + step.row;
            copy_tile<D, N>(Memory::streamed(at, 0), BY_KEYS ? maps.q : maps.k, step.head, token, done);
            copy_tile<D, N>(Memory::streamed(at, 1), BY_KEYS ? maps.d_out : maps.v, step.head, token, done);
            if (BY_KEYS)
                copy_bytes(__cvta_generic_to_shared(Memory::statistics(at)), w.statistics(p, step.head, step.row),
                           Memory::STATISTICS_BYTES, done);
        }
    };
    const auto consume = [&](const Work& w, Slot<STAGES>& at, int warp) {
        WideRows<PASS, N, EXTRAS> rows(p, w, w.row + 16 * warp);
        const Held<D, COPIED> first(Memory::held(0), 16 * warp);
        const Held<D, 0> second(Memory::held(TWO), 16 * warp);
        if (COPIED == D) Memory::release_held();
        const Steps<PASS, N> steps(p, w, w.row, TILE), own(p, w, w.row + warp / 4 * 64, 64);
        float sums[D / 2] = {};
#pragma unroll 1
        for (auto step = steps.first(); steps.has(step); steps.advance(step), at.advance()) {
            Memory::await(at);
            if (own.has(step)) {
                float s[N / 2], grad[N / 2] = {};
                score(s, first, Memory::streamed(at, 0));
                if (TWO) score(grad, second, Memory::streamed(at, 1)), await_products<0>(s, grad);
                else await_products<0>(s);
                uint32_t weights[N / 4];
                rows.weigh(weights, s, grad, sums, step, Memory::statistics(at));
                accumulate(sums, weights, Memory::streamed(at, !TWO));
                await_products<0>(sums);
            }
            Memory::release(at);
        }
        if (COPIED < D) Memory::release_held();
        rows.write(sums, 0);
    };
    Memory::template run<BY_KEYS>(p, counter, produce, consume);
}

}  // namespace

#define KERNEL(name, PASS, EXTRAS)                                                                  \
    extern "C" __global__ void __launch_bounds__(THREADS, 1)                                        \
        name(const __grid_constant__ Problem p, const __grid_constant__ Maps maps, int* counter) {  \
        run<PASS, EXTRAS>(p, maps, counter);                                                        \
    }
#define KERNELS(pass, PASS) KERNEL(pass##_256, PASS, NONE) KERNEL(pass##_256_cap, PASS, CAP)

KERNELS(forward, FORWARD)
KERNELS(query_grad, QUERY_GRAD)
KERNELS(key_grad, KEY_GRAD)
KERNELS(value_grad, VALUE_GRAD)
