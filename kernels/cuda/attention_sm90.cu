// Attention in 16 bits on Hopper.
//
// One block runs on each multiprocessor, and takes work items from a counter until none is left. One thread produces:
// it finds the next item and keeps a ring of stages filled through the copy engine. Two warpgroups consume, 64 held
// rows each. A consumer starts the last step's sums together with this step's scores, and the two take turns at that,
// so that one exponentiates while the other multiplies.
//
// A tile that overhangs its sample holds the next sample's rows. They are weighed by zero.
#include "attention_hopper.cuh"
#include "attention_rows.cuh"

// The operands that the copy engine reads.
struct Maps {
    TensorMap q, k, v, out, d_out;
};

namespace {

// `src/attention/cuda.rs` asks for this much.
constexpr int SHARED_BYTES = 227 * 1024;
constexpr int PRODUCER_WARPS = 4, CONSUMER_WARPS = 8, THREADS = 32 * (PRODUCER_WARPS + CONSUMER_WARPS);

// Consumer warps count from 0. Named barrier 1 + n admits warpgroup n to the tensor cores.
INLINE void take_turn(int warp) { asm volatile("bar.sync %0, 256;" ::"r"(1 + warp / 4) : "memory"); }
INLINE void pass_turn(int warp) { asm volatile("bar.arrive %0, 256;" ::"r"(2 - warp / 4) : "memory"); }

// The position in a ring of stages, and the parity of the lap.
template <int STAGES>
struct Slot {
    int stage = 0, lap = 0;

    INLINE void advance() {
        if (++stage == STAGES) stage = 0, lap ^= 1;
    }
};

// The shared memory of a pass: HELD tiles, and stages of two tiles of N rows and perhaps statistics.
// Barriers come in pairs, `full` and `free`: one pair for the held tiles, and PARTS for a stage.
template <int D, int HELD, int N, int STAGES, int PARTS, bool WITH_STATISTICS>
struct Shared {
    static constexpr int HELD_BYTES = TILE * D * 2, STREAMED_BYTES = N * D * 2;
    static constexpr int STATISTICS_BYTES = WITH_STATISTICS * N * STATISTICS * 4;
    static constexpr int STREAMED_AT = HELD * HELD_BYTES, STATISTICS_AT = STREAMED_AT + STAGES * 2 * STREAMED_BYTES;
    static constexpr int WORK_AT = STATISTICS_AT + STAGES * STATISTICS_BYTES, BARRIERS_AT = WORK_AT + 32;
    static constexpr int BARRIER_PAIRS = 1 + STAGES * PARTS;
    static_assert(sizeof(Work) <= 32 && BARRIERS_AT + 16 * BARRIER_PAIRS <= SHARED_BYTES);
    using Position = Slot<STAGES>;

    static INLINE char* base() {
        extern __shared__ __align__(1024) char memory[];
        return memory;
    }
    static INLINE uint32_t address(int offset) { return uint32_t(__cvta_generic_to_shared(base())) + offset; }
    static INLINE Swizzled<TILE> held(int which) { return {address(which * HELD_BYTES)}; }
    static INLINE Swizzled<N> streamed(Position at, int which) {
        return {address(STREAMED_AT + (2 * at.stage + which) * STREAMED_BYTES)};
    }
    static INLINE float* statistics(Position at) {
        return reinterpret_cast<float*>(base() + STATISTICS_AT + at.stage * STATISTICS_BYTES);
    }
    static INLINE Work& work() { return *reinterpret_cast<Work*>(base() + WORK_AT); }
    static INLINE Barrier barrier(int pair, int which) { return {address(BARRIERS_AT + 16 * pair + 8 * which)}; }
    static INLINE Barrier held_full() { return barrier(0, 0); }
    static INLINE Barrier held_free() { return barrier(0, 1); }
    static INLINE Barrier full(Position at, int part) { return barrier(1 + at.stage * PARTS + part, 0); }
    static INLINE Barrier free(Position at, int part) { return barrier(1 + at.stage * PARTS + part, 1); }

    static INLINE void await(Position at, int part = 0) { full(at, part).wait(at.lap); }

    // compute-sanitizer takes a thread's reads to be over only once that thread has arrived. So every thread releases
    // what threads read, and a warp releases as one what only the tensor cores read.
    static INLINE void release_held() { held_free().arrive(); }
    static INLINE void release(Position at, int part = 0) {
        if (WITH_STATISTICS) free(at, part).arrive();
        else free(at, part).arrive_as_warp();
    }

    // Passes over steps of which the warpgroup's own rows see nothing.
    static INLINE void skip(int steps, Position& at, int warp) {
#pragma unroll 1
        for (int step = 0; step < steps; ++step, at.advance()) {
            UNROLL for (int part = 0; part < PARTS; ++part) await(at, part), release(at, part);
            take_turn(warp), pass_turn(warp);
        }
    }

    // For the producer: waits for room, and returns the barrier that the part's copies report to.
    static INLINE Barrier claim(Position at, int part) {
        free(at, part).wait(at.lap ^ 1);
        full(at, part).expect(2 / PARTS * STREAMED_BYTES + STATISTICS_BYTES);
        return full(at, part);
    }

    // Runs the block. For each work item, `produce(work, position)` starts its copies, and `consume(work, position,
    // warp)` uses them and releases the held tiles. Both advance the position by the item's steps.
    template <bool BY_KEYS, typename Produce, typename Consume>
    static INLINE void run(const Problem& p, int* counter, Produce produce, Consume consume) {
        if (threadIdx.x < BARRIER_PAIRS) {
            barrier(threadIdx.x, 0).init(1);
            barrier(threadIdx.x, 1).init(CONSUMER_WARPS * (threadIdx.x == 0 || WITH_STATISTICS ? 32 : 1));
            asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
        }
        __syncthreads();
        const int warp = uniform(threadIdx.x / 32) - PRODUCER_WARPS;
        Position at;
        if (warp < 0) {
            asm volatile("setmaxnreg.dec.sync.aligned.u32 24;");
            if (threadIdx.x > 0) return;
            const int items = BY_KEYS ? p.keys.tile_count * p.kv_heads : p.queries.tile_count * p.heads;
            int lap = 0;
            for (int item = blockIdx.x; item < items; item = gridDim.x + atomicAdd(counter, 1), lap ^= 1) {
                const Work w = locate<BY_KEYS>(p, item);
                held_free().wait(lap ^ 1);
                work() = w;
                held_full().expect(HELD * HELD_BYTES);
                produce(w, at);
            }
            held_free().wait(lap ^ 1);
            work().head = -1;
            held_full().arrive();
        } else {
            asm volatile("setmaxnreg.inc.sync.aligned.u32 240;");
            if (warp >= 4) pass_turn(warp);
            for (int lap = 0;; lap ^= 1) {
                held_full().wait(lap);
                const Work& next = work();
                const Work w = {uniform(next.head), uniform(next.row), uniform(next.query_start),
                                uniform(next.query_length), uniform(next.key_start), uniform(next.key_length),
                                uniform(next.first_query_tile)};
                if (w.head < 0) break;
                at = {uniform(at.stage), uniform(at.lap)};
                consume(w, at, warp);
            }
        }
    }
};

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
        const Held<D, true> q(Memory::held(0), 16 * warp);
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
        const Held<D, true> q(Memory::held(0), 16 * warp), d_out(Memory::held(1), 16 * warp);
        rows.find_deltas(Held<D, true>(Memory::held(2), 16 * warp).pairs, d_out.pairs);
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
        const Held<D, IN_REGISTERS> k(Memory::held(0), 16 * warp), v(Memory::held(1), 16 * warp);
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
        rows.write(dk, dv);
    };
    Memory::template run<true>(p, counter, produce, consume);
}

}  // namespace

#define KERNEL(pass, D, name, EXTRAS)                                                                       \
    extern "C" __global__ void __launch_bounds__(THREADS, 1)                                                \
        pass##_##D##name(const __grid_constant__ Problem p, const __grid_constant__ Maps maps, int* counter) { \
        pass<D, EXTRAS>(p, maps, counter);                                                                  \
    }
#define KERNELS(pass, D) KERNEL(pass, D, , NONE) KERNEL(pass, D, _bias, BIAS) KERNEL(pass, D, _extras, ALL)

KERNELS(forward, 64)
KERNELS(forward, 128)
KERNELS(query_grad, 64)
KERNELS(query_grad, 128)
KERNELS(key_grad, 64)
KERNELS(key_grad, 128)
