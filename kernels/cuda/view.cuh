// Rows of heads, which may be some of a matrix's columns. `src/cuda/head_view.rs` has the same fields.
#pragma once
#include "types.cuh"

struct View {
    void* data;
    size_t stride;
    int width;  // of a head

    template <typename T>
    INLINE T* at(size_t token, int head, int column = 0) const {
        return static_cast<T*>(data) + token * stride + (head * width + column);
    }
};
