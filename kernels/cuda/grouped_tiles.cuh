// How both tensor-core forms of the grouped products write a result. Its width is a multiple of 8.
#pragma once
#include "fragments.cuh"
#include "grouped.cuh"

// From a pair of each of four runs of 8 columns, to the whole run that has the thread's place for its number.
INLINE uint4 trade_in_quad(uint32_t (&pairs)[4]) {
    const auto trade = [&](int low, int step) {
        const bool is_high = place() & step;
        const uint32_t traded = __shfl_xor_sync(WARP, is_high ? pairs[low] : pairs[low + step], step);
        pairs[low] = is_high ? traded : pairs[low], pairs[low + step] = is_high ? pairs[low + step] : traded;
    };
    trade(0, 1), trade(2, 1), trade(0, 2), trade(1, 2);
    return {pairs[0], pairs[1], pairs[2], pairs[3]};
}

// Writes a warp's 16 rows.
template <int COUNT>
INLINE void write_result(const Grouped& p, int group, int row, int column, float (&sums)[COUNT]) {
    const int columns = p.out.columns - column;
    const auto add_pair = [&](int i, const Half* from) {
        const float2 pair = Half::widen(*reinterpret_cast<const uint32_t*>(from));
        sums[i] += pair.x, sums[i + 1] += pair.y;
    };
    if (p.bias) {
        const Half* bias = static_cast<const Half*>(p.bias) + size_t(group) * p.out.columns + column + 2 * place();
        UNROLL for (int i = 0; i < COUNT; i += 2) if (i / 4 * 8 < columns) add_pair(i, bias + i / 4 * 8);
    }
    UNROLL for (int h = 0; h < 2; ++h) {
        const int own_row = row + quad() + 8 * h, width = own_row < p.out.rows ? columns : 0;
        if (p.is_out_f32) {
            float2* to = reinterpret_cast<float2*>(p.out.at<float>(group, own_row, column)) + place();
            UNROLL for (int j = 0; j < COUNT / 4; ++j) {
                const float2 before = p.accumulate && 8 * j < width ? to[4 * j] : float2{};
                sums[4 * j + 2 * h] += before.x, sums[4 * j + 2 * h + 1] += before.y;
            }
            UNROLL for (int j = 0; j < COUNT / 4; ++j)
                if (8 * j < width) to[4 * j] = {sums[4 * j + 2 * h], sums[4 * j + 2 * h + 1]};
            continue;
        }
        Half* to = p.out.at<Half>(group, own_row, column);
        if (p.accumulate) {
            UNROLL for (int j = 0; j < COUNT / 4; ++j) if (8 * j < width) add_pair(4 * j + 2 * h, to + 8 * j + 2 * place());
        }
        UNROLL for (int j = 0; j < COUNT / 4; j += 4) {
            uint32_t pairs[4];
            UNROLL for (int i = 0; i < 4; ++i)
                pairs[i] = Half::round(sums[4 * (j + i) + 2 * h], sums[4 * (j + i) + 2 * h + 1]);
            const uint4 run = trade_in_quad(pairs);
            if (8 * (j + place()) < width) *reinterpret_cast<uint4*>(to + 8 * (j + place())) = run;
        }
    }
}
