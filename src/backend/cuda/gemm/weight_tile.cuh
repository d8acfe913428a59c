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
constexpr int TILE_OUTPUTS = EPILOGUE == GATED ? 8 : 16;

/* The outputs that a slab's rows make. Rows for outputs past `count` are read as zeros. */
struct Outputs {
    int first, count;

    static INLINE int place(u32 slab_row)
    {
        return EPILOGUE == GATED ? slab_row / 16 * 8 + slab_row % 8 : slab_row;
    }
    /* From the matrix's row `first`. */
    static INLINE u32 row_offset(u32 slab_row)
    {
        return place(slab_row) + (EPILOGUE == GATED && slab_row & 8 ? OUTPUTS : 0);
    }
};

enum Order { OWN_ORDER, NATURAL_ORDER };

template <int HEIGHT, int SPAN, Order ORDER = OWN_ORDER> struct alignas(16) Slab {
    static constexpr int ROW_BYTES = SPAN * BITS / 8;
    /* A row's cells for these columns; a copy moves at least the 4 bytes around them. */
    static constexpr int OWN_CELL_BYTES = SPAN / CELL_COLUMNS * CELL_BYTES;
    static constexpr int RECORD = OWN_CELL_BYTES < 4 ? 4 : OWN_CELL_BYTES;

    u8 bytes[HEIGHT * (ROW_BYTES + (GROUP ? RECORD : 0))];

    /* In the natural order eight rows are read together, whatever the code. */
    static INLINE int place(int row, int byte)
    {
        return swizzled<ROW_BYTES, (ORDER == NATURAL_ORDER ? 4 : BITS)>(row, byte);
    }

    /* Starts copying columns from step * SPAN on, as one of N threads. Each takes one place in
     * every few rows, whose addresses then differ by constants. */
    template <int N>
    INLINE void fetch(const mr_matrix_arguments &matrix, Outputs outputs, int step, u32 thread)
    {
        constexpr int ACROSS = ROW_BYTES / 16, DOWN = N / ACROSS;
        u32 row = thread / ACROSS, byte = thread % ACROSS * 16, offset = step * ROW_BYTES + byte;
        const u8 *from =
            matrix.elements + size_t(outputs.first + Outputs::row_offset(row)) * PITCH + offset;
        int room =
            PITCH % ROW_BYTES == 0 || offset < PITCH ? outputs.count - Outputs::place(row) : 0;
#pragma unroll
        for (int down = 0; down < HEIGHT; down += DOWN)
            cp_async_evict_first<(ROW_BYTES < 128)>(
                bytes + place(row + down % 8, byte) + down / 8 * 8 * ROW_BYTES,
                from + size_t(Outputs::row_offset(down)) * PITCH, Outputs::place(down) < room);
        if constexpr (GROUP != 0) fetch_cells<N>(matrix, outputs, step, thread);
    }

    template <int N>
    INLINE void fetch_cells(const mr_matrix_arguments &matrix, Outputs outputs, int step,
                            u32 thread)
    {
        /* As small as gives every thread something to copy, so that none has to branch. */
        constexpr int FAIR = HEIGHT * RECORD / N < 4 ? 4 : HEIGHT * RECORD / N,
                      WHOLE = RECORD < 16 ? RECORD : 16;
        constexpr int GRAIN = FAIR < WHOLE ? FAIR : WHOLE, GRAINS = RECORD / GRAIN;
#pragma unroll
        for (u32 pass = 0; pass < divide_up(HEIGHT * GRAINS, N); pass++) {
            u32 i = pass * N + thread, row = i / GRAINS,
                offset = (step * OWN_CELL_BYTES & ~3) + i % GRAINS * GRAIN;
            if (HEIGHT * GRAINS % N == 0 || row < HEIGHT)
                cp_async<GRAIN>(bytes + HEIGHT * ROW_BYTES + i * GRAIN,
                                matrix.cells +
                                    size_t(outputs.first + Outputs::row_offset(row)) * CELL_PITCH +
                                    offset,
                                (PITCH % ROW_BYTES == 0 || offset < CELL_PITCH) &&
                                    Outputs::place(row) < outputs.count);
        }
    }

    /* This lane's pieces of two units, from the tile at row `top`: [unit][row g, row g + 8]. */
    INLINE void read(Piece (&pieces)[2][2], int top, int unit) const
    {
        u32 lane = threadIdx.x % 32;
        if constexpr (BITS == 4) {
            uint4 m = ldmatrix_x4(bytes + place(top + lane % 16, (unit + lane / 16) * 16));
            pieces[0][0] = {{m.x}}, pieces[0][1] = {{m.y}}, pieces[1][0] = {{m.z}},
            pieces[1][1] = {{m.w}};
        } else {
#pragma unroll
            for (int i = 0; i < 4; i++) {
                int row = top + lane / 4 + i % 2 * 8, byte = ((unit + i / 2) * 4 + lane % 4) * BITS;
                pieces[i / 2][i % 2] = *reinterpret_cast<const Piece *>(bytes + place(row, byte));
            }
        }
    }

    /* All that rows g and g + 8 of a tile have in this slab. */
    using Cells = Cell[2][divide_up(SPAN, CELL_COLUMNS)];

    INLINE void read_cells(Cells &cells, int top, u32 step) const
    {
#pragma unroll
        for (int i = 0; i < 2 * divide_up(SPAN, CELL_COLUMNS); i++)
            cells[i % 2][i / 2] =
                cell(top + threadIdx.x % 32 / 4 + i % 2 * 8, i / 2 * CELL_COLUMNS, step);
    }

    /* A unit of the tile at row `top`, in the natural order: the operands of two products. */
    INLINE void decode_unit(uint4 (&operands)[2], const Cells &cells, int top, int unit) const
    {
        u32 lane = threadIdx.x % 32;
        auto at = [&](int half, int column) {
            return own_pair(top + lane / 4 + 8 * half, column, cells[half][column / CELL_COLUMNS]);
        };
#pragma unroll
        for (int i = 0; i < 2; i++) {
            int column = 32 * unit + 16 * i;
            if constexpr (BITS == 16)
                operands[i] =
                    ldmatrix_x4(bytes + place(top + lane % 16, 2 * column + lane / 16 * 16));
            else
                operands[i] = {at(0, column), at(1, column), at(0, column + 8), at(1, column + 8)};
        }
    }

    /* Columns 2t and 2t + 1 of the 8 from `column`. A unit's four such pairs make a piece, which
     * the compiler gathers once, and decodes once for each cell that it lies in. */
    INLINE u32 own_pair(int row, int column, const Cell &own_cell) const
    {
        u32 t = threadIdx.x % 4, unit = column / 32, i = column / 8 % 4;
        Piece piece;
        if constexpr (BITS == 4) {
            uint4 all = *reinterpret_cast<const uint4 *>(bytes + place(row, 16 * unit));
            if (CODE == UINT4)
                return pair_from_nibbles(permute_bytes(word_of(all, i), 0, 0x101 * t), own_cell);
            u32 own = 0x40 + 0x11 * t;
            piece.words[0] =
                low_halves(permute_bytes(all.x, all.y, own), permute_bytes(all.z, all.w, own));
        } else {
#pragma unroll
            for (int j = 0; j < 2; j++) {
                auto words = reinterpret_cast<const u32 *>(bytes + place(row, 32 * unit + 16 * j));
                piece.words[j] =
                    permute_bytes(words[t / 2], words[2 + t / 2], 0x5410 + t % 2 * 0x2222);
            }
        }
        return word_of(to_natural_order(decode_scaled(piece, own_cell)), i);
    }

    /* A column in the cell of this lane's piece of a unit. */
    static INLINE u32 own_column(int unit)
    {
        return 32 * unit + (CELL_COLUMNS < 32 ? threadIdx.x % 4 * 8 : 0);
    }

    INLINE Cell cell(int row, u32 column, u32 step) const
    {
        return Cell(bytes + HEIGHT * ROW_BYTES + row * RECORD + step * OWN_CELL_BYTES % 4, column);
    }
};

/* The arguments of a product with one expert's matrix; they lie one after another. */
INLINE mr_gemm_arguments of_expert(mr_gemm_arguments a, size_t expert)
{
    a.matrix.elements += expert * ROWS * PITCH;
    a.matrix.cells += expert * ROWS * CELL_PITCH;
    a.matrix.row_factors += expert * ROWS;
    a.bias += expert * ROWS;
    return a;
}
