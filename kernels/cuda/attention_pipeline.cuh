// How a block of Hopper's attention kernels runs.
//
// One block runs on each multiprocessor, and takes work items from a counter until none is left. One thread produces:
// it finds the next item and keeps a ring of stages filled through the copy engine. Two warpgroups consume, 64 held
// rows each. A tile that overhangs its sample holds the next sample's rows. They are weighed by zero.
#pragma once
#include "attention.cuh"
#include "hopper.cuh"

// The operands that the copy engine reads, as (column, head, token).
struct Maps {
    TensorMap q, k, v, out, d_out;
};

// BOX is the number of tokens that the map copies at a time.
template <int D, int BOX = 64, int ROWS>
INLINE void copy_tile(Swizzled<ROWS> to, const TensorMap& map, int head, int token, Barrier done) {
    UNROLL for (int column = 0; column < D; column += 64) UNROLL for (int row = 0; row < ROWS; row += BOX)
        copy_box(to.chunk(row, column / 8), map, column, head, token + row, done);
}

// `src/attention/cuda.rs` asks for this much.
constexpr int SHARED_BYTES = 227 * 1024;
constexpr int PRODUCER_WARPS = 4, CONSUMER_WARPS = 8, THREADS = 32 * (PRODUCER_WARPS + CONSUMER_WARPS);

// Consumer warps count from 0. Named barrier 1 + n admits warpgroup n to the tensor cores.
INLINE void take_turn(int warp) { asm volatile("bar.sync %0, 256;" ::"r"(1 + warp / 4) : "memory"); }
INLINE void pass_turn(int warp) { asm volatile("bar.arrive %0, 256;" ::"r"(2 - warp / 4) : "memory"); }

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

    static INLINE Swizzled<TILE> held(int which) { return {shared_address(which * HELD_BYTES)}; }
    static INLINE Swizzled<N> streamed(Position at, int which) {
        return {shared_address(STREAMED_AT + (2 * at.stage + which) * STREAMED_BYTES)};
    }
    static INLINE float* statistics(Position at) {
        return reinterpret_cast<float*>(shared_memory() + STATISTICS_AT + at.stage * STATISTICS_BYTES);
    }
    static INLINE Work& work() { return *reinterpret_cast<Work*>(shared_memory() + WORK_AT); }
    static INLINE Barrier barrier(int pair, int which) {
        return {shared_address(BARRIERS_AT + 16 * pair + 8 * which)};
    }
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
