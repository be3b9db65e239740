// Attention in 16 bits for heads of any width, on the tensor cores of compute capability 8.0 and later.
//
// No tile of a wide head fits into 99 KB of shared memory beside the others, so the held rows are streamed too, 64
// columns at a time, as in a GEMM. Each 256 columns of a result have a block of their own, which works out all scores.
#include "attention_wide.cuh"
#include "mma.cuh"

namespace {

// A stage takes 64 columns of both sides, or a slice of the summed operand. `src/attention/cuda.rs` has the size.
constexpr int THREADS = 256, N = 64, STAGES = 3, STAGE_BYTES = N * SLICE * 2, STREAMED_AT = TILE * 64 * 2;

template <Pass PASS>
INLINE void run(const Problem& p) {
    constexpr bool BY_KEYS = holds_keys(PASS), TWO = holds_two(PASS);
    const Work w = locate<BY_KEYS>(p, blockIdx.x);
    const Steps<PASS, N> steps(p, w, w.row, TILE);
    const int slice = blockIdx.y * SLICE, panels[2] = {(p.q.width + 63) / 64, TWO ? (p.v.width + 63) / 64 : 0};
    const int held_rows = (BY_KEYS ? w.key_length : w.query_length) - w.row;

    auto next = steps.first();
    int next_part = 0, filled = 0, used = 0;
    const auto fetch = [&] {
        if (steps.has(next)) {
            const uint32_t stage = shared_address(filled * STAGE_BYTES);
            const bool is_sum = next_part == panels[0] + panels[1], is_second = is_sum ? !TWO : next_part >= panels[0];
            const View& of_queries = is_second ? p.d_out : p.q;
            const View& of_keys = is_second ? p.v : p.k;
            const View &held = BY_KEYS ? of_keys : of_queries, &streamed = BY_KEYS ? of_queries : of_keys;
            const int column = is_sum ? slice : 64 * (next_part - is_second * panels[0]);
            const int rows = (BY_KEYS ? w.query_length : w.key_length) - next.row, columns = streamed.width - column;
            const Half* from = streamed.at<Half>((BY_KEYS ? w.query_start : w.key_start) + next.row, next.head, column);
            if (is_sum) {
                copy_rows<THREADS, SLICE>(Swizzled<N>{stage}, from, streamed.stride, rows, columns);
                next_part = 0, steps.advance(next);
            } else {
                const Half* own = held.at<Half>((BY_KEYS ? w.key_start : w.query_start) + w.row, w.head, column);
                copy_rows<THREADS, 64>(Swizzled<TILE>{stage}, own, held.stride, held_rows, columns);
                copy_rows<THREADS, 64>(Swizzled<N>{stage + STREAMED_AT}, from, streamed.stride, rows, columns);
                ++next_part;
            }
        }
        commit_copies();
        filled = (filled + 1) % STAGES;
    };
    const auto take_stage = [&] {
        await_earlier_copies();
        fetch();
        const uint32_t stage = shared_address(used * STAGE_BYTES);
        used = (used + 1) % STAGES;
        return stage;
    };
    const auto score_pair = [&](float (&s)[N / 2], int count) {
#pragma unroll 1
        for (int panel = 0; panel < count; ++panel) {
            const uint32_t stage = take_stage();
            score<64>(s, Swizzled<TILE>{stage}, Swizzled<N>{stage + STREAMED_AT});
        }
    };
    fetch(), fetch();

    WideRows<PASS, N, DROPOUT | CAP> rows(p, w, w.row + warp_row());
    float sums[SLICE / 2] = {};
#pragma unroll 1
    for (auto step = steps.first(); steps.has(step); steps.advance(step)) {
        float s[N / 2] = {}, grad[N / 2] = {};
        score_pair(s, panels[0]);
        if (TWO) score_pair(grad, panels[1]);
        uint32_t weights[N / 4];
        rows.weigh(weights, s, grad, sums, step, BY_KEYS ? w.statistics(p, step.head, step.row) : nullptr);
        accumulate(sums, weights, Swizzled<N>{take_stage()});
    }
    rows.write(sums, slice);
}

}  // namespace

#define KERNEL(name, PASS) \
    extern "C" __global__ void __launch_bounds__(THREADS, 1) name(const __grid_constant__ Problem p) { run<PASS>(p); }

KERNEL(forward, FORWARD)
KERNEL(query_grad, QUERY_GRAD)
KERNEL(key_grad, KEY_GRAD)
KERNEL(value_grad, VALUE_GRAD)
