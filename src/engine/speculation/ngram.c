#include "engine/speculation/drafter.h"

#include "base/memory.h"
#include "base/numbers.h"

enum {
    MIN_MATCH = 2,
    MAX_MATCH = 16, /* that is looked for, or required */
    USUAL_DRAFTS = 4,
    PAYING_STREAK = 2, /* the first token only starts the drafting; the second is a gain */
    USUAL_REPLY = 2048,
    ENTRIES_PER_TOKEN = 4,
};

/* A short n-gram finds a source soon after an edit, and a long one tells common phrases apart. */
static const int32_t NGRAMS[] = {MIN_MATCH, 4};

/* Notes the n-gram that ends before `end`, and returns where it last did: perhaps wrongly, or 0. */
static int32_t index_ngram(mr_drafter *drafter, const int32_t *tokens, int32_t end, int32_t n)
{
    if (end < n) return 0;
    uint64_t hash = mr_hash(n, tokens + end - n, n * sizeof *tokens);
    int32_t *entry = &drafter->latest[hash & (drafter->size - 1)], earlier = *entry;
    *entry = end;
    return earlier;
}

bool mr_drafter_init(mr_drafter *drafter, const int32_t *prompt, int32_t n_prompt, int32_t length)
{
    *drafter = (mr_drafter){.size = 1, .required = MIN_MATCH};
    uint64_t expected = MR_MIN(length, n_prompt + USUAL_REPLY);
    while (drafter->size < ENTRIES_PER_TOKEN * expected) drafter->size *= 2;
    drafter->latest = mr_alloc(drafter->size, sizeof *drafter->latest);
    if (!drafter->latest) return false;
    for (int32_t end = 1; end <= n_prompt; end++)
        for (size_t i = 0; i < MR_COUNT(NGRAMS); i++) index_ngram(drafter, prompt, end, NGRAMS[i]);
    return true;
}

void mr_drafter_release(mr_drafter *drafter)
{
    mr_free(drafter->latest);
    *drafter = (mr_drafter){0};
}

static bool trusts_source(const mr_drafter *drafter)
{
    return drafter->matched > 0 && drafter->matched >= drafter->required;
}

static void score_source(mr_drafter *drafter, const int32_t *tokens, int32_t token)
{
    if (drafter->matched > 0 && tokens[drafter->source] == token) {
        drafter->streak++;
        drafter->source++;
        drafter->matched++;
        return;
    }
    /* An edit brings a few misses in a row, so back off gently and come back at once. */
    if (drafter->streak >= PAYING_STREAK)
        drafter->required = MIN_MATCH;
    else if (trusts_source(drafter))
        drafter->required = MR_MIN(drafter->required + 1, MAX_MATCH);
    drafter->matched = drafter->streak = 0;
}

static int32_t match_before(const int32_t *tokens, int32_t earlier, int32_t end)
{
    int32_t length = 0, limit = MR_MIN(earlier, MAX_MATCH);
    while (length < limit && tokens[earlier - 1 - length] == tokens[end - 1 - length]) length++;
    return length;
}

void mr_drafter_observe(mr_drafter *drafter, const int32_t *tokens, int32_t n_tokens)
{
    if (!drafter->latest) return;
    score_source(drafter, tokens, tokens[n_tokens - 1]);
    for (size_t i = 0; i < MR_COUNT(NGRAMS); i++) {
        int32_t earlier = index_ngram(drafter, tokens, n_tokens, NGRAMS[i]);
        int32_t matched = match_before(tokens, earlier, n_tokens);
        if (matched <= drafter->matched) continue;
        drafter->source = earlier;
        drafter->matched = matched;
    }
}

int32_t mr_drafter_propose(const mr_drafter *drafter, int32_t *tokens, int32_t n_tokens,
                           int32_t limit)
{
    if (!trusts_source(drafter)) return 0;
    int32_t count = drafter->streak > USUAL_DRAFTS ? limit : MR_MIN(limit, USUAL_DRAFTS);
    /* A near source runs on into the drafts themselves, which continues a short cycle. */
    for (int32_t i = 0; i < count; i++) tokens[n_tokens + i] = tokens[drafter->source + i];
    return count;
}
