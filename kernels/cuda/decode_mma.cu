// Attention in generation on the tensor cores, for 16-bit heads of up to D elements.
//
// A block takes up to 8 query heads that share their keys, so the cache is read once for them all. Its warps take turns
// at the keys, each fetching its next keys while it weighs its values, and in the end add up their results.
#include "decode.cuh"
#include "mma.cuh"

namespace {

constexpr int WARPS = 4, HEADS = 8;

template <int D>
INLINE void decode(const Decode& p) {
    // `src/attention/decode.rs` has the size of the queries and of each warp's two tiles.
    constexpr int KEYS = D == 64 ? 32 : 16, TILE_BYTES = KEYS * D * 2, CHUNKS = D / 8;
    const int warp = threadIdx.x / 32, lane = threadIdx.x % 32, group = p.heads / p.kv_heads;
    const int kv_head = blockIdx.x % p.kv_heads, sequence = blockIdx.x / p.kv_heads;
    const int first_head = kv_head * group + blockIdx.y * HEADS, heads = min(HEADS, group - int(blockIdx.y) * HEADS);
    const Span own = p.spans[sequence];
    const int length = own.prompt_length + own.own_length;
    const Swizzled<16> queries{shared_address(2 * WARPS * TILE_BYTES)};
    const Swizzled<KEYS> keys{shared_address(2 * warp * TILE_BYTES)}, values{keys.address + TILE_BYTES};
    for (int i = threadIdx.x; i < 16 * CHUNKS; i += 32 * WARPS) {
        const bool is_there = i / CHUNKS < heads && i % CHUNKS * 8 < p.q.width;
        copy_chunk(queries.chunk(i / CHUNKS, i % CHUNKS), p.q.at<Half>(sequence, first_head + i / CHUNKS, i % CHUNKS * 8), is_there);
    }
    p.append<Half>(sequence, kv_head, p.row(own, length - 1));
    await_copies();

    const auto fetch = [&](Swizzled<KEYS> to, const View& from, int first) {
#pragma unroll 2
        for (int i = 0; i < KEYS * CHUNKS; i += 32) {
            const int key = (i + lane) / CHUNKS, chunk = lane % CHUNKS;
            const bool is_there = first + key < length && chunk * 8 < from.width;
            if (first < length) copy_chunk(to.chunk(key, chunk), from.at<Half>(p.row(own, first + key), kv_head, chunk * 8), is_there);
        }
        commit_copies();
    };
    const auto await_earlier = [] {
        asm volatile("cp.async.wait_group 1;" ::: "memory");
        __syncwarp();
    };
    // Only the upper 8 of a product's 16 rows are heads.
    float sums[D / 2] = {}, maximum = -CUDART_INF_F, total = 0.f;
    int first = max(length - p.window, 0) + warp * KEYS;
    fetch(keys, p.keys, first), fetch(values, p.values, first);
    for (; first < length; first += WARPS * KEYS) {
        float s[KEYS / 2] = {};
        await_earlier();
        UNROLL for (int k = 0; k < D / 16; ++k) {
            uint32_t a[4];
            queries.load(a, 0, k);
            score_columns(s, a, keys, k);
        }
        __syncwarp();
        fetch(keys, p.keys, first + WARPS * KEYS);
        const float before = maximum;
        UNROLL for (int j = 0; j < KEYS / 8; ++j) UNROLL for (int e = 0; e < 2; ++e) {
            float& score = s[4 * j + e];
            score = first + 8 * j + 2 * place() + e < length ? p.score(score) : -CUDART_INF_F;
            maximum = fmaxf(maximum, score);
        }
        maximum = quad_max(maximum);
        const float kept = fast_exp2(before - maximum);
        total *= kept;
        UNROLL for (int i = 0; i < KEYS / 2; ++i) s[i] = i % 4 < 2 ? fast_exp2(s[i] - maximum) : 0.f, total += s[i];
        UNROLL for (int i = 0; i < D / 2; ++i) sums[i] = i % 4 < 2 ? sums[i] * kept : 0.f;
        await_earlier();
        accumulate(sums, s, values);
        __syncwarp();
        fetch(values, p.values, first + WARPS * KEYS);
    }

    // A warp's tiles now take its rows of sums, each followed by its maximum and its total.
    const auto results = [](int warp, int head) { return reinterpret_cast<float*>(shared_memory() + 2 * warp * TILE_BYTES) + head * (D + 2); };
    UNROLL for (int j = 0; j < D / 8; ++j) UNROLL for (int e = 0; e < 2; ++e) results(warp, quad())[8 * j + 2 * place() + e] = sums[4 * j + e];
    total = quad_sum(total);
    if (place() == 0) results(warp, quad())[D] = maximum, results(warp, quad())[D + 1] = total;
    __syncthreads();
    for (int i = 2 * threadIdx.x; i < heads * D; i += 2 * 32 * WARPS) {
        const int head = i / D, column = i % D;
        float2 sum{};
        maximum = -CUDART_INF_F, total = 0.f;
        UNROLL for (int w = 0; w < WARPS; ++w) maximum = fmaxf(maximum, results(w, head)[D]);
        UNROLL for (int w = 0; w < WARPS; ++w) {
            const float *from = results(w, head), weight = fast_exp2(from[D] - maximum);
            total += weight * from[D + 1], sum.x += weight * from[column], sum.y += weight * from[column + 1];
        }
        const float factor = p.normaliser(first_head + head, maximum, total);
        if (column < p.v.width)
            *reinterpret_cast<uint32_t*>(p.out.at<Half>(sequence, first_head + head, column)) = Half::round(sum.x * factor, sum.y * factor);
    }
}

}  // namespace

#define KERNEL(D, BLOCKS) \
    extern "C" __global__ void __launch_bounds__(32 * WARPS, BLOCKS) decode_##D(const __grid_constant__ Decode p) { decode<D>(p); }
KERNEL(64, 5)
KERNEL(128, 4)
KERNEL(256, 2)
