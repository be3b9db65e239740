// Grouped products in true f32 arithmetic, for any type, shape and alignment.
//
// A block takes a tile of 128 x 64, of which each thread has 8 x 4. The grid is as large as the groups can need.
#include "common.cuh"
#include "grouped.cuh"

namespace {

constexpr int THREADS = 256, WIDTH = 64, TERMS = 16;

// Stages TERMS terms of LINES lines, which are the operand's rows, or its columns if IS_DOWN.
template <typename T, bool IS_DOWN, int LINES>
INLINE void stage(float (&to)[TERMS][LINES + 1], const Operand& from, int group, int first_line, int first_term) {
#pragma unroll 2
    for (int index = threadIdx.x; index < TERMS * LINES; index += THREADS) {
        const int term = IS_DOWN ? index / LINES : index % TERMS, line = IS_DOWN ? index % LINES : index / TERMS;
        const int row = IS_DOWN ? first_term + term : first_line + line;
        const int column = IS_DOWN ? first_line + line : first_term + term;
        to[term][line] = row < from.rows && column < from.columns ? load<1>(from.at<T>(group, row, column))[0] : 0.f;
    }
}

template <typename T, Form FORM>
INLINE void multiply(const Grouped& p) {
    __shared__ float a[TERMS][TILE + 1], b[TERMS][WIDTH + 1];
    const Jobs<FORM, WIDTH> jobs(p);
    if (blockIdx.x >= jobs.count) return;
    const Job job = jobs[blockIdx.x];
    const int x = threadIdx.x % 16, y = threadIdx.x / 16;
    float sums[32] = {};
    for (int first = job.first; first < job.end; first += TERMS) {
        __syncthreads();
        stage<T, FORM == OVER_ROWS, TILE>(a, p.a, job.group, job.row, first);
        stage<T, FORM != ALONG, WIDTH>(b, p.b, job.group, job.column, first);
        __syncthreads();
        // Summing a step apart keeps the rounding of long sums small.
        float step[32] = {};
#pragma unroll 2
        for (int term = 0; term < TERMS; ++term)
            FOR_LANES(i, 32) step[i] += a[term][y + i / 4 * 16] * b[term][x + i % 4 * 16];
        FOR_LANES(i, 32) sums[i] += step[i];
    }
    FOR_LANES(i, 32) {
        const int row = job.row + y + i / 4 * 16, column = job.column + x + i % 4 * 16;
        if (row >= p.out.rows || column >= p.out.columns) continue;
        Pack<1> sum{sums[i]};
        if (p.bias) sum[0] += load<1>(static_cast<const T*>(p.bias) + size_t(job.group) * p.out.columns + column)[0];
        if (p.is_out_f32) store_or_add(p.out.at<float>(job.group, row, column), sum, p.accumulate);
        else store_or_add(p.out.at<T>(job.group, row, column), sum, p.accumulate);
    }
}

}  // namespace

#define PRODUCT(name, FORM, T) \
    KERNEL __launch_bounds__(THREADS) name##_##T(const __grid_constant__ Grouped p) { multiply<T, FORM>(p); }
#define PRODUCTS(T) PRODUCT(along, ALONG, T) PRODUCT(down, DOWN, T) PRODUCT(over_rows, OVER_ROWS, T)
FOR_EACH_TYPE(PRODUCTS)
