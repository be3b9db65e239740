// Attention in true f32 arithmetic, for any type, head size and alignment.
//
// A block holds 32 rows, 4 to a warp, and streams 32 at a time. While it scores, a lane stands for a streamed row;
// while it sums, for columns of the result. Wide heads are staged 128 columns at a time, and each such slice of the
// result has its own block. The grid is (work items, parts of a tile, slices).
#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include "attention.cuh"

namespace {

constexpr int ROWS = 32, OWN = 4, THREADS = 256, SLICE = 128, COLUMNS = SLICE / 32;
// The padding spreads the lanes' rows over the banks.
using Staged = float[ROWS][SLICE + 4];

// Up to two operands that are held, and two that are streamed.
struct Shared {
    Staged held[2], streamed[2];
};

// Some rows of one head.
template <typename T>
struct Rows {
    T* first;
    size_t stride;
    int count, width;

    INLINE Rows(const View& view, int head, int start, int length, int row)
        : first(view.at<T>(start + row, head, 0)),
          stride(view.stride),
          count(length - row),
          width(view.width) {}

    INLINE void stage(Staged& to, int slice) const {
        const int column = slice + threadIdx.x % SLICE;
#pragma unroll 4
        for (int row = threadIdx.x / SLICE; row < ROWS; row += THREADS / SLICE)
            to[row][column - slice] = row < count && column < width ? float(first[row * stride + column]) : 0.f;
    }

    INLINE void write(int row, const float (&sums)[COLUMNS], float factor) const {
#pragma unroll
        for (int i = 0; i < COLUMNS; ++i) {
            const int column = blockIdx.z * SLICE + i * 32 + threadIdx.x % 32;
            if (row < count && column < width) first[row * stride + column] = T(sums[i] * factor);
        }
    }
};

INLINE Shared& shared() {
    extern __shared__ float4 memory[];
    return *reinterpret_cast<Shared*>(memory);
}

INLINE int own_row(int i) { return threadIdx.x / 32 * OWN + i; }

// dots[n][i] = own row i of held[n] times the lane's row of streamed[n]. It leaves the block's slice of both streamed
// operands staged.
template <int PAIRS, typename T>
INLINE void score(float (&dots)[PAIRS][OWN], const Rows<T> (&held)[PAIRS], const Rows<T> (&streamed)[2],
                  bool first_step) {
    Shared& memory = shared();
    for (int turn = 1; turn <= gridDim.z; ++turn) {
        const int slice = (blockIdx.z + turn) % gridDim.z * SLICE;
        __syncthreads();
#pragma unroll
        for (int n = 0; n < 2; ++n) {
            if (n < PAIRS && (first_step || gridDim.z > 1)) held[n].stage(memory.held[n], slice);
            streamed[n].stage(memory.streamed[n], slice);
        }
        __syncthreads();
#pragma unroll 2
        for (int column = 0; column < min(SLICE, max(held[0].width, held[PAIRS - 1].width) - slice); column += 4) {
#pragma unroll
            for (int n = 0; n < PAIRS; ++n) {
                const float4 b = *reinterpret_cast<float4*>(&memory.streamed[n][threadIdx.x % 32][column]);
#pragma unroll
                for (int i = 0; i < OWN; ++i) {
                    const float4 a = *reinterpret_cast<float4*>(&memory.held[n][own_row(i)][column]);
                    dots[n][i] += a.x * b.x + a.y * b.y + a.z * b.z + a.w * b.w;
                }
            }
        }
    }
}

// sums[i] += the streamed rows, each times its lane's weights[i].
INLINE void accumulate(float (&sums)[OWN][COLUMNS], const float (&weights)[OWN], const Staged& streamed) {
    // Summing a step apart keeps the rounding of long samples small.
    float step[OWN][COLUMNS] = {};
#pragma unroll 2
    for (int row = 0; row < ROWS; ++row) {
#pragma unroll
        for (int i = 0; i < OWN; ++i) {
            const float weight = __shfl_sync(WARP, weights[i], row);
#pragma unroll
            for (int c = 0; c < COLUMNS; ++c) step[i][c] += weight * streamed[row][c * 32 + threadIdx.x % 32];
        }
    }
#pragma unroll
    for (int i = 0; i < OWN * COLUMNS; ++i) sums[i / COLUMNS][i % COLUMNS] += step[i / COLUMNS][i % COLUMNS];
}

// The score in base 2, or minus infinity if the query does not see the key.
INLINE float exponent(const Problem& p, const Work& w, int head, int query, int key, float dot) {
    const int distance = key - query - w.offset();
    if (query >= w.query_length || key >= w.key_length || distance < p.min_distance || distance > p.max_distance)
        return -CUDART_INF_F;
    if (p.cap != 0.f) return __fmul_rn(tanhf(dot * (p.scale * p.inverse_cap)), p.cap * LOG2_E);
    // Never fused with a later subtraction, so that every pass rounds it alike.
    return __fmul_rn(fmaf(dot, p.scale, p.bias ? p.bias[p.bias_entry(head, distance)] : 0.f), LOG2_E);
}

INLINE float cap_slope(const Problem& p, float dot) {
    const float tanh = p.cap != 0.f ? tanhf(dot * (p.scale * p.inverse_cap)) : 0.f;
    return 1.f - tanh * tanh;
}

INLINE float dropout_factor(const Problem& p, const Work& w, int head, int query, int key) {
    if (!p.token_keys || query >= w.query_length) return 1.f;
    const uint32_t seed = mask_seed(p, w.query_start + query);
    return dropout_keeps(seed, mask_column(head, key), p.threshold) ? p.keep_scale : 0.f;
}

template <typename T>
INLINE void forward(const Problem& p) {
    const Work w = locate<false>(p, blockIdx.x);
    const int row = w.row + blockIdx.y * ROWS, lane = threadIdx.x % 32;
    const auto of_queries = [&](const View& view) {
        return Rows<T>(view, w.head, w.query_start, w.query_length, row);
    };
    float sums[OWN][COLUMNS] = {}, maxima[OWN], totals[OWN] = {};
    for (float& maximum : maxima) maximum = -CUDART_MAX_NORMAL_F;

    const Blocks blocks = w.keys_seen<ROWS>(p, row, row + ROWS);
    for (int step = 0; step < blocks.count; ++step) {
        const int key = (blocks.first + step) * ROWS;
        const auto of_keys = [&](const View& view) {
            return Rows<T>(view, w.head / p.group(), w.key_start, w.key_length, key);
        };
        float dots[1][OWN] = {}, weights[OWN];
        score<1, T>(dots, {of_queries(p.q)}, {of_keys(p.k), of_keys(p.v)}, step == 0);
#pragma unroll
        for (int i = 0; i < OWN; ++i) {
            const float x = exponent(p, w, w.head, row + own_row(i), key + lane, dots[0][i]);
            const float maximum = fmaxf(maxima[i], warp_max(x)), correction = exp2f(maxima[i] - maximum);
            const float weight = exp2f(x - maximum);
            maxima[i] = maximum;
            totals[i] = totals[i] * correction + weight;
            weights[i] = weight * dropout_factor(p, w, w.head, row + own_row(i), key + lane);
            for (float& sum : sums[i]) sum *= correction;
        }
        accumulate(sums, weights, shared().streamed[1]);
    }
#pragma unroll
    for (int i = 0; i < OWN; ++i) {
        const float2 normal = normalise(p, w.head, maxima[i], warp_sum(totals[i]));
        const int query = row + own_row(i);
        of_queries(p.out).write(own_row(i), sums[i], normal.y);
        if (query < w.query_length && lane == 0 && blockIdx.z == 0) p.lse[w.lse_index(p, query)] = normal.x;
    }
}

template <typename T>
INLINE void query_grad(const Problem& p) {
    const Work w = locate<false>(p, blockIdx.x);
    const int row = w.row + blockIdx.y * ROWS, lane = threadIdx.x % 32;
    const auto of_queries = [&](const View& view) {
        return Rows<T>(view, w.head, w.query_start, w.query_length, row);
    };
    float sums[OWN][COLUMNS] = {}, lse[OWN] = {}, delta[OWN] = {};
#pragma unroll
    for (int i = 0; i < OWN; ++i) {
        const int query = row + own_row(i);
        const bool is_there = query < w.query_length;
        const T* out = p.out.at<T>(w.query_start + query, w.head, 0);
        const T* d_out = p.d_out.at<T>(w.query_start + query, w.head, 0);
#pragma unroll 1
        for (int column = lane; is_there && column < p.out.width; column += 32)
            delta[i] += float(out[column]) * float(d_out[column]);
        delta[i] = warp_sum(delta[i]);
        lse[i] = is_there ? p.lse[w.lse_index(p, query)] : CUDART_INF_F;
        if (lane == 0 && blockIdx.z == 0) {
            w.statistics(p, w.head, query)[LSE] = lse[i];
            w.statistics(p, w.head, query)[DELTA] = delta[i];
        }
    }

    // See "The ends of the bias" in `attention.cuh`.
    double ends[2] = {};
    float residues[OWN] = {}, end_weights[OWN][2] = {};
    const Blocks blocks = w.keys_seen<ROWS>(p, row, row + ROWS);
    for (int step = 0; step < blocks.count; ++step) {
        const int key = (blocks.first + step) * ROWS;
        const auto of_keys = [&](const View& view) {
            return Rows<T>(view, w.head / p.group(), w.key_start, w.key_length, key);
        };
        float dots[2][OWN] = {}, grads[OWN];
        score<2, T>(dots, {of_queries(p.q), of_queries(p.d_out)}, {of_keys(p.k), of_keys(p.v)}, step == 0);
#pragma unroll
        for (int i = 0; i < OWN; ++i) {
            const int query = row + own_row(i), distance = key + lane - query - w.offset();
            const float weight = exp2f(exponent(p, w, w.head, query, key + lane, dots[0][i]) - lse[i]);
            grads[i] = weight * (dots[1][i] * dropout_factor(p, w, w.head, query, key + lane) - delta[i]);
            grads[i] *= cap_slope(p, dots[0][i]);
            if (!p.bias || blockIdx.z > 0 || weight == 0.f) continue;
            residues[i] += grads[i];
            if (distance <= -p.radius) ends[0] += grads[i], end_weights[i][0] += weight;
            else if (distance >= p.radius) ends[1] += grads[i], end_weights[i][1] += weight;
            else atomicAdd(p.bias_grad + p.bias_entry(w.head, distance), double(grads[i]));
        }
        accumulate(sums, grads, shared().streamed[0]);
    }
#pragma unroll
    for (int i = 0; i < OWN; ++i) {
        of_queries(p.dq).write(own_row(i), sums[i], p.scale);
        const float residue = warp_sum(residues[i]);
        ends[0] -= residue * end_weights[i][0];
        ends[1] -= residue * end_weights[i][1];
    }
    if (ends[0] != 0.0) atomicAdd(p.bias_grad + p.bias_entry(w.head, -p.radius), ends[0]);
    if (ends[1] != 0.0) atomicAdd(p.bias_grad + p.bias_entry(w.head, p.radius), ends[1]);
}

template <typename T>
INLINE void key_grad(const Problem& p) {
    const Work w = locate<true>(p, blockIdx.x);
    const int row = w.row + blockIdx.y * ROWS;
    const auto of_keys = [&](const View& view) { return Rows<T>(view, w.head, w.key_start, w.key_length, row); };
    float dk[OWN][COLUMNS] = {}, dv[OWN][COLUMNS] = {};

    const Blocks blocks = w.queries_seeing<ROWS>(p, row, row + ROWS);
    for (int step = 0; step < blocks.count * p.group(); ++step) {
        const int head = w.head * p.group() + step % p.group();
        const int first = (blocks.first + step / p.group()) * ROWS, query = first + threadIdx.x % 32;
        const auto of_queries = [&](const View& view) {
            return Rows<T>(view, head, w.query_start, w.query_length, first);
        };
        float dots[2][OWN] = {}, weights[OWN], grads[OWN];
        score<2, T>(dots, {of_keys(p.k), of_keys(p.v)}, {of_queries(p.q), of_queries(p.d_out)}, step == 0);
        const float* statistics = w.statistics(p, head, query);
        const float lse = query < w.query_length ? statistics[LSE] : 0.f;
        const float delta = query < w.query_length ? statistics[DELTA] : 0.f;
#pragma unroll
        for (int i = 0; i < OWN; ++i) {
            const float weight = exp2f(exponent(p, w, head, query, row + own_row(i), dots[0][i]) - lse);
            const float factor = dropout_factor(p, w, head, query, row + own_row(i));
            weights[i] = weight * factor;
            grads[i] = weight * (dots[1][i] * factor - delta) * cap_slope(p, dots[0][i]);
        }
        accumulate(dk, grads, shared().streamed[0]);
        accumulate(dv, weights, shared().streamed[1]);
    }
#pragma unroll
    for (int i = 0; i < OWN; ++i) {
        of_keys(p.dk).write(own_row(i), dk[i], p.scale);
        of_keys(p.dv).write(own_row(i), dv[i], 1.f);
    }
}

}  // namespace

// A block takes a head's statistics, which any form's query_grad has written.
extern "C" __global__ void __launch_bounds__(1024) sink_grad(const __grid_constant__ Problem p, float* grads) {
    __shared__ float sums[32];
    const size_t queries = size_t(p.queries.tile_count) * TILE;
    float sum = 0.f;
    for (size_t query = threadIdx.x; query < queries; query += blockDim.x) {
        const float* statistics = p.statistics + (blockIdx.x * queries + query / 8 * 8) * STATISTICS + query % 8;
        sum -= exp2f(p.sinks[blockIdx.x] * LOG2_E - statistics[LSE]) * statistics[DELTA];
    }
    sum = warp_sum(sum);
    if (threadIdx.x % 32 == 0) sums[threadIdx.x / 32] = sum;
    __syncthreads();
    sum = warp_sum(sums[threadIdx.x % 32]);
    if (threadIdx.x == 0) grads[blockIdx.x] = sum;
}

#define KERNEL(pass, name, T)                                                                                \
    extern "C" __global__ void __launch_bounds__(THREADS) pass##_##name(const __grid_constant__ Problem p) { \
        pass<T>(p);                                                                                          \
    }
#define KERNELS(name, T) KERNEL(forward, name, T) KERNEL(query_grad, name, T) KERNEL(key_grad, name, T)

KERNELS(f32, float)
KERNELS(bf16, __nv_bfloat16)
KERNELS(f16, __half)
