/* What the kernels of mr_indexer_op share. A *key block* is POOLED consecutive positions.
 *
 * Layout   In a page, a layer has [BLOCK_SIZE / POOLED] pooled keys and then [BLOCK_SIZE] raw ones,
 *          each of HEAD_SIZE in the activation type.
 * Defines  ACTIVATION; HEADS; HEAD_SIZE, a multiple of 32; ROPE_WIDTH; INPUT_PITCH; CHOSEN_PITCH,
 *          in integers; POOLED; TOP_K; BLOCK_SIZE, a multiple of POOLED; WARPS. */
#pragma once

#include "backend/cuda/indexer/arguments.h"
#include "backend/cuda/runtime/common.cuh"

/* The key blocks that are complete with a token. */
INLINE int count_blocks(const mr_indexer_arguments &a, int token)
{
    return u32(a.positions[token] + 1) / POOLED;
}

/* A sequence's cached keys. */
struct PagedKeys {
    const mr_indexer_arguments &a;
    const int *pages;

    INLINE PagedKeys(const mr_indexer_arguments &a, int sequence)
        : a(a), pages(a.pages + a.first_page[sequence])
    {
    }
    INLINE u16 *page(u32 position) const
    {
        return reinterpret_cast<u16 *>(a.cache + u32(pages[position / BLOCK_SIZE]) * a.page_bytes);
    }
    INLINE u16 *pooled(u32 block) const
    {
        return page(block * POOLED) + block % (BLOCK_SIZE / POOLED) * HEAD_SIZE;
    }
    INLINE u16 *raw(u32 position) const
    {
        return page(position) + (BLOCK_SIZE / POOLED + position % BLOCK_SIZE) * HEAD_SIZE;
    }
};
