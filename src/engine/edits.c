#include "engine/edits.h"

#include "base/memory.h"

#define HELD_OFF_PENALTY 1e30f

typedef struct mr_token_record {
    float bias;
    int32_t generated; /* times */
    bool in_prompt, held_off;
} mr_token_record;

static int32_t *find_place(const mr_edits *edits, int32_t token)
{
    for (uint64_t probe = mr_mix(token);; probe++) {
        int32_t *place = &edits->places[probe & (2 * (uint64_t)edits->capacity - 1)];
        if (*place == 0 || edits->edits[*place - 1].token == token) return place;
    }
}

static bool double_capacity(mr_edits *edits)
{
    size_t n_edits = edits->capacity, n_records = n_edits, capacity = MR_MAX(2 * n_edits, 64);
    int32_t *places = mr_alloc(2 * capacity, sizeof *places);
    if (!places || !mr_reserve(&edits->edits, &n_edits, capacity) ||
        !mr_reserve(&edits->records, &n_records, capacity)) {
        mr_free(places);
        return false;
    }
    mr_free(edits->places);
    edits->places = places;
    edits->capacity = (int32_t)capacity;
    for (int32_t i = 0; i < edits->count; i++) *find_place(edits, edits->edits[i].token) = i + 1;
    return true;
}

/* The token's record, which is blank if it is new; or NULL. */
static mr_token_record *find_record(mr_edits *edits, int32_t token)
{
    if (edits->count == edits->capacity && !double_capacity(edits)) return NULL;
    int32_t *place = find_place(edits, token);
    if (*place == 0) {
        edits->edits[edits->count].token = token;
        edits->records[edits->count] = (mr_token_record){0};
        *place = ++edits->count;
    }
    return &edits->records[*place - 1];
}

static void update_edit(mr_edits *edits, const mr_token_record *record)
{
    mr_logit_edit *edit = &edits->edits[record - edits->records];
    edit->divisor = record->in_prompt || record->generated ? edits->repetition : 1;
    edit->addend = record->bias;
    if (record->generated) edit->addend -= edits->presence + edits->frequency * record->generated;
    if (record->held_off) edit->addend -= HELD_OFF_PENALTY;
}

bool mr_edits_init(mr_edits *edits, const mr_request_options *options, const int32_t *prompt,
                   int32_t n_prompt)
{
    *edits = (mr_edits){
        .repetition = options->repetition_penalty != 0 ? options->repetition_penalty : 1,
        .presence = options->presence_penalty,
        .frequency = options->frequency_penalty,
    };
    for (size_t i = 0; i < options->n_logit_bias; i++) {
        mr_token_record *record = find_record(edits, options->logit_bias[i].token);
        if (!record) return false;
        record->bias += options->logit_bias[i].value;
        update_edit(edits, record);
    }
    for (int32_t i = 0; i < n_prompt && edits->repetition != 1; i++) {
        mr_token_record *record = find_record(edits, prompt[i]);
        if (!record) return false;
        record->in_prompt = true;
        update_edit(edits, record);
    }
    return true;
}

bool mr_edits_count_generated(mr_edits *edits, int32_t token)
{
    if (edits->repetition == 1 && edits->presence == 0 && edits->frequency == 0) return true;
    mr_token_record *record = find_record(edits, token);
    if (!record) return false;
    record->generated++;
    update_edit(edits, record);
    return true;
}

bool mr_edits_hold_off(mr_edits *edits, const int32_t *tokens, int32_t n_tokens, bool held_off)
{
    for (int32_t i = 0; i < n_tokens; i++) {
        mr_token_record *record = find_record(edits, tokens[i]);
        if (!record) return false;
        record->held_off = held_off;
        update_edit(edits, record);
    }
    return true;
}

void mr_edits_release(mr_edits *edits)
{
    mr_free(edits->edits);
    mr_free(edits->records);
    mr_free(edits->places);
    *edits = (mr_edits){0};
}
