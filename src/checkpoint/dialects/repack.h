/* Repacks quantised elements from a checkpoint's layout into our row-major one, on a thread
 * pool. */
#pragma once

#include "checkpoint/dialects/module.h"

/* Each of these sets the weight's elements, in the order of its permutation if it has one. The
 * weight has its code already. */

/* From 32-bit words [ceil(columns * bits / 32)][rows], each holding consecutive inputs. */
mr_status mr_repack_gptq(mr_module *module, const mr_tensor *words);

/* From 32-bit words [columns][ceil(rows / 8)], each holding 8 outputs in AWQ's order. */
mr_status mr_repack_awq(mr_module *module, const mr_tensor *words);

/* From rows that may be padded, with `flip` XORed into each byte. Copies only if it must. */
mr_status mr_repack_rows(mr_module *module, const mr_tensor *rows, uint8_t flip);

/* From one run of 4-bit elements, the first in the high nibble. */
mr_status mr_repack_high_first(mr_module *module, const mr_tensor *codes);

/* AWQ keeps output i of eight in this nibble of their word. */
static inline int mr_awq_nibble(size_t i)
{
    return i % 8 / 2 + i % 2 * 4;
}

static inline uint32_t mr_word_at(const void *words, size_t index)
{
    uint32_t word;
    memcpy(&word, (const char *)words + index * sizeof word, sizeof word);
    return word;
}
