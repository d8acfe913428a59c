/* A weight tile: one pipeline stage of a matrix in shared memory, still quantised, with its scales.
 * The GEMV and the tiled GEMM load it with cp.async, and read their MMA fragments from it.
 *
 * Layout   A K block is 32 columns, which two MMAs consume. With g = lane / 4 and t = lane % 4, a
 *          lane takes columns 8t to 8t + 7 of a K block, from rows g and g + 8 of a 16-row tile and
 *          from token g. That is not the order in which mma numbers its K index, but a dot product
 *          is the same if both operands are permuted alike. So row-major weights need no repacking,
 *          such as Marlin's. */
#pragma once

#include "backend/cuda/gemm/epilogue.cuh"
#include "backend/cuda/weights/codes.cuh"

/* The offset of a byte in an XOR-swizzled tile. A row's 16-byte chunks are permuted by its row
 * number, so that lanes that read together have no bank conflicts. Those lanes span two rows of
 * 16-bit elements, four rows of 8-bit ones or eight rows of 4-bit ones. */
template <int ROW_BYTES, int ELEMENT_BITS> INLINE int swizzled(int row, int byte)
{
    int key = ROW_BYTES == 32   ? row / 4 % 2
              : ROW_BYTES == 64 ? row / 2 % 4
                                : row * ELEMENT_BITS / 4 % 8;
    return row * ROW_BYTES + (byte ^ 16 * key);
}

/* The outputs of a 16-row tile. With a GLU there are 8, from gate rows 0 to 7 and up rows 8 to 15,
 * so that a lane holds both the gate and the up of an output. */
constexpr int TILE_OUTPUTS = EPILOGUE == GLU ? 8 : 16;

/* The outputs that a weight tile contributes to. Rows for outputs past `count` load as zeros. */
struct OutputRange {
    int first, count;

    /* The output of a tile's row, counted from `first`. */
    static INLINE int place(u32 tile_row)
    {
        return EPILOGUE == GLU ? tile_row / 16 * 8 + tile_row % 8 : tile_row;
    }
    /* The matrix row behind a tile's row, counted from `first`. */
    static INLINE u32 row_offset(u32 tile_row)
    {
        return place(tile_row) + (EPILOGUE == GLU && tile_row & 8 ? OUTPUTS : 0);
    }
};

/* HEIGHT rows by K columns: all the rows' codes, swizzled, and then all their scales. */
template <int HEIGHT, int K> struct alignas(16) WeightTile {
    static constexpr int ROW_BYTES = K * BITS / 8;
    /* The bytes of scales that one row has in the tile. cp.async moves at least 4 bytes, so fewer
     * are copied along with their neighbours. */
    static constexpr int SCALE_BYTES = K / 128 * RECORD_BYTES;
    static constexpr int SCALE_STRIDE = SCALE_BYTES < 4 ? 4 : SCALE_BYTES;

    u8 bytes[HEIGHT * (ROW_BYTES + (GROUP ? SCALE_STRIDE : 0))];

    /* The offset of a byte of codes. */
    static INLINE int place(int row, int byte)
    {
        return swizzled<ROW_BYTES, VEC_BITS>(row, byte);
    }

    /* Starts loading K tile `k_tile`, as one of N threads. A thread copies the same 16 bytes of
     * every DOWN-th row, so its addresses differ only by constants. */
    template <int N>
    INLINE void fetch(const mr_matrix_arguments &matrix, OutputRange outputs, int k_tile, u32 tid)
    {
        constexpr int ACROSS = ROW_BYTES / 16, DOWN = N / ACROSS;
        u32 row = tid / ACROSS, byte = tid % ACROSS * 16, offset = k_tile * ROW_BYTES + byte;
        const u8 *from =
            matrix.elements + size_t(outputs.first + outputs.row_offset(row)) * PITCH + offset;
        int room =
            PITCH % ROW_BYTES == 0 || offset < PITCH ? outputs.count - outputs.place(row) : 0;
#pragma unroll
        for (int down = 0; down < HEIGHT; down += DOWN)
            cp_async_evict_first<(ROW_BYTES < 128)>(
                bytes + place(row + down % 8, byte) + down / 8 * 8 * ROW_BYTES,
                from + size_t(outputs.row_offset(down)) * PITCH, outputs.place(down) < room);
        if constexpr (GROUP != 0) fetch_scales<N>(matrix, outputs, k_tile, tid);
    }

    template <int N>
    INLINE void fetch_scales(const mr_matrix_arguments &matrix, OutputRange outputs, int k_tile,
                             u32 tid)
    {
        /* GRAIN is the size of one copy, from 4 to 16 bytes. It is small enough to give every
         * thread a copy where possible, so that no thread has to branch. ACROSS threads share a
         * row, and keep to it, so that their addresses differ only by constants. */
        constexpr int FAIR = HEIGHT * SCALE_STRIDE / N,
                      WHOLE = widest_copy(SCALE_STRIDE | SCALE_PITCH);
        constexpr int GRAIN = FAIR >= WHOLE ? WHOLE : FAIR >= 8 ? 8 : 4;
        constexpr int ACROSS =
            SCALE_STRIDE / GRAIN < N / HEIGHT ? SCALE_STRIDE / GRAIN : N / HEIGHT;
        u32 row = tid / ACROSS, own = tid % ACROSS * GRAIN;
        u32 offset = (k_tile * SCALE_BYTES & ~3) + own;
        const u8 *from = scales_of_row(matrix, outputs.first + outputs.row_offset(row)) + offset;
#pragma unroll
        for (int at = 0; at < SCALE_STRIDE; at += ACROSS * GRAIN)
            if ((HEIGHT * ACROSS == N || row < HEIGHT) &&
                (at + ACROSS * GRAIN <= SCALE_STRIDE || at + own < SCALE_STRIDE))
                cp_async<GRAIN>(bytes + HEIGHT * ROW_BYTES + row * SCALE_STRIDE + own + at,
                                from + at,
                                (PITCH % ROW_BYTES == 0 || offset + at < SCALE_PITCH) &&
                                    outputs.place(row) < outputs.count);
    }

    /* Reads this lane's codes for two K blocks of the 16 rows from `top`, as [K block][row g, row g
     * + 8]. */
    INLINE void read(CodeVec (&vecs)[2][2], int top, int k_block) const
    {
        u32 lane = threadIdx.x % 32;
        uint4 m = {};
        if constexpr (BITS == 4)
            m = ldmatrix_x4(bytes + place(top + lane % 16, (k_block + lane / 16) * 16));
        if constexpr (BITS == 2) {
            uint2 both = ldmatrix_x2<false>(bytes + place(top + lane % 16, k_block * 8));
            m = {both.x, both.y, both.x, both.y};
        }
#pragma unroll
        for (int i = 0; i < 4; i++) {
            int row = top + lane / 4 + i % 2 * 8, byte = ((k_block + i / 2) * 4 + lane % 4) * BITS;
            StoredVec stored = BITS <= 4
                                   ? StoredVec{{word_of(m, i)}}
                                   : *reinterpret_cast<const StoredVec *>(bytes + place(row, byte));
            vecs[i / 2][i % 2] = join_planes(stored, records(row), k_block + i / 2, lane % 4);
        }
    }

    INLINE const u8 *records(int row) const
    {
        return bytes + HEIGHT * ROW_BYTES + row * SCALE_STRIDE;
    }

    /* A column in the scale group of this lane's vector of a K block. */
    static INLINE u32 column_of(int k_block)
    {
        return 32 * k_block + (GROUP_COLUMNS < 32 ? threadIdx.x % 4 * 8 : 0);
    }

    INLINE ScaleGroup group(int row, u32 column, u32 k_tile) const
    {
        return ScaleGroup(records(row) + k_tile * SCALE_BYTES % 4, column);
    }
};

/* The GEMM arguments for one expert. The experts' matrices are stored one after another. */
INLINE mr_gemm_arguments of_expert(mr_gemm_arguments a, size_t expert)
{
    a.matrix.elements += expert * ROWS * PITCH;
    a.matrix.scales += expert * (ROWS / SCALE_ROWS) * SCALE_PITCH;
    a.matrix.row_factors += expert * ROWS;
    a.bias += expert * ROWS;
    return a;
}
