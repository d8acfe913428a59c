/* A slab is a rectangle of a matrix in shared memory, as the tensor-core products stage it.
 *
 * They work in units of 32 columns. Lane (g, t) takes columns 8t to 8t + 7 of a unit, from rows g
 * and g + 8 of a 16-row tile and from token g, and two mma instructions consume them. That is not
 * the order in which the instruction numbers its columns, but both operands agree on it, and so
 * row-major data needs no repacking. A warpgroup's product reads x for itself, though, so there a
 * lane has to gather its piece in the natural order. */
#pragma once

#include "backend/cuda/gemm/epilogue.cuh"
#include "backend/cuda/weights/codes.cuh"

/* The 16-byte chunks of a row are shuffled by its number, so that the lanes that read together
 * (two rows of 16-bit pieces, four of 8-bit or eight of 4-bit) meet no bank twice. */
template <int ROW_BYTES, int ELEMENT_BITS> INLINE int swizzled(int row, int byte)
{
    int key = ROW_BYTES < 128 ? row / 2 % 4 : row * ELEMENT_BITS / 4 % 8;
    return row * ROW_BYTES + (byte ^ 16 * key);
}

/* A tile's 16 rows make 16 outputs, or 8 from gate rows 0 to 7 and up rows 8 to 15. */
constexpr int TILE_OUTPUTS = EPILOGUE == GLU ? 8 : 16;

/* The outputs that a slab's rows make. Rows for outputs past `count` are read as zeros. */
struct OutputRange {
    int first, count;

    static INLINE int place(u32 tile_row)
    {
        return EPILOGUE == GLU ? tile_row / 16 * 8 + tile_row % 8 : tile_row;
    }
    /* From the matrix's row `first`. */
    static INLINE u32 row_offset(u32 tile_row)
    {
        return place(tile_row) + (EPILOGUE == GLU && tile_row & 8 ? OUTPUTS : 0);
    }
};

enum Order { CODE_ORDER, NATURAL_ORDER };

template <int HEIGHT, int K, Order ORDER = CODE_ORDER> struct alignas(16) WeightTile {
    static constexpr int ROW_BYTES = K * BITS / 8;
    /* A row's cells for these columns; a copy moves at least the 4 bytes around them. */
    static constexpr int SCALE_BYTES = K / GROUP_COLUMNS * GROUP_BYTES;
    static constexpr int SCALE_STRIDE = SCALE_BYTES < 4 ? 4 : SCALE_BYTES;

    u8 bytes[HEIGHT * (ROW_BYTES + (GROUP ? SCALE_STRIDE : 0))];

    /* In the natural order eight rows are read together, whatever the code. */
    static INLINE int place(int row, int byte)
    {
        return swizzled<ROW_BYTES, (ORDER == NATURAL_ORDER ? 4 : BITS)>(row, byte);
    }

    /* Starts copying columns from step * SPAN on, as one of N threads. Each takes one place in
     * every few rows, whose addresses then differ by constants. */
    template <int N>
    INLINE void fetch(const mr_matrix_arguments &matrix, OutputRange outputs, int k_tile,
                      u32 thread)
    {
        constexpr int ACROSS = ROW_BYTES / 16, DOWN = N / ACROSS;
        u32 row = thread / ACROSS, byte = thread % ACROSS * 16, offset = k_tile * ROW_BYTES + byte;
        const u8 *from =
            matrix.elements + size_t(outputs.first + OutputRange::row_offset(row)) * PITCH + offset;
        int room =
            PITCH % ROW_BYTES == 0 || offset < PITCH ? outputs.count - OutputRange::place(row) : 0;
#pragma unroll
        for (int down = 0; down < HEIGHT; down += DOWN)
            cp_async_evict_first<(ROW_BYTES < 128)>(
                bytes + place(row + down % 8, byte) + down / 8 * 8 * ROW_BYTES,
                from + size_t(OutputRange::row_offset(down)) * PITCH,
                OutputRange::place(down) < room);
        if constexpr (GROUP != 0) fetch_scales<N>(matrix, outputs, k_tile, thread);
    }

    template <int N>
    INLINE void fetch_scales(const mr_matrix_arguments &matrix, OutputRange outputs, int k_tile,
                             u32 thread)
    {
        /* As small as gives every thread something to copy, so that none has to branch. */
        constexpr int FAIR = HEIGHT * SCALE_STRIDE / N < 4 ? 4 : HEIGHT * SCALE_STRIDE / N,
                      WHOLE = SCALE_STRIDE < 16 ? SCALE_STRIDE : 16;
        constexpr int GRAIN = FAIR < WHOLE ? FAIR : WHOLE, GRAINS = SCALE_STRIDE / GRAIN;
#pragma unroll
        for (u32 pass = 0; pass < divide_up(HEIGHT * GRAINS, N); pass++) {
            u32 i = pass * N + thread, row = i / GRAINS,
                offset = (k_tile * SCALE_BYTES & ~3) + i % GRAINS * GRAIN;
            if (HEIGHT * GRAINS % N == 0 || row < HEIGHT)
                cp_async<GRAIN>(
                    bytes + HEIGHT * ROW_BYTES + i * GRAIN,
                    matrix.scales +
                        size_t(outputs.first + OutputRange::row_offset(row)) * SCALE_PITCH + offset,
                    (PITCH % ROW_BYTES == 0 || offset < SCALE_PITCH) &&
                        OutputRange::place(row) < outputs.count);
        }
    }

    /* This lane's pieces of two units, from the tile at row `top`: [unit][row g, row g + 8]. */
    INLINE void read(CodeVec (&vecs)[2][2], int top, int k_block) const
    {
        u32 lane = threadIdx.x % 32;
        if constexpr (BITS == 4) {
            uint4 m = ldmatrix_x4(bytes + place(top + lane % 16, (k_block + lane / 16) * 16));
            vecs[0][0] = {{m.x}}, vecs[0][1] = {{m.y}}, vecs[1][0] = {{m.z}}, vecs[1][1] = {{m.w}};
        } else {
#pragma unroll
            for (int i = 0; i < 4; i++) {
                int row = top + lane / 4 + i % 2 * 8,
                    byte = ((k_block + i / 2) * 4 + lane % 4) * BITS;
                vecs[i / 2][i % 2] = *reinterpret_cast<const CodeVec *>(bytes + place(row, byte));
            }
        }
    }

    /* All that rows g and g + 8 of a tile have in this slab. */
    using ScaleGroups = ScaleGroup[2][divide_up(K, GROUP_COLUMNS)];

    INLINE void read_scales(ScaleGroups &groups, int top, u32 k_tile) const
    {
#pragma unroll
        for (int i = 0; i < 2 * divide_up(K, GROUP_COLUMNS); i++)
            groups[i % 2][i / 2] =
                scale_group(top + threadIdx.x % 32 / 4 + i % 2 * 8, i / 2 * GROUP_COLUMNS, k_tile);
    }

    /* A unit of the tile at row `top`, in the natural order: the operands of two products. */
    INLINE void decode_k_block(uint4 (&operands)[2], const ScaleGroups &groups, int top,
                               int k_block) const
    {
        u32 lane = threadIdx.x % 32;
        auto at = [&](int half, int column) {
            return lane_pair(top + lane / 4 + 8 * half, column,
                             groups[half][column / GROUP_COLUMNS]);
        };
#pragma unroll
        for (int i = 0; i < 2; i++) {
            int column = 32 * k_block + 16 * i;
            if constexpr (BITS == 16)
                operands[i] =
                    ldmatrix_x4(bytes + place(top + lane % 16, 2 * column + lane / 16 * 16));
            else
                operands[i] = {at(0, column), at(1, column), at(0, column + 8), at(1, column + 8)};
        }
    }

    /* Columns 2t and 2t + 1 of the 8 from `column`. A unit's four such pairs make a piece, which
     * the compiler gathers once, and decodes once for each cell that it lies in. */
    INLINE u32 lane_pair(int row, int column, const ScaleGroup &group) const
    {
        u32 t = threadIdx.x % 4, k_block = column / 32, i = column / 8 % 4;
        CodeVec vec;
        if constexpr (BITS == 4) {
            uint4 all = *reinterpret_cast<const uint4 *>(bytes + place(row, 16 * k_block));
            if (CODE == UINT4)
                return pair_from_nibbles(permute_bytes(word_of(all, i), 0, 0x101 * t), group);
            u32 own = 0x40 + 0x11 * t;
            vec.words[0] =
                low_halves(permute_bytes(all.x, all.y, own), permute_bytes(all.z, all.w, own));
        } else {
#pragma unroll
            for (int j = 0; j < 2; j++) {
                auto words =
                    reinterpret_cast<const u32 *>(bytes + place(row, 32 * k_block + 16 * j));
                vec.words[j] =
                    permute_bytes(words[t / 2], words[2 + t / 2], 0x5410 + t % 2 * 0x2222);
            }
        }
        return word_of(to_natural_order(decode_scaled(vec, group)), i);
    }

    /* A column in the cell of this lane's piece of a unit. */
    static INLINE u32 lane_column(int k_block)
    {
        return 32 * k_block + (GROUP_COLUMNS < 32 ? threadIdx.x % 4 * 8 : 0);
    }

    INLINE ScaleGroup scale_group(int row, u32 column, u32 k_tile) const
    {
        return ScaleGroup(
            bytes + HEIGHT * ROW_BYTES + row * SCALE_STRIDE + k_tile * SCALE_BYTES % 4, column);
    }
};

/* The arguments of a product with one expert's matrix; they lie one after another. */
INLINE mr_gemm_arguments of_expert(mr_gemm_arguments a, size_t expert)
{
    a.matrix.elements += expert * ROWS * PITCH;
    a.matrix.scales += expert * ROWS * SCALE_PITCH;
    a.matrix.row_factors += expert * ROWS;
    a.bias += expert * ROWS;
    return a;
}
