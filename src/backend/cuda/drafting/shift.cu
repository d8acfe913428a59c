/* Gives each position the hidden state of the position before, or stores the states that later runs
 * will need for that (mr_shift_op).
 *
 * Layout   The operator's slice of a page is [2][COLUMNS], and position p has row p % 2.
 * Bound    Latency in decode. So the page is looked up before the PDL wait. The cache and the
 *          counts of accepted drafts are read only after it, since kernels just before may write
 *          them.
 * Block    One for each token, with the row in registers.
 * Defines  Those of row.cuh; CACHE_TYPE; STORES.
 * Check    The CPU back end's shift. */
#include "backend/cuda/drafting/arguments.h"
#include "backend/cuda/drafting/row.cuh"

INLINE u8 *cached_row(const mr_shift_arguments &a, int sequence, int position)
{
    int page = a.pages[a.first_page[sequence] + position / a.block_size];
    return a.cache + page * a.page_bytes + position % 2 * COLUMNS * SIZE<CACHE_TYPE>;
}

INLINE void load_row(const mr_shift_arguments &a, int token, int sequence, int position)
{
    bool starts_run = token == a.first_token[sequence];
    const u8 *cached = starts_run && position > 0 ? cached_row(a, sequence, position - 1) : nullptr;
    pdl_wait();

    Row row;
    if (!starts_run)
        row.read<F32>(a.input + size_t(token - 1) * a.input_pitch, COLUMNS);
    else if (position > 0)
        row.read<CACHE_TYPE>(cached, COLUMNS);
    row.write<F32>(a.output + size_t(token) * a.output_pitch, COLUMNS);
}

INLINE void store_row(const mr_shift_arguments &a, int token, int sequence, int position)
{
    int first = a.first_token[sequence], last = a.first_token[sequence + 1] - 1;
    bool ends_page = (position + 1) % a.block_size == 0;
    u8 *cached = cached_row(a, sequence, position);
    pdl_wait();

    if (a.accepted) last = first + a.accepted[sequence];
    if (token > last || (token < last && !ends_page)) return;
    Row row;
    row.read<F32>(a.input + size_t(token) * a.input_pitch, COLUMNS);
    row.write<CACHE_TYPE>(cached, COLUMNS);
}

extern "C" __global__ void __launch_bounds__(32 * WARPS) shift(const mr_shift_arguments a)
{
    int token = blockIdx.x;
    if (STORES)
        store_row(a, token, a.sequences[token], a.positions[token]);
    else
        load_row(a, token, a.sequences[token], a.positions[token]);
}
