// Grouped products in 16 bits on Hopper.
//
// One block runs on each multiprocessor and takes tiles of 128 x 256. One thread keeps a ring of stages filled through
// the copy engine, and runs ahead into the next tile while two warpgroups, with 64 rows each, write the last one.
#include "grouped_tiles.cuh"
#include "hopper.cuh"

// As (column, row, group), in boxes of 64 x 64.
struct Maps {
    TensorMap a, b;
};

namespace {

// A stage has 64 terms: two boxes of a, then four of b. `src/experts/grouped_cuda.rs` has the size of them all.
constexpr int WIDTH = 256, STAGES = 4, BOX_BYTES = 64 * 64 * 2, STAGE_BYTES = 6 * BOX_BYTES;
constexpr int PRODUCER_WARPS = 4, CONSUMER_WARPS = 8, THREADS = 32 * (PRODUCER_WARPS + CONSUMER_WARPS);

INLINE Barrier full(int stage) { return {shared_address(STAGES * STAGE_BYTES + 16 * stage)}; }
INLINE Barrier empty(int stage) { return {full(stage).address + 8}; }
INLINE uint32_t box(int stage, int index) { return shared_address(stage * STAGE_BYTES + index * BOX_BYTES); }

template <Form FORM>
INLINE void produce(const Grouped& p, const Maps& maps) {
    const Jobs<FORM, WIDTH> jobs(p);
    Slot<STAGES> at;
    for (int index = blockIdx.x; index < jobs.count; index += gridDim.x) {
        const Job job = jobs[index];
        for (int term = job.first; term < job.end; term += 64, at.advance()) {
            empty(at.stage).wait(at.lap ^ 1);
            full(at.stage).expect(STAGE_BYTES);
            UNROLL for (int i = 0; i < 6; ++i) {
                const bool is_a = i < 2, is_down = is_a ? FORM == OVER_ROWS : FORM != ALONG;
                const int line = is_a ? job.row + 64 * i : job.column + 64 * (i - 2);
                copy_box(box(at.stage, i), is_a ? maps.a : maps.b, is_down ? line : term, is_down ? term : line,
                         is_a || FORM == OVER_ROWS ? 0 : job.group, full(at.stage));
            }
        }
    }
}

template <Form FORM>
INLINE void consume(const Grouped& p, int warp) {
    constexpr bool A_DOWN = FORM == OVER_ROWS, B_DOWN = FORM != ALONG;
    const Jobs<FORM, WIDTH> jobs(p);
    Slot<STAGES> at;
    for (int index = blockIdx.x; index < jobs.count; index += gridDim.x) {
        const Job job = jobs[index];
        const int steps = uniform((job.end - job.first + 63) / 64);
        float sums[WIDTH / 2] = {};
        int last = 0;
        pin(sums);
#pragma unroll 1
        for (int step = 0; step < steps; ++step, last = at.stage, at.advance()) {
            const Swizzled<64> a{box(at.stage, warp / 4)}, b{box(at.stage, 2)};
            full(at.stage).wait(at.lap);
            begin_products();
            UNROLL for (int k = 0; k < 64; k += 16)
                wgmma<true, B_DOWN, A_DOWN>(sums, A_DOWN ? describe(a, k, 0) : describe(a, 0, k),
                                            B_DOWN ? describe(b, k, 0) : describe(b, 0, k));
            commit_products();
            await_products<1>();
            if (step) empty(last).arrive_as_warp();
        }
        await_products<0>(sums);
        if (steps) empty(last).arrive_as_warp();
        write_result(p, job.group, job.row + 16 * warp, job.column, sums);
    }
}

template <Form FORM>
INLINE void multiply(const Grouped& p, const Maps& maps) {
    if (threadIdx.x < STAGES) {
        full(threadIdx.x).init(1), empty(threadIdx.x).init(CONSUMER_WARPS);
        asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
    }
    __syncthreads();
    const int warp = uniform(threadIdx.x / 32) - PRODUCER_WARPS;
    if (warp < 0) {
        asm volatile("setmaxnreg.dec.sync.aligned.u32 40;");
        if (threadIdx.x == 0) produce<FORM>(p, maps);
    } else {
        asm volatile("setmaxnreg.inc.sync.aligned.u32 232;");
        consume<FORM>(p, warp);
    }
}

}  // namespace

#define KERNEL(name, FORM)                                                            \
    extern "C" __global__ void __launch_bounds__(THREADS, 1)                          \
        name(const __grid_constant__ Grouped p, const __grid_constant__ Maps maps) {  \
        multiply<FORM>(p, maps);                                                      \
    }

KERNEL(along, ALONG)
KERNEL(down, DOWN)
KERNEL(over_rows, OVER_ROWS)
