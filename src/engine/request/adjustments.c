#include "engine/request/adjustments.h"

#include "base/memory.h"

#define SUPPRESSION_PENALTY 1e30f

typedef struct mr_token_record {
    float bias;
    int32_t generated; /* times */
    bool in_prompt, suppressed;
} mr_token_record;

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

/* The token's record, which is blank if it is new; or NULL. */
static mr_token_record *find_record(mr_adjustments *adjustments, int32_t token)
{
    if (adjustments->count == adjustments->capacity && !double_capacity(adjustments)) return NULL;
    int32_t *bucket = find_bucket(adjustments, token);
    if (*bucket == 0) {
        adjustments->entries[adjustments->count].token = token;
        adjustments->records[adjustments->count] = (mr_token_record){0};
        *bucket = ++adjustments->count;
    }
    return &adjustments->records[*bucket - 1];
}

static void update_adjustment(mr_adjustments *adjustments, const mr_token_record *record)
{
    mr_logit_adjustment *adjustment = &adjustments->entries[record - adjustments->records];
    adjustment->divisor = record->in_prompt || record->generated ? adjustments->repetition : 1;
    adjustment->addend = record->bias;
    if (record->generated)
        adjustment->addend -= adjustments->presence + adjustments->frequency * record->generated;
    if (record->suppressed) adjustment->addend -= SUPPRESSION_PENALTY;
}

bool mr_adjustments_init(mr_adjustments *adjustments, const mr_request_options *options,
                         const int32_t *prompt, int32_t n_prompt)
{
    *adjustments = (mr_adjustments){
        .repetition = options->repetition_penalty != 0 ? options->repetition_penalty : 1,
        .presence = options->presence_penalty,
        .frequency = options->frequency_penalty,
    };
    for (size_t i = 0; i < options->n_logit_bias; i++) {
        mr_token_record *record = find_record(adjustments, options->logit_bias[i].token);
        if (!record) return false;
        record->bias += options->logit_bias[i].value;
        update_adjustment(adjustments, record);
    }
    for (int32_t i = 0; i < n_prompt && adjustments->repetition != 1; i++) {
        mr_token_record *record = find_record(adjustments, prompt[i]);
        if (!record) return false;
        record->in_prompt = true;
        update_adjustment(adjustments, record);
    }
    return true;
}

bool mr_adjustments_count_generated(mr_adjustments *adjustments, int32_t token)
{
    if (adjustments->repetition == 1 && adjustments->presence == 0 && adjustments->frequency == 0)
        return true;
    mr_token_record *record = find_record(adjustments, token);
    if (!record) return false;
    record->generated++;
    update_adjustment(adjustments, record);
    return true;
}

bool mr_adjustments_suppress(mr_adjustments *adjustments, const int32_t *tokens, int32_t n_tokens,
                             bool suppressed)
{
    for (int32_t i = 0; i < n_tokens; i++) {
        mr_token_record *record = find_record(adjustments, tokens[i]);
        if (!record) return false;
        record->suppressed = suppressed;
        update_adjustment(adjustments, record);
    }
    return true;
}

void mr_adjustments_release(mr_adjustments *adjustments)
{
    mr_free(adjustments->entries);
    mr_free(adjustments->records);
    mr_free(adjustments->index);
    *adjustments = (mr_adjustments){0};
}
