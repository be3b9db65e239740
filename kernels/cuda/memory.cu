// Filling and storing.
#include "common.cuh"

template <typename T>
INLINE void fill(T* out, float value, size_t count) {
    for_elements<16 / sizeof(T)>(count, aligned(out), [&](auto lanes, size_t index) {
        constexpr int N = decltype(lanes)::N;
        Pack<N> pack;
        FOR_LANES(i, N) pack[i] = value;
        store(out + index, pack);
    });
}

template <typename S, typename T>
INLINE void store_scaled(const S* source, const float* scale, T* out, bool accumulate, size_t count) {
    const float factor = scale ? *scale : 1.f;
    for_elements<16 / sizeof(T)>(count, aligned(source, out), [&](auto lanes, size_t index) {
        constexpr int N = decltype(lanes)::N;
        Pack<N> pack = load<N>(source + index);
        FOR_LANES(i, N) pack[i] = __fmul_rn(pack[i], factor);
        store_or_add(out + index, pack, accumulate);
    });
}

template <typename T>
INLINE void store_rows(const T* source, T* out, bool accumulate, size_t rows, size_t width, size_t source_stride,
                       size_t out_stride) {
    const bool packed = aligned(source, out) && source_stride % PACK == 0 && out_stride % PACK == 0;
    for_matrix(rows, width, packed, [&](auto lanes, size_t row, size_t column) {
        constexpr int N = decltype(lanes)::N;
        store_or_add(out + row * out_stride + column, load<N>(source + row * source_stride + column), accumulate);
    });
}

#define STORE_ROWS(T)                                                                                                \
    KERNEL store_rows_##T(const T* source, T* out, bool accumulate, size_t rows, size_t width, size_t source_stride, \
                          size_t out_stride) {                                                                       \
        store_rows(source, out, accumulate, rows, width, source_stride, out_stride);                                 \
    }
FOR_EACH_TYPE(STORE_ROWS)

#define FILL(T) \
    KERNEL fill_##T(T* out, float value, size_t count) { fill(out, value, count); }
FOR_EACH_TYPE(FILL)

#define STORE(S, T)                                                                                      \
    KERNEL store_##S##_##T(const S* source, const float* scale, T* out, bool accumulate, size_t count) { \
        store_scaled(source, scale, out, accumulate, count);                                             \
    }
FOR_EACH_TYPE_PAIR(STORE)
