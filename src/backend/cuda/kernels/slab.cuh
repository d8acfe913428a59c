/* A slab is a rectangle of a matrix in shared memory, as the tensor-core products stage it.
 *
 * They work in units of 32 columns. Lane (g, t) takes columns 8t to 8t + 7 of a unit, from rows g
 * and g + 8 of a 16-row tile and from token g, and two mma instructions consume them. That is not
 * the order in which the instruction numbers its columns, but both operands agree on it, and so
 * row-major data needs no repacking. */
#pragma once

#include "codes.cuh"
#include "output.cuh"

/* The 16-byte chunks of a row are shuffled by its number, so that the lanes that read together
 * (two rows of 16-bit pieces, four of 8-bit or eight of 4-bit) meet no bank twice. */
template <int ROW_BYTES, int ELEMENT_BITS> INLINE int swizzled(int row, int byte)
{
    int key = ROW_BYTES < 128 ? row / 2 % 4 : row * ELEMENT_BITS / 4 % 8;
    return row * ROW_BYTES + (byte ^ 16 * key);
}

/* A tile's 16 rows make 16 outputs, or 8 from gate rows 0 to 7 and up rows 8 to 15. */
constexpr int TILE_OUTPUTS = OUTPUT_STEP == GATED ? 8 : 16;

/* The outputs that a slab's rows make. Rows for outputs past `count` are read as zeros. */
struct Outputs {
    int first, count;

    INLINE int place(int slab_row) const
    {
        return OUTPUT_STEP == GATED ? slab_row / 16 * 8 + slab_row % 8 : slab_row;
    }
    INLINE int matrix_row(int slab_row) const
    {
        return first + place(slab_row) + (OUTPUT_STEP == GATED && slab_row & 8 ? OUTPUTS : 0);
    }
};

template <int HEIGHT, int SPAN> struct alignas(16) Slab {
    static constexpr int ROW_BYTES = SPAN * BITS / 8, UNITS = SPAN / 32;
    /* A row's cells for these columns; a copy moves at least the 4 bytes around them. */
    static constexpr int OWN_CELL_BYTES = SPAN / CELL_COLUMNS * CELL_BYTES;
    static constexpr int RECORD = OWN_CELL_BYTES < 4 ? 4 : OWN_CELL_BYTES;

    u8 bytes[HEIGHT * (ROW_BYTES + (GROUP ? RECORD : 0))];

    /* Starts copying columns from step * SPAN on, as one of THREADS threads. */
    template <int THREADS>
    INLINE void fetch(const mr_matrix_arguments &matrix, Outputs outputs, int step, int thread)
    {
        constexpr int ACROSS = ROW_BYTES / 16, DOWN = THREADS / ACROSS;
        int byte = thread % ACROSS * 16, from = step * ROW_BYTES + byte;
        bool inside = PITCH % ROW_BYTES == 0 || from < PITCH;
#pragma unroll
        for (int pass = 0; pass < HEIGHT / DOWN; pass++) {
            int row = pass * DOWN + thread / ACROSS;
            copy_async_once(bytes + swizzled<ROW_BYTES, BITS>(row, byte),
                            matrix.elements + size_t(outputs.matrix_row(row)) * PITCH + from,
                            inside && outputs.place(row) < outputs.count);
        }
        if constexpr (GROUP != 0) {
            constexpr int GRAIN = RECORD < 16 ? RECORD : 16, GRAINS = RECORD / GRAIN;
#pragma unroll
            for (int pass = 0; pass < divide_up(HEIGHT * GRAINS, THREADS); pass++) {
                int i = pass * THREADS + thread, row = i / GRAINS;
                int offset = (step * OWN_CELL_BYTES & ~3) + i % GRAINS * GRAIN;
                if (row < HEIGHT)
                    copy_async<GRAIN>(bytes + HEIGHT * ROW_BYTES + i * GRAIN,
                                      matrix.cells + size_t(outputs.matrix_row(row)) * CELL_PITCH +
                                          offset,
                                      offset < CELL_PITCH && outputs.place(row) < outputs.count);
            }
        }
    }

    /* This lane's pieces of two units, from the tile at row `top`: [unit][row g, row g + 8]. */
    INLINE void read(Piece (&pieces)[2][2], int top, int unit) const
    {
        u32 lane = threadIdx.x % 32;
        if constexpr (BITS == 4) {
            uint4 m = load_matrices(
                bytes + swizzled<ROW_BYTES, 4>(top + lane % 16, (unit + lane / 16) * 16));
            pieces[0][0] = {{m.x}}, pieces[0][1] = {{m.y}}, pieces[1][0] = {{m.z}},
            pieces[1][1] = {{m.w}};
        } else {
#pragma unroll
            for (int i = 0; i < 4; i++) {
                int row = top + lane / 4 + i % 2 * 8, byte = ((unit + i / 2) * 4 + lane % 4) * BITS;
                pieces[i / 2][i % 2] =
                    *reinterpret_cast<const Piece *>(bytes + swizzled<ROW_BYTES, BITS>(row, byte));
            }
        }
    }

    /* The cell of this lane's piece of a unit. */
    INLINE Cell cell(int row, int unit, int step) const
    {
        const u8 *record = bytes + HEIGHT * ROW_BYTES + row * RECORD + step * OWN_CELL_BYTES % 4;
        return Cell(record, 32 * unit + (CELL_COLUMNS < 32 ? threadIdx.x % 4 * 8 : 0));
    }
};

/* sums[16 rows][8 tokens] += one unit, from the pairs of rows g and g + 8 and of token g. */
INLINE void multiply_unit(float (&sums)[4], uint4 upper, uint4 lower, uint4 x)
{
    mma<ACTIVATION>(sums, {upper.x, lower.x, upper.y, lower.y}, x.x, x.y);
    mma<ACTIVATION>(sums, {upper.z, lower.z, upper.w, lower.w}, x.z, x.w);
}
