/* Prompt lookup (n-gram) speculation: finds an earlier occurrence of the sequence's last tokens,
 * and proposes the tokens that followed it.
 *
 * N-grams go into a hash table as they arrive, so a token costs the same at any length. The drafter
 * backs off after misses, by requiring a longer match. It checks its prediction against every new
 * token, whether or not a step verified a draft, so backing off needs no trial steps. */
#include "base/memory.h"
#include "base/numbers.h"
#include "engine/speculation/drafter.h"

enum {
    MIN_MATCH = 2,
    MAX_MATCH = 16,   /* the longest match that is looked for, or required */
    USUAL_DRAFTS = 4, /* the most to propose, until the streak is longer than this */
    /* A streak this long has paid off: its first token only starts the drafting. */
    PAYING_STREAK = 2,
    /* The hash table has ENTRIES_PER_TOKEN for the prompt and a reply of up to USUAL_REPLY. */
    USUAL_REPLY = 2048,
    ENTRIES_PER_TOKEN = 4,
};

/* The sizes of n-gram that are indexed. When a reply copies a text with changes, the short one
 * finds the source again soon after a change. The long one tells common phrases apart. */
static const int32_t NGRAMS[] = {MIN_MATCH, 4};

typedef struct ngram_drafter {
    mr_drafter base;
    int32_t n_seen;   /* tokens of the sequence that are indexed */
    int32_t source;   /* the earlier position whose token is predicted to come next */
    int32_t matched;  /* tokens before `source` that equal the sequence's last tokens */
    int32_t required; /* the least `matched` at which to propose drafts */
    int32_t streak;   /* correct predictions in a row, whether or not they were proposed */
    uint64_t size;    /* of `latest`: a power of two */
    int32_t latest[]; /* by an n-gram's hash: the position after its latest occurrence, or 0 */
} ngram_drafter;

/* Indexes the n-gram that ends before `end`, and returns the entry that it replaces. That is the
 * end of the previous occurrence, or of another n-gram with the same hash, or 0. */
static int32_t index_ngram(ngram_drafter *drafter, const int32_t *tokens, int32_t end, int32_t n)
{
    if (end < n) return 0;
    uint64_t hash = mr_hash(n, tokens + end - n, n * sizeof *tokens);
    int32_t *entry = &drafter->latest[hash & (drafter->size - 1)], earlier = *entry;
    *entry = end;
    return earlier;
}

static bool trusts_source(const ngram_drafter *drafter)
{
    return drafter->matched > 0 && drafter->matched >= drafter->required;
}

/* Checks the prediction against the token that really came next. */
static void score_source(ngram_drafter *drafter, const int32_t *tokens, int32_t token)
{
    if (drafter->matched > 0 && tokens[drafter->source] == token) {
        drafter->streak++;
        drafter->source++;
        drafter->matched++;
        return;
    }
    /* A change in a copied text causes a few misses in a row, so back off one token at a time, and
     * reset as soon as a streak pays. */
    if (drafter->streak >= PAYING_STREAK)
        drafter->required = MIN_MATCH;
    else if (trusts_source(drafter))
        drafter->required = MR_MIN(drafter->required + 1, MAX_MATCH);
    drafter->matched = drafter->streak = 0;
}

/* How many tokens before `earlier` equal those before `end`, up to MAX_MATCH. */
static int32_t match_before(const int32_t *tokens, int32_t earlier, int32_t end)
{
    int32_t length = 0, limit = MR_MIN(earlier, MAX_MATCH);
    while (length < limit && tokens[earlier - 1 - length] == tokens[end - 1 - length]) length++;
    return length;
}

/* Takes in tokens[end - 1], and changes to another source if that has a longer match. */
static void observe(ngram_drafter *drafter, const int32_t *tokens, int32_t end)
{
    score_source(drafter, tokens, tokens[end - 1]);
    for (size_t i = 0; i < MR_COUNT(NGRAMS); i++) {
        int32_t earlier = index_ngram(drafter, tokens, end, NGRAMS[i]);
        int32_t matched = match_before(tokens, earlier, end);
        if (matched <= drafter->matched) continue;
        drafter->source = earlier;
        drafter->matched = matched;
    }
}

static int32_t propose(mr_drafter *base, int32_t *tokens, int32_t n_tokens, int32_t limit)
{
    ngram_drafter *drafter = (ngram_drafter *)base;
    while (drafter->n_seen < n_tokens) observe(drafter, tokens, ++drafter->n_seen);
    if (!trusts_source(drafter)) return 0;
    int32_t count = drafter->streak > USUAL_DRAFTS ? limit : MR_MIN(limit, USUAL_DRAFTS);
    /* If the source is near the end, the copy runs on into the drafts and repeats a short cycle. */
    for (int32_t i = 0; i < count; i++) tokens[n_tokens + i] = tokens[drafter->source + i];
    return count;
}

mr_drafter *mr_ngram_drafter_create(const int32_t *prompt, int32_t n_prompt, int32_t length)
{
    uint64_t size = 1, expected = MR_MIN(length, n_prompt + USUAL_REPLY);
    while (size < ENTRIES_PER_TOKEN * expected) size *= 2;
    ngram_drafter *drafter = mr_alloc(1, sizeof *drafter + size * sizeof *drafter->latest);
    if (!drafter) return NULL;
    *drafter = (ngram_drafter){
        {.propose = propose}, .n_seen = n_prompt, .required = MIN_MATCH, .size = size};
    for (int32_t end = 1; end <= n_prompt; end++)
        for (size_t i = 0; i < MR_COUNT(NGRAMS); i++) index_ngram(drafter, prompt, end, NGRAMS[i]);
    return &drafter->base;
}
