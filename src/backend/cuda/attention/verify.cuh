/* What attention_verify and attention_merge must agree on: a sequence's run, and how its context is
 * split. */
#pragma once

#include "backend/cuda/attention/split_kv.cuh"

/* Tiles that are worth a split even when every SM has a block. A second block hides the first's
 * softmax, and 32 tiles are several times the size of its partials. */
constexpr int LONG_TILES = 32;

/* A sequence's tokens in the round: positions `start` to `length` - 1. */
struct Run {
    int first_token, start, length;

    INLINE Run(const mr_attention_arguments &a, int sequence)
        : first_token(sequence * a.run_tokens), start(a.positions[first_token]),
          length(start + a.run_tokens)
    {
    }
    /* Of the positions that any of the tokens sees. */
    INLINE KvSplit split(const mr_attention_arguments &a) const
    {
        return {a,      first_seen(start), end_of_seen(length - 1, length),
                length, a.max_splits,      LONG_TILES};
    }
};
