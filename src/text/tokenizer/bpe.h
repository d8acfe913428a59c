/* The BPE model. A word, which is one piece from the pre-tokenizer, starts as one symbol for each
 * character. Adjacent symbols are then merged in order of merge rank. */
#pragma once

#include "base/numbers.h"
#include "text/tokenizer/control.h"
#include "text/tokenizer/scan.h"
#include "text/tokenizer/vocab.h"

/* A growing list of ids. Like a buffer, it is empty when zeroed and remembers a failure. */
typedef struct mr_id_list {
    int32_t *ids;
    size_t count, capacity;
    bool failed;
} mr_id_list;

void mr_id_list_push(mr_id_list *list, int32_t id);
void mr_id_list_append(mr_id_list *list, const int32_t *ids, size_t count);

typedef struct mr_merge {
    int32_t left, right, merged;
    uint32_t rank; /* the lowest merges first, and several may be equal; 0 marks a free slot */
} mr_merge;

enum { MR_BPE_DIRECT_CODES = 0x180 }; /* ASCII and the whole byte-level alphabet */

/* An id of -1 means that the vocabulary has no such token. */
typedef struct mr_bpe {
    mr_vocab vocab;
    mr_merge *merges; /* a hash table by pair */
    size_t n_slots;   /* a power of two, at most half full */
    mr_slice prefix;  /* continuing_subword_prefix */
    mr_slice suffix;  /* end_of_word_suffix */
    mr_slice unknown; /* unk_token; if it is empty, unknown characters are dropped */
    int32_t unknown_id;
    bool fuse_unknown;
    bool ignore_merges;    /* a word that is a token is taken whole */
    int32_t byte_ids[256]; /* <0xNN>, under byte fallback */
    int32_t character_ids[MR_BPE_DIRECT_CODES];
} mr_bpe;

/* `bpe` starts zeroed, and is released even after a failure. */
mr_status mr_bpe_load(mr_bpe *bpe, const mr_tokenizer_file *file, mr_error *err);
void mr_bpe_release(mr_bpe *bpe);

/* The steps of loading, for a vocabulary and merges that are not JSON. `model` is the "model" of
 * tokenizer.json. `pair` holds a merge's two tokens, the right one from `middle` on. */
void mr_bpe_configure(mr_bpe *bpe, const json_t *model);
mr_status mr_bpe_resolve_pair(mr_merge *merge, const mr_bpe *bpe, mr_buffer *pair, size_t middle,
                              mr_error *err);
mr_status mr_bpe_index(mr_bpe *bpe, const json_t *model, const mr_merge *merges, size_t n_merges,
                       mr_error *err);

/* The slot that holds this pair, or the free one where it belongs. */
static inline mr_merge *mr_bpe_slot(const mr_bpe *bpe, int32_t left, int32_t right)
{
    for (size_t i = mr_mix((uint64_t)left << 32 | (uint32_t)right);; i++) {
        mr_merge *slot = &bpe->merges[i & (bpe->n_slots - 1)];
        if (!slot->rank || (slot->left == left && slot->right == right)) return slot;
    }
}

/* The token of one character, without affixes; or -1. */
static inline int32_t mr_bpe_character(const mr_bpe *bpe, int32_t code, mr_slice spelling)
{
    return (uint32_t)code < MR_BPE_DIRECT_CODES ? bpe->character_ids[code]
                                                : mr_vocab_find(&bpe->vocab, spelling);
}

/* Working memory for the words of one text. Set the first three fields, and zero the rest. */
typedef struct mr_bpe_scratch {
    size_t max_ids;    /* a word may be abandoned once the output is sure to exceed this */
    mr_id_set banned;  /* control tokens, which BPE must not produce from ordinary text */
    bool bans_unknown; /* the unknown token is banned too */
    mr_buffer spelling;
    mr_id_list symbols; /* of a long word: symbols read, but not yet final */
    struct mr_bpe_link *links;
    struct mr_bpe_candidate *heap;
    size_t links_capacity, heap_capacity, heap_count;
    struct mr_bpe_memo *memos; /* cache of recent words; points to their ids in the output */
    size_t n_words;
    bool lacks_unknown; /* the unknown token was needed, and is not in the vocabulary */
    bool needs_banned;  /* some character can be encoded only as the banned `needed_id` */
    int32_t needed_id;
} mr_bpe_scratch;

/* Appends a word's ids. A scratch must always be used with the same `out`, which its cache refers
 * to. */
void mr_bpe_encode(mr_id_list *out, const mr_bpe *bpe, mr_bpe_scratch *scratch, mr_slice word);

/* False if it had run out of memory. */
bool mr_bpe_scratch_release(mr_bpe_scratch *scratch);
