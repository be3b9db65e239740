// Products in FP8 on Hopper, of rows that each have a scale with tiles of 128 x 128 that each have one.
//
// Two blocks form a cluster, take results of 128 x 256 that lie one below the other, and each load half of the tiles
// for both. Tensor cores keep only about 14 bits of an FP8 sum, so each 128 terms are scaled and added up in f32 apart.
// They also take no transposed FP8 operand, so a weight's gradient transposes its rows on the way into registers.
#include "fp8.cuh"
#include "hopper.cuh"

// `src/fp8/product_cuda.rs` has the same fields.
struct Product {
    Fp8Rows a;
    const uint8_t* tiles;
    const float* tile_scales;
    const bf16* addend;  // may be null
    size_t addend_stride, addend_group_stride;
    const int *starts, *tile_groups;  // null without groups
    int groups, rows, columns, depth;  // of one result, and the tiles along the terms
    bool accumulate, is_out_f32;
};

struct Maps {
    TensorMap a, out;
};

namespace {

// `src/fp8/product_cuda.rs` has the size of the stages and of the slots through which results leave.
constexpr int STAGES = 4, SLOTS = 2, CLUSTER = 2, BAND = 8;
constexpr int STAGE_BYTES = 3 * FP8_TILE_BYTES, SLOT_BYTES = 16 * 128;
constexpr int PRODUCER_WARPS = 4, CONSUMER_WARPS = 8, THREADS = 32 * (PRODUCER_WARPS + CONSUMER_WARPS);
constexpr int SLOTS_AT = STAGES * STAGE_BYTES, BARRIERS_AT = SLOTS_AT + CONSUMER_WARPS * SLOTS * SLOT_BYTES;

INLINE Barrier full(int stage) { return {shared_address(BARRIERS_AT + 16 * stage)}; }
INLINE Barrier empty(int stage) { return {full(stage).address + 8}; }
// The rows, then two tiles.
INLINE uint32_t part(int stage, int index) { return shared_address(stage * STAGE_BYTES + index * FP8_TILE_BYTES); }

struct Job {
    int group, row, column, first, end;
    // A block without a result of its own still loads its half of the tiles.
    bool is_wanted, shares_tiles;
};

// OVER_ROWS: each group's result is its rows, transposed, times its tiles. Otherwise rows times their group's tiles.
template <bool OVER_ROWS>
struct Jobs {
    const Product& p;
    int down, clusters_down, across, tiles_across, count;

    INLINE Jobs(const Product& p)
        : p(p), down(((!OVER_ROWS && p.starts ? p.starts[p.groups] : p.rows) + 127) / 128),
          clusters_down((down + CLUSTER - 1) / CLUSTER), across((p.columns + 255) / 256),
          tiles_across((p.columns + 127) / 128), count(clusters_down * across * (OVER_ROWS ? p.groups : 1)) {}

    // Down bands of rows first, so that the blocks which run together find their operands in the cache.
    INLINE Job operator[](int index) const {
        const int each = clusters_down * across, group = OVER_ROWS ? index / each : 0, own = index - group * each;
        const int band = own / (BAND * across), height = min(BAND, clusters_down - band * BAND);
        const int in_band = own - band * BAND * across, column = in_band / height * 256;
        const int tile = (band * BAND + in_band % height) * CLUSTER + blockIdx.x % CLUSTER;
        Job job{group, tile * 128, column, 0, p.depth, tile < down, true};
        if (p.starts && OVER_ROWS) job.first = p.starts[group] / 128, job.end = p.starts[group + 1] / 128;
        if (p.starts && !OVER_ROWS) {
            job.group = p.tile_groups[min(tile, down - 1)];
            job.shares_tiles = job.group == p.tile_groups[min(tile ^ 1, down - 1)];
        }
        return job;
    }

    // The number of the tile at the first term.
    INLINE size_t tile(const Job& job, int half) const {
        return size_t((OVER_ROWS ? 0 : job.group * tiles_across) + min(job.column / 128 + half, tiles_across - 1)) * p.depth;
    }
};

template <bool OVER_ROWS>
INLINE void produce(const Product& p, const Maps& maps) {
    const Jobs<OVER_ROWS> jobs(p);
    Slot<STAGES> at;
    for (int index = blockIdx.x / CLUSTER; index < jobs.count; index += gridDim.x / CLUSTER) {
        const Job job = jobs[index];
        for (int step = job.first; step < job.end; ++step, at.advance()) {
            const Barrier done = full(at.stage);
            const auto from = [&](int half) { return p.tiles + (jobs.tile(job, half) + step) * FP8_TILE_BYTES; };
            empty(at.stage).wait(at.lap ^ 1);
            done.expect(STAGE_BYTES);
            // The map counts pairs of bytes.
            copy_box(part(at.stage, 0), maps.a, OVER_ROWS ? job.row / 2 : 64 * step, OVER_ROWS ? 128 * step : job.row, 0, done);
            if (job.shares_tiles) {
                copy_bytes_to_pair(part(at.stage, 1 + blockIdx.x % 2), from(blockIdx.x % 2), FP8_TILE_BYTES, done);
            } else {
                UNROLL for (int half = 0; half < 2; ++half) copy_bytes(part(at.stage, 1 + half), from(half), FP8_TILE_BYTES, done);
            }
        }
    }
}

// The warp's 16 columns of 128 rows, as a left operand whose rows g and g + 8 are the columns 2g and 2g + 1. Half of the
// threads take their pairs of rows in the other order, which spares bank conflicts.
INLINE void load_transposed(uint32_t (&a)[16], Swizzled<128> rows, int warp) {
    const int matrix = threadIdx.x % 32 / 8, taker = threadIdx.x % 8 / 2;
    const int row = 16 * (matrix / 2) + 4 * taker + 2 * ((matrix ^ taker / 2) % 2) + threadIdx.x % 2;
    const uint32_t even = place() < 2 ? 0x6420 : 0x2064, odd = even + 0x1111;
    UNROLL for (int k = 0; k < 4; ++k) {
        uint32_t r[4];
        asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
                     : "=r"(r[0]), "=r"(r[1]), "=r"(r[2]), "=r"(r[3])
                     : "r"(rows.chunk(row, warp) + k * 32 * 128)
                     : "memory");
        UNROLL for (int i = 0; i < 4; ++i) a[4 * k + i] = __byte_perm(r[i / 2 * 2], r[i / 2 * 2 + 1], i % 2 ? odd : even);
    }
}

// d (+)= a times b, over 32 terms. Overwriting declares `d` as read too: otherwise the compiler overlaps two products in
// more registers than there are.
#define WGMMA_FP8 "wgmma.mma_async.sync.aligned.m64n128k32.f32.e4m3.e4m3 {" NAMES_64 "}, "
template <bool ADD>
INLINE void wgmma_fp8(float (&d)[64], const uint32_t* a, uint64_t b) {
    asm volatile(WGMMA_FP8 "{%64, %65, %66, %67}, %68, %69, 1, 1;"
                 : REGISTERS_64("+f", 0) : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b), "n"(int(ADD)));
}

template <bool ADD>
INLINE void wgmma_fp8(float (&d)[64], uint64_t a, uint64_t b) {
    asm volatile(WGMMA_FP8 "%64, %65, %66, 1, 1;" : REGISTERS_64("+f", 0) : "l"(a), "l"(b), "n"(int(ADD)));
}

// Writes a warp's 16 rows through the copy engine, 128 bytes of each at a time. `rows` are the thread's two.
template <typename T>
INLINE void write_result(const Product& p, const TensorMap& map, int warp, const int (&rows)[2], int row, int column,
                         int group, const float (&sums)[128]) {
    constexpr int RUNS = 16 / sizeof(T);
    const bool is_leader = threadIdx.x % 32 == 0;
    UNROLL for (int box = 0; box < 32 / RUNS; ++box) {
        const Swizzled<16> slot{shared_address(SLOTS_AT + (warp * SLOTS + box % SLOTS) * SLOT_BYTES)};
        if (is_leader) await_stores_read<SLOTS - 1>();
        __syncwarp();
        UNROLL for (int j = 0; j < RUNS; ++j) UNROLL for (int h = 0; h < 2; ++h) {
            const float low = sums[4 * (box * RUNS + j) + 2 * h], high = sums[4 * (box * RUNS + j) + 2 * h + 1];
            const int byte = (8 * j + 2 * place()) * sizeof(T);
            const uint32_t to = slot.chunk(rows[h], byte / 16) + byte % 16;
            if constexpr (sizeof(T) == 4) asm volatile("st.shared.v2.f32 [%0], {%1, %2};" ::"r"(to), "f"(low), "f"(high) : "memory");
            else asm volatile("st.shared.b32 [%0], %1;" ::"r"(to), "r"(bf16::round(low, high)) : "memory");
        }
        asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
        __syncwarp();
        if (is_leader) store_box(map, column + 8 * RUNS * box, row, group, slot.address, p.accumulate);
    }
}

template <bool OVER_ROWS>
INLINE void consume(const Product& p, const Maps& maps, int warp) {
    const Jobs<OVER_ROWS> jobs(p);
    const int rows[2] = {OVER_ROWS ? 2 * quad() : quad(), OVER_ROWS ? 2 * quad() + 1 : quad() + 8};
    Slot<STAGES> at;
    for (int index = blockIdx.x / CLUSTER; index < jobs.count; index += gridDim.x / CLUSTER) {
        const Job job = jobs[index];
        const int steps = uniform(job.end - job.first), row = job.row + 16 * warp;
        const float* scales = p.tile_scales + jobs.tile(job, 0) + job.first;
        const int to_second = int(jobs.tile(job, 1) - jobs.tile(job, 0));
        float terms[64] = {}, sums[128] = {}, of_rows[2] = {1.f, 1.f};
        if constexpr (!OVER_ROWS) {
            UNROLL for (int h = 0; h < 2; ++h) of_rows[h] = __ldg(p.a.scale(min(row + rows[h], p.rows - 1)));
            if (p.addend) UNROLL for (int h = 0; h < 2; ++h) {
                const bf16* from = p.addend + job.group * p.addend_group_stride + min(row + rows[h], p.rows - 1) * p.addend_stride;
                UNROLL for (int j = 0; j < 32; ++j) {
                    const int column = min(job.column + 8 * j, p.columns - 8) + 2 * place();
                    const float2 pair = bf16::widen(__ldg(reinterpret_cast<const uint32_t*>(from + column)));
                    sums[4 * j + 2 * h] = pair.x, sums[4 * j + 2 * h + 1] = pair.y;
                }
            }
        }
        float next[2] = {};
        if (steps) next[0] = __ldg(scales), next[1] = __ldg(scales + to_second);
#pragma unroll 1
        for (int step = 0; step < steps; ++step, at.advance()) {
            const float of_tiles[2] = {next[0], next[1]};
            UNROLL for (int half = 0; half < 2; ++half) next[half] = __ldg(scales + half * to_second + min(step + 1, steps - 1));
            const Swizzled<128> own{part(at.stage, 0)};
            uint32_t a[16];
            full(at.stage).wait(at.lap);
            if constexpr (OVER_ROWS) load_transposed(a, own, warp), pin(a);
            const auto left = [&](int k) {
                if constexpr (OVER_ROWS) return a + 4 * k;
                else return describe(own, warp / 4 * 64, 16 * k);
            };
            UNROLL for (int half = 0; half < 2; ++half) {
                const Swizzled<128> tile{part(at.stage, 1 + half)};
                begin_products();
                wgmma_fp8<false>(terms, left(0), describe(tile, 0, 0));
                UNROLL for (int k = 1; k < 4; ++k) wgmma_fp8<true>(terms, left(k), describe(tile, 0, 16 * k));
                commit_products();
                await_products<0>(terms);
                if (half == 1 && threadIdx.x % 32 < CLUSTER) empty(at.stage).arrive_in_block(threadIdx.x % 32);
                const float factors[2] = {of_rows[0] * of_tiles[half], of_rows[1] * of_tiles[half]};
                UNROLL for (int i = 0; i < 64; ++i) sums[64 * half + i] = fmaf(terms[i], factors[i / 2 % 2], sums[64 * half + i]);
                pin(sums);
            }
        }
        if (!job.is_wanted) continue;
        const int group = OVER_ROWS ? job.group : 0;
        if (p.is_out_f32) write_result<f32>(p, maps.out, warp, rows, row, job.column, group, sums);
        else write_result<bf16>(p, maps.out, warp, rows, row, job.column, group, sums);
    }
    await_stores_read<0>();
}

template <bool OVER_ROWS>
INLINE void multiply(const Product& p, const Maps& maps) {
    if (threadIdx.x < STAGES) {
        full(threadIdx.x).init(1), empty(threadIdx.x).init(CLUSTER * CONSUMER_WARPS);
        asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
    }
    await_cluster();
    const int warp = uniform(threadIdx.x / 32) - PRODUCER_WARPS;
    if (warp < 0) {
        asm volatile("setmaxnreg.dec.sync.aligned.u32 24;");
        if (threadIdx.x == 0) produce<OVER_ROWS>(p, maps);
    } else {
        asm volatile("setmaxnreg.inc.sync.aligned.u32 240;");
        consume<OVER_ROWS>(p, maps, warp);
    }
    // The other block may still arrive at this one's barriers.
    await_cluster();
}

}  // namespace

#define KERNEL(name, OVER_ROWS)                                                                  \
    extern "C" __global__ void __cluster_dims__(CLUSTER, 1, 1) __launch_bounds__(THREADS, 1)     \
        name(const __grid_constant__ Product p, const __grid_constant__ Maps maps) {             \
        multiply<OVER_ROWS>(p, maps);                                                            \
    }

KERNEL(along, false)
KERNEL(over_rows, true)
