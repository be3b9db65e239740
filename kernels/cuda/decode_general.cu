// Attention in generation for any type and head size. A warp takes a query head, and a key at a time.
#include "common.cuh"
#include "decode.cuh"

template <typename T>
INLINE void decode(const Decode& p) {
    extern __shared__ float sums[];
    const int head = blockIdx.x % p.heads, sequence = blockIdx.x / p.heads, kv_head = head / (p.heads / p.kv_heads);
    const Span own = p.spans[sequence];
    const int length = own.prompt_length + own.own_length;
    p.append<T>(sequence, kv_head, p.row(own, length - 1));
    for (int i = threadIdx.x; i < p.v.width; i += 32) sums[i] = 0.f;
    float maximum = -CUDART_INF_F, total = 0.f;
    for (int key = max(length - p.window, 0); key < length; ++key) {
        const size_t row = p.row(own, key);
        float product = 0.f;
        for (int i = threadIdx.x; i < p.k.width; i += 32)
            product = fmaf(load<1>(p.q.at<T>(sequence, head, i))[0], load<1>(p.keys.at<T>(row, kv_head, i))[0], product);
        const float score = p.score(warp_sum(product)), kept = exp2f(fminf(maximum - score, 0.f));
        maximum = fmaxf(maximum, score);
        const float weight = exp2f(score - maximum);
        total = total * kept + weight;
        for (int i = threadIdx.x; i < p.v.width; i += 32)
            sums[i] = fmaf(weight, load<1>(p.values.at<T>(row, kv_head, i))[0], sums[i] * kept);
    }
    const float factor = p.normaliser(head, maximum, total);
    for (int i = threadIdx.x; i < p.v.width; i += 32) store(p.out.at<T>(sequence, head, i), Pack<1>{sums[i] * factor});
}

#define DECODE(T) KERNEL decode_##T(const __grid_constant__ Decode p) { decode<T>(p); }
FOR_EACH_TYPE(DECODE)
