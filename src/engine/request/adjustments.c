#include "engine/request/adjustments.h"

#include "base/memory.h"

/* It is finite, so that an end token can still be sampled if a mask allows nothing else. */
#define SUPPRESSION_PENALTY 1e30f

typedef struct mr_token_record {
    float bias;
    int32_t generated;  /* times that the token occurs in the reply */
    int32_t suppressed; /* positive while it is an end token that min_tokens suppresses */
    bool in_prompt;
} mr_token_record;

/* The token's bucket in `index`, or the empty one where it belongs, by linear probing. */
static int32_t *find_bucket(const mr_adjustments *adjustments, int32_t token)
{
    for (uint64_t probe = mr_mix(token);; probe++) {
        int32_t *bucket = &adjustments->index[probe & (2 * (uint64_t)adjustments->capacity - 1)];
        if (*bucket == 0 || adjustments->entries[*bucket - 1].token == token) return bucket;
    }
}

static bool double_capacity(mr_adjustments *adjustments)
{
    size_t n_entries = adjustments->capacity, n_records = n_entries,
           capacity = MR_MAX(2 * n_entries, 64);
    int32_t *index = mr_alloc(2 * capacity, sizeof *index);
    if (!index || !mr_reserve(&adjustments->entries, &n_entries, capacity) ||
        !mr_reserve(&adjustments->records, &n_records, capacity)) {
        mr_free(index);
        return false;
    }
    mr_free(adjustments->index);
    adjustments->index = index;
    adjustments->capacity = (int32_t)capacity;
    for (int32_t i = 0; i < adjustments->count; i++)
        *find_bucket(adjustments, adjustments->entries[i].token) = i + 1;
    return true;
}

static mr_logit_adjustment entry_for(const mr_adjustments *adjustments, int32_t token,
                                     const mr_token_record *record)
{
    float divisor = record->in_prompt || record->generated ? adjustments->repetition : 1;
    float addend = record->bias;
    if (record->generated)
        addend -= adjustments->presence + adjustments->frequency * record->generated;
    if (record->suppressed) addend -= SUPPRESSION_PENALTY;
    return (mr_logit_adjustment){token, divisor, addend};
}

/* Adds `change` to the token's record, which starts blank, and recomputes the token's entry. */
static bool update(mr_adjustments *adjustments, int32_t token, mr_token_record change)
{
    if (adjustments->count == adjustments->capacity && !double_capacity(adjustments)) return false;
    int32_t *bucket = find_bucket(adjustments, token);
    if (*bucket == 0) {
        adjustments->records[adjustments->count] = (mr_token_record){0};
        *bucket = ++adjustments->count;
    }
    mr_token_record *record = &adjustments->records[*bucket - 1];
    record->bias += change.bias;
    record->generated += change.generated;
    record->suppressed += change.suppressed;
    record->in_prompt |= change.in_prompt;
    adjustments->entries[*bucket - 1] = entry_for(adjustments, token, record);
    return true;
}

static bool update_all(mr_adjustments *adjustments, mr_token_list list, mr_token_record change)
{
    for (int32_t i = 0; i < list.count; i++)
        if (!update(adjustments, list.tokens[i], change)) return false;
    return true;
}

bool mr_adjustments_init(mr_adjustments *adjustments, const mr_request_options *options,
                         mr_token_list end_tokens, mr_token_list prompt)
{
    *adjustments = (mr_adjustments){
        .repetition = options->repetition_penalty != 0 ? options->repetition_penalty : 1,
        .presence = options->presence_penalty,
        .frequency = options->frequency_penalty,
        .n_suppressed = options->min_tokens,
        .end_tokens = end_tokens,
    };
    for (size_t i = 0; i < options->n_logit_bias; i++) {
        mr_token_value bias = options->logit_bias[i];
        if (!update(adjustments, bias.token, (mr_token_record){.bias = bias.value})) return false;
    }
    if (adjustments->repetition != 1 &&
        !update_all(adjustments, prompt, (mr_token_record){.in_prompt = true}))
        return false;
    return adjustments->n_suppressed == 0 ||
           update_all(adjustments, adjustments->end_tokens, (mr_token_record){.suppressed = 1});
}

static bool penalises(const mr_adjustments *adjustments)
{
    return adjustments->repetition != 1 || adjustments->presence != 0 ||
           adjustments->frequency != 0;
}

bool mr_adjustments_revise(mr_logit_adjustment *revisions, const mr_adjustments *adjustments,
                           const int32_t *drafts, int32_t n_drafts)
{
    if (!penalises(adjustments)) return false;
    for (int32_t i = 0; i < n_drafts; i++) {
        int32_t bucket = adjustments->count ? *find_bucket(adjustments, drafts[i]) : 0;
        mr_token_record record = bucket ? adjustments->records[bucket - 1] : (mr_token_record){0};
        for (int32_t j = 0; j <= i; j++) record.generated += drafts[j] == drafts[i];
        revisions[i] = entry_for(adjustments, drafts[i], &record);
    }
    return true;
}

bool mr_adjustments_count_generated(mr_adjustments *adjustments, int32_t token)
{
    if (penalises(adjustments) && !update(adjustments, token, (mr_token_record){.generated = 1}))
        return false;
    if (adjustments->n_suppressed == 0 || --adjustments->n_suppressed > 0) return true;
    return update_all(adjustments, adjustments->end_tokens, (mr_token_record){.suppressed = -1});
}

void mr_adjustments_release(mr_adjustments *adjustments)
{
    mr_free(adjustments->entries);
    mr_free(adjustments->records);
    mr_free(adjustments->index);
}
