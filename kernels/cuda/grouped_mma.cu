// Grouped products in 16 bits on the tensor cores of compute capability 8.0 and later.
//
// A block takes a tile of 128 x 128, of which each warp has 32 x 64. The grid is as large as the groups can need.
#include "grouped_tiles.cuh"
#include "mma.cuh"

namespace {

// A stage has 64 terms: two boxes of a, then two of b. `src/experts/grouped_cuda.rs` has the size of them all.
constexpr int THREADS = 256, WIDTH = 128, STAGES = 3, BOX_BYTES = 64 * 64 * 2;

INLINE Swizzled<64> box(int step, int index) { return {shared_address((step % STAGES * 4 + index) * BOX_BYTES)}; }

// 16 of a box's lines, which are its rows or if IS_DOWN its columns, with their terms from 16k on.
template <bool IS_DOWN>
INLINE void load(uint32_t* operand, Swizzled<64> box, int line, int k) {
    if (IS_DOWN) box.load_transposed(operand, 16 * k, line / 16);
    else box.load(operand, line, k);
}

template <Form FORM>
INLINE void multiply(const Grouped& p) {
    constexpr bool A_DOWN = FORM == OVER_ROWS, B_DOWN = FORM != ALONG;
    const Jobs<FORM, WIDTH> jobs(p);
    if (blockIdx.x >= jobs.count) return;
    const Job job = jobs[blockIdx.x];
    const int steps = (job.end - job.first + 63) / 64, row = threadIdx.x / 64 * 32, half = threadIdx.x / 32 % 2;
    const auto fetch = [&](int step) {
        UNROLL for (int i = 0; i < 4; ++i) {
            const Operand& from = i < 2 ? p.a : p.b;
            const int line = (i < 2 ? job.row : job.column) + i % 2 * 64, term = job.first + 64 * step;
            const bool is_down = i < 2 ? A_DOWN : B_DOWN;
            const int first_row = is_down ? term : line, column = is_down ? line : term;
            if (step < steps)
                copy_rows<THREADS, 64>(box(step, i), from.at<Half>(job.group, first_row, column), from.stride,
                                       from.rows - first_row, from.columns - column);
        }
        commit_copies();
    };
    fetch(0), fetch(1);
    float sums[2][32] = {};
#pragma unroll 1
    for (int step = 0; step < steps; ++step) {
        await_earlier_copies();
        fetch(step + 2);
        UNROLL for (int k = 0; k < 4; ++k) {
            uint32_t a[2][4], b[4];
            UNROLL for (int m = 0; m < 2; ++m) load<A_DOWN>(a[m], box(step, row / 64), row % 64 + 16 * m, k);
            UNROLL for (int n = 0; n < 4; ++n) {
                load<B_DOWN>(b, box(step, 2 + half), 16 * n, k);
                UNROLL for (int m = 0; m < 2; ++m) mma(sums[m] + 8 * n, a[m], b);
            }
        }
    }
    UNROLL for (int m = 0; m < 2; ++m) write_result(p, job.group, job.row + row + 16 * m, job.column + 64 * half, sums[m]);
}

}  // namespace

#define KERNEL(name, FORM) \
    extern "C" __global__ void __launch_bounds__(THREADS, 1) name(const __grid_constant__ Grouped p) { multiply<FORM>(p); }

KERNEL(along, ALONG)
KERNEL(down, DOWN)
KERNEL(over_rows, OVER_ROWS)
