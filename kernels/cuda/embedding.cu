// Looking up the rows of a table. `indices` is laid out as `src/embedding.rs` says.
#include "strips.cuh"

template <typename T>
INLINE void forward(const T* table, const uint32_t* rows, T* y, size_t tokens, size_t width) {
    for_matrix(tokens, width, aligned(table, y), [&](auto lanes, size_t token, size_t column) {
        store(y + token * width + column, load<decltype(lanes)::N>(table + rows[token] * width + column));
    });
}

// One thread sums all the tokens of its part of a row, in their order, so no atomics are needed. It leaves out the runs
// of more than `most` tokens.
template <typename T, typename G>
INLINE void backward(const T* dy, const uint32_t* indices, int64_t skip, G* table_grad, size_t tokens, size_t runs,
                     size_t width, size_t most) {
    const uint32_t *rows = indices, *order = indices + tokens, *starts = indices + 2 * tokens;
    for_matrix(runs, width, aligned(dy, table_grad), [&](auto lanes, size_t run, size_t column) {
        constexpr int N = decltype(lanes)::N;
        const uint32_t start = starts[run], end = starts[run + 1], row = rows[order[start]];
        if (row == skip || end - start > most) return;
        Pack<N> sums{};
#pragma unroll 4
        for (uint32_t place = start; place < end; ++place) {
            const Pack<N> grads = load<N>(dy + order[place] * width + column);
            FOR_LANES(i, N) sums[i] += grads[i];
        }
        store_or_add(table_grad + row * width + column, sums, true);
    });
}

// A block of 32 warps takes 32 columns of one long run, and each warp every 32nd of its tokens.
template <typename T, typename G>
INLINE void backward_of_long(const T* dy, const uint32_t* indices, int64_t skip, G* table_grad, size_t tokens,
                             size_t runs, size_t width) {
    const uint32_t *rows = indices, *order = indices + tokens, *starts = indices + 2 * tokens;
    const uint32_t run = starts[runs + 1 + blockIdx.x], start = starts[run], row = rows[order[start]];
    if (row == skip) return;
    const size_t column = size_t(blockIdx.y) * 32 + threadIdx.x % 32;
    sum_column(table_grad + row * width + column, true, column < width, starts[run + 1] - start,
               [&](size_t place) { return load<1>(dy + order[start + place] * width + column)[0]; });
}

#define FORWARD(T)                                                                                  \
    KERNEL embedding_##T(const T* table, const uint32_t* rows, T* y, size_t tokens, size_t width) { \
        forward(table, rows, y, tokens, width);                                                     \
    }
FOR_EACH_TYPE(FORWARD)

#define BACKWARD(T, G)                                                                                                 \
    KERNEL embedding_backward_##T##_##G(const T* dy, const uint32_t* indices, int64_t skip, G* table_grad,             \
                                        size_t tokens, size_t runs, size_t width, size_t most) {                       \
        backward(dy, indices, skip, table_grad, tokens, runs, width, most);                                            \
    }                                                                                                                  \
    KERNEL __launch_bounds__(1024) embedding_backward_of_long_##T##_##G(                                               \
        const T* dy, const uint32_t* indices, int64_t skip, G* table_grad, size_t tokens, size_t runs, size_t width) { \
        backward_of_long(dy, indices, skip, table_grad, tokens, runs, width);                                          \
    }
BACKWARD(f32, f32)
BACKWARD(bf16, f32)
BACKWARD(bf16, bf16)
BACKWARD(f16, f32)
BACKWARD(f16, f16)
