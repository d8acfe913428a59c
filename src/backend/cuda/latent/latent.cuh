/* What the latent attention kernels share: the shape, and addressing in the paged cache.
 *
 * Layout   In a page, a layer has [BLOCK_SIZE][RANK + ROPE_WIDTH]. The up-projection is
 *          [HEADS][PLAIN_SIZE + VALUE_SIZE][RANK]: each head's K, and then its V.
 * Defines  ACTIVATION, the type of everything but sums; HEADS; RANK, PLAIN_SIZE, VALUE_SIZE and
 *          ROPE_WIDTH, multiples of 16; BLOCK_SIZE (tokens in a page). */
#pragma once

#include "backend/cuda/latent/arguments.h"
#include "backend/cuda/runtime/common.cuh"

constexpr int WIDTH = RANK + ROPE_WIDTH;           /* of a cached token, and of an absorbed query */
constexpr int HEAD_SIZE = PLAIN_SIZE + ROPE_WIDTH; /* of a query as it arrives */
constexpr int HEAD_ROWS = PLAIN_SIZE + VALUE_SIZE; /* of the up-projection */

/* The cached tokens of one sequence, reached through its page table. */
struct PagedLatents {
    u8 *base;
    u64 page_bytes;
    const int *pages;

    INLINE PagedLatents(const mr_latent_arguments &a, int sequence)
        : base(a.cache), page_bytes(a.page_bytes), pages(a.pages + a.first_page[sequence])
    {
    }
    INLINE u32 page(u32 position) const
    {
        return __ldg(pages + position / BLOCK_SIZE);
    }
    INLINE u16 *row(u32 position, u32 its_page) const
    {
        return reinterpret_cast<u16 *>(base + its_page * page_bytes) +
               position % BLOCK_SIZE * WIDTH;
    }
    INLINE u16 *row(u32 position) const
    {
        return row(position, page(position));
    }
};

/* Eight elements at an address that is aligned to 16 bytes. */
INLINE uint4 &chunk_at(u16 *first)
{
    return *reinterpret_cast<uint4 *>(first);
}

INLINE uint4 chunk_at(const u16 *first)
{
    return *reinterpret_cast<const uint4 *>(first);
}
