#include "engine/adjustments.h"

#include "base/memory.h"

#define HELD_OFF_PENALTY 1e30f

typedef struct mr_token_record {
    float bias;
    int32_t generated; /* times */
    bool in_prompt, held_off;
} mr_token_record;

static int32_t *find_place(const mr_adjustments *adjustments, int32_t token)
{
    for (uint64_t probe = mr_mix(token);; probe++) {
        int32_t *place = &adjustments->places[probe & (2 * (uint64_t)adjustments->capacity - 1)];
        if (*place == 0 || adjustments->adjustments[*place - 1].token == token) return place;
    }
}

static bool double_capacity(mr_adjustments *adjustments)
{
    size_t n_adjustments = adjustments->capacity, n_records = n_adjustments,
           capacity = MR_MAX(2 * n_adjustments, 64);
    int32_t *places = mr_alloc(2 * capacity, sizeof *places);
    if (!places || !mr_reserve(&adjustments->adjustments, &n_adjustments, capacity) ||
        !mr_reserve(&adjustments->records, &n_records, capacity)) {
        mr_free(places);
        return false;
    }
    mr_free(adjustments->places);
    adjustments->places = places;
    adjustments->capacity = (int32_t)capacity;
    for (int32_t i = 0; i < adjustments->count; i++)
        *find_place(adjustments, adjustments->adjustments[i].token) = i + 1;
    return true;
}

/* The token's record, which is blank if it is new; or NULL. */
static mr_token_record *find_record(mr_adjustments *adjustments, int32_t token)
{
    if (adjustments->count == adjustments->capacity && !double_capacity(adjustments)) return NULL;
    int32_t *place = find_place(adjustments, token);
    if (*place == 0) {
        adjustments->adjustments[adjustments->count].token = token;
        adjustments->records[adjustments->count] = (mr_token_record){0};
        *place = ++adjustments->count;
    }
    return &adjustments->records[*place - 1];
}

static void update_edit(mr_adjustments *adjustments, const mr_token_record *record)
{
    mr_logit_adjustment *adjustment = &adjustments->adjustments[record - adjustments->records];
    adjustment->divisor = record->in_prompt || record->generated ? adjustments->repetition : 1;
    adjustment->addend = record->bias;
    if (record->generated)
        adjustment->addend -= adjustments->presence + adjustments->frequency * record->generated;
    if (record->held_off) adjustment->addend -= HELD_OFF_PENALTY;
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
        update_edit(adjustments, record);
    }
    for (int32_t i = 0; i < n_prompt && adjustments->repetition != 1; i++) {
        mr_token_record *record = find_record(adjustments, prompt[i]);
        if (!record) return false;
        record->in_prompt = true;
        update_edit(adjustments, record);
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
    update_edit(adjustments, record);
    return true;
}

bool mr_adjustments_hold_off(mr_adjustments *adjustments, const int32_t *tokens, int32_t n_tokens,
                             bool held_off)
{
    for (int32_t i = 0; i < n_tokens; i++) {
        mr_token_record *record = find_record(adjustments, tokens[i]);
        if (!record) return false;
        record->held_off = held_off;
        update_edit(adjustments, record);
    }
    return true;
}

void mr_adjustments_release(mr_adjustments *adjustments)
{
    mr_free(adjustments->adjustments);
    mr_free(adjustments->records);
    mr_free(adjustments->places);
    *adjustments = (mr_adjustments){0};
}
