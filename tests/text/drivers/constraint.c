/* Drives a constraint for tests and bench/masks.py: constraint MODEL, with a JSON object on each
 * line of standard input, and one in answer to each. It has the CPU time of each mask in
 * "mask_seconds", and that of compiling in "compile_seconds".
 *
 *   "schema" or "chat"  the constraint, as JSON text
 *   "walks"             how many replies to sample at random under the masks; answered by "replies"
 *   "steps"             the most tokens in each of those
 *   "closers"           the first bytes of the tokens that those favour, so that they end
 *   "texts"             replies to try as the tokenizer cuts them; answered by "accepted"
 *   "prefixes"          lists of tokens; answered by the tokens "allowed" after each, and by
 * whether it ends "in_free_text". A prefix whose matcher fails has the message instead "audit"
 * compare each mask with what the matcher accepts, token by token */
#include <stdio.h>
#include <stdlib.h>
#include <time.h>

#include "base/memory.h"
#include "base/numbers.h"
#include "base/utf8.h"
#include "model/model.h"
#include "text/constraint.h"
#include "text/slice.h"

enum { MAX_STEPS = 3000 };

typedef struct driver {
    mr_model *model;
    mr_model_facts facts;
    const mr_tokenizer *tokenizer;
    mr_constraint *constraint;
    uint64_t samples;
    const char *closers;
    json_t *mask_seconds;
    mr_error err;
} driver;

static void require(bool good, const char *what)
{
    if (good) return;
    fprintf(stderr, "%s\n", what);
    exit(1);
}

static double cpu_seconds(void)
{
    struct timespec now;
    clock_gettime(CLOCK_THREAD_CPUTIME_ID, &now);
    return now.tv_sec + now.tv_nsec / 1e9;
}

static bool allows(const uint32_t *mask, int32_t token)
{
    return mask[token / 32] >> token % 32 & 1;
}

static bool is_end(const driver *d, int32_t token)
{
    for (int i = 0; i < d->facts.n_end_tokens; i++)
        if (d->facts.end_tokens[i] == token) return true;
    return false;
}

static const uint32_t *mask_of(driver *d, mr_matcher *matcher)
{
    const uint32_t *mask;
    double start = cpu_seconds();
    require(mr_matcher_mask(&mask, matcher, &d->err) == MR_OK, d->err.message);
    json_array_append_new(d->mask_seconds, json_real(cpu_seconds() - start));
    return mask;
}

static mr_matcher *matcher_after(driver *d, const int32_t *tokens, size_t count)
{
    mr_matcher *matcher;
    require(mr_matcher_create(&matcher, d->constraint, &d->err) == MR_OK, d->err.message);
    for (size_t i = 0; i < count; i++)
        require(mr_matcher_accept(matcher, tokens[i], &d->err) == MR_OK, d->err.message);
    return matcher;
}

static void audit(driver *d, const uint32_t *mask, const int32_t *tokens, size_t count)
{
    for (int32_t token = 0; token < d->facts.vocabulary; token++) {
        mr_matcher *matcher = matcher_after(d, tokens, count);
        bool taken = mr_matcher_accept(matcher, token, NULL) == MR_OK;
        require(taken == allows(mask, token), "the mask and the matcher disagree");
        mr_matcher_free(matcher);
    }
}

/* Any allowed token; but now and then one that closes something, so that replies end. */
static int32_t sample(driver *d, const uint32_t *mask, size_t step)
{
    bool closing = mr_mix(d->samples++) % 100 < 15 + step / 2;
    int32_t best = -1;
    uint64_t best_score = 0;
    for (int32_t token = 0; token < d->facts.vocabulary; token++) {
        if (!allows(mask, token)) continue;
        size_t length;
        const char *bytes = mr_tokenizer_bytes(&length, d->tokenizer, token);
        bool closes = is_end(d, token) || (length && strchr(d->closers, bytes[0]));
        uint64_t score = mr_mix(d->samples++) >> 1 | (uint64_t)(closing && closes) << 63;
        if (score < best_score) continue;
        best = token;
        best_score = score;
    }
    require(best >= 0, "a mask allows nothing");
    return best;
}

/* The reply; null if it did not end; or false if it is not UTF-8. */
static json_t *walk(driver *d, size_t most_steps, bool audited)
{
    int32_t tokens[MAX_STEPS];
    mr_matcher *matcher = matcher_after(d, tokens, 0);
    mr_buffer text = {0};
    size_t step = 0, length;
    for (; step < most_steps; step++) {
        const uint32_t *mask = mask_of(d, matcher);
        if (audited) audit(d, mask, tokens, step);
        tokens[step] = sample(d, mask, step);
        require(mr_matcher_accept(matcher, tokens[step], &d->err) == MR_OK, d->err.message);
        if (is_end(d, tokens[step])) break;
        const char *bytes = mr_tokenizer_bytes(&length, d->tokenizer, tokens[step]);
        mr_buffer_append(&text, bytes, length);
    }
    json_t *reply =
        step < most_steps ? json_stringn(mr_slice_buffer(&text).data, text.length) : json_null();
    mr_buffer_release(&text);
    mr_matcher_free(matcher);
    return reply ? reply : json_false();
}

static bool accepts(driver *d, const json_t *text)
{
    int32_t *ids;
    size_t count, i = 0;
    require(mr_model_encode(&ids, &count, d->model, json_string_value(text),
                            json_string_length(text), false, &d->err) == MR_OK,
            d->err.message);
    mr_matcher *matcher = matcher_after(d, ids, 0);
    for (; i < count && allows(mask_of(d, matcher), ids[i]); i++)
        require(mr_matcher_accept(matcher, ids[i], &d->err) == MR_OK, d->err.message);
    bool accepted = i == count && allows(mask_of(d, matcher), d->facts.end_tokens[0]);
    mr_matcher_free(matcher);
    mr_free(ids);
    return accepted;
}

static json_t *allowed_after(json_t *in_free_text, driver *d, const json_t *prefix)
{
    mr_matcher *matcher = matcher_after(d, NULL, 0);
    const uint32_t *mask;
    mr_status status = MR_OK;
    for (size_t i = 0; i < json_array_size(prefix) && status == MR_OK; i++)
        status = mr_matcher_accept(matcher, json_integer_value(json_array_get(prefix, i)), &d->err);
    if (status == MR_OK) status = mr_matcher_mask(&mask, matcher, &d->err);
    json_t *allowed = status == MR_OK ? json_array() : json_string(d->err.message);
    for (int32_t token = 0; status == MR_OK && token < d->facts.vocabulary; token++)
        if (allows(mask, token)) json_array_append_new(allowed, json_integer(token));
    json_array_append_new(in_free_text, json_boolean(mr_matcher_is_free(matcher)));
    mr_matcher_free(matcher);
    return allowed;
}

static json_t *answer(driver *d, const json_t *job)
{
    const char *schema = json_string_value(json_object_get(job, "schema"));
    const char *chat = json_string_value(json_object_get(job, "chat"));
    double start = cpu_seconds();
    mr_status status = chat ? mr_constraint_from_chat(&d->constraint, d->model, chat, &d->err)
                            : mr_constraint_from_schema(&d->constraint, d->model, schema, &d->err);
    if (status != MR_OK)
        return json_pack("{sbss}", "unsupported", status == MR_ERR_UNSUPPORTED, "error",
                         d->err.message);
    if (!d->constraint) return json_pack("{sb}", "free", true);
    double compile_seconds = cpu_seconds() - start;

    json_t *replies = json_array(), *accepted = json_array(), *allowed = json_array(),
           *in_free_text = json_array(), *item;
    const json_t *steps = json_object_get(job, "steps");
    size_t index, most_steps = steps ? MR_MIN(json_integer_value(steps), MAX_STEPS) : MAX_STEPS;
    const char *closers = json_string_value(json_object_get(job, "closers"));
    d->closers = closers ? closers : "\"]}<";
    d->samples = 0;
    d->mask_seconds = json_array();
    for (json_int_t i = json_integer_value(json_object_get(job, "walks")); i > 0; i--)
        json_array_append_new(replies,
                              walk(d, most_steps, json_is_true(json_object_get(job, "audit"))));
    json_array_foreach(json_object_get(job, "texts"), index, item)
        json_array_append_new(accepted, json_boolean(accepts(d, item)));
    json_array_foreach(json_object_get(job, "prefixes"), index, item)
        json_array_append_new(allowed, allowed_after(in_free_text, d, item));
    mr_constraint_free(d->constraint);
    return json_pack("{sososososfso}", "replies", replies, "accepted", accepted, "allowed", allowed,
                     "in_free_text", in_free_text, "compile_seconds", compile_seconds,
                     "mask_seconds", d->mask_seconds);
}

int main(int argc, char **argv)
{
    driver d = {0};
    mr_model_options options = {sizeof options, .without_weights = true};
    require(argc == 2, "usage: constraint MODEL");
    require(mr_model_open(&d.model, argv[1], &options, &d.err) == MR_OK &&
                mr_model_tokenizer(&d.tokenizer, d.model, &d.err) == MR_OK &&
                mr_model_read_facts(&d.facts, d.model, &d.err) == MR_OK,
            d.err.message);

    char *line = NULL;
    for (size_t capacity = 0; getline(&line, &capacity, stdin) > 0;) {
        json_t *job = json_loads(line, JSON_ALLOW_NUL, NULL), *result = answer(&d, job);
        json_dumpf(result, stdout, JSON_ENSURE_ASCII);
        puts("");
        fflush(stdout);
        json_decref(result);
        json_decref(job);
    }
    free(line);
    mr_model_free(d.model);
}
