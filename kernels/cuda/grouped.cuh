// Matrix products whose rows fall into groups, each with a matrix of its own. Only the device knows the groups' sizes.
//
// Every group has a multiple of 128 rows, so a tile of rows belongs to one, and a sum over a group's rows needs no mask.
#pragma once
#include "warp.cuh"

constexpr int TILE = 128;

enum Form {
    ALONG,      // out = a times the group's b, transposed: the terms run along b's rows
    DOWN,       // out = a times the group's b
    OVER_ROWS,  // the group's out = its rows of a, transposed, times its rows of b
};

// As it lies in memory. Rows that are grouped have no stride between the groups.
struct Operand {
    void* data;
    size_t stride, group_stride;
    int rows, columns;

    template <typename T>
    INLINE T* at(int group, int row, int column) const {
        return static_cast<T*>(data) + group * group_stride + row * stride + column;
    }
};

// `src/experts/grouped_cuda.rs` has the same fields.
struct Grouped {
    Operand a, b, out;
    const void* bias;  // null, or a row for each group
    const int *starts, *tile_groups;
    int groups;
    bool accumulate, is_out_f32;
};

// A tile of the result, and the terms of its sums.
struct Job {
    int group, row, column, first, end;
};

// The tiles of WIDTH columns. Neighbours share their rows of `a`, and those nearby their group.
template <Form FORM, int WIDTH>
struct Jobs {
    const Grouped& p;
    int across, down, count;

    INLINE Jobs(const Grouped& p)
        : p(p), across((p.out.columns + WIDTH - 1) / WIDTH), down((p.out.rows + TILE - 1) / TILE),
          count(across * (FORM == OVER_ROWS ? p.groups * down : p.starts[p.groups] / TILE)) {}

    INLINE Job operator[](int index) const {
        const int tile = index / across, column = index % across * WIDTH, group = tile / down;
        if (FORM == OVER_ROWS) return {group, tile % down * TILE, column, p.starts[group], p.starts[group + 1]};
        return {p.tile_groups[tile], tile * TILE, column, 0, p.a.columns};
    }
};
