#include "model/generation.h"

#include <float.h>
#include <math.h>

#include "base/error.h"
#include "base/numbers.h"
#include "model/families/config.h"
#include "model/gguf/generation.h"

#define OWN_FILE "generation_config.json"
#define END_KEY "eos_token_id"

enum { MAX_END_TOKENS = 1024 };

/* ---- Lists ----------------------------------------------------------------------------------- */

/* A lone value stands for a list of one. */
static size_t count_items(const json_t *list)
{
    return json_is_array(list) ? json_array_size(list) : list != NULL;
}

static const json_t *item_at(const json_t *list, size_t index)
{
    return json_is_array(list) ? json_array_get(list, index) : list;
}

static void *allocate(mr_arena *arena, size_t count, size_t size, mr_error *fault)
{
    void *items = mr_arena_alloc(arena, count, size);
    if (!items) (void)mr_fail_memory(fault);
    return items;
}

static int64_t read_id(mr_config file, const char *key, const json_t *item)
{
    if (json_is_integer(item)) return json_integer_value(item);
    mr_config_reject(file, key, "a token id or a list of them");
    return -1;
}

/* ---- End tokens ------------------------------------------------------------------------------ */

static bool can_generate(const mr_generation *generation, int64_t id)
{
    return id >= 0 && id < generation->vocabulary;
}

static bool is_end_token(const mr_generation *generation, int64_t id)
{
    for (int32_t i = 0; i < generation->n_end_tokens; i++)
        if (generation->end_tokens[i] == id) return true;
    return false;
}

void mr_generation_add_end_token(mr_generation *generation, int64_t id)
{
    if (can_generate(generation, id) && !is_end_token(generation, id))
        generation->end_tokens[generation->n_end_tokens++] = (int32_t)id;
}

static void read_end_tokens(mr_generation *generation, mr_config file)
{
    const json_t *list = mr_config_get(file, END_KEY);
    if (count_items(list) > MAX_END_TOKENS)
        mr_config_reject(file, END_KEY, "a list of at most 1024 ids");
    for (size_t i = 0; i < count_items(list) && file.fault->status == MR_OK; i++)
        mr_generation_add_end_token(generation, read_id(file, END_KEY, item_at(list, i)));
}

/* ---- What is obeyed -------------------------------------------------------------------------- */

static float read_share(mr_config file, const char *key)
{
    double share = mr_config_number(file, key, 0);
    if (share > 1) mr_config_reject(file, key, "from 0 to 1");
    return (float)share;
}

static void read_sampling(mr_request_options *defaults, mr_config file)
{
    /* As in transformers, a temperature counts only beside do_sample. */
    float temperature = (float)mr_config_number(file, "temperature", 1);
    defaults->temperature = mr_config_flag(file, "do_sample", false) ? temperature : 0;
    int32_t top_k = mr_config_integer(file, "top_k", 0, -1, INT32_MAX);
    defaults->top_k = MR_MAX(top_k, 0);
    /* A top_p of 0 keeps the likeliest token, where ours would turn the filter off. */
    if (mr_config_get(file, "top_p")) defaults->top_p = fmaxf(read_share(file, "top_p"), FLT_MIN);
    defaults->min_p = read_share(file, "min_p");
    defaults->repetition_penalty = (float)mr_config_number(file, "repetition_penalty", 0);
    defaults->max_tokens = mr_config_integer(file, "max_new_tokens", 0, 1, INT32_MAX);
}

/* The one token of an entry of bad_words_ids, or -1. As in transformers, an end token stays. */
static int64_t read_bad_word(const mr_generation *generation, mr_config file, const json_t *word)
{
    const char *key = "bad_words_ids";
    if (!json_is_integer(json_array_get(word, 0)))
        mr_config_reject(file, key, "a list of lists of token ids");
    if (json_array_size(word) > 1)
        mr_config_refuse(file, key, "remove the words that have more than one token");
    int64_t id = json_integer_value(json_array_get(word, 0));
    return is_end_token(generation, id) ? -1 : id;
}

static void read_bans(mr_generation *generation, mr_config file, mr_arena *arena)
{
    const json_t *tokens = mr_config_get(file, "suppress_tokens");
    const json_t *words = mr_config_get(file, "bad_words_ids");
    size_t n_tokens = count_items(tokens), count = n_tokens + count_items(words);
    mr_token_value *bans = allocate(arena, count, sizeof *bans, file.fault);
    generation->defaults.logit_bias = bans;
    for (size_t i = 0; i < count && file.fault->status == MR_OK; i++) {
        int64_t id = i < n_tokens ? read_id(file, "suppress_tokens", item_at(tokens, i))
                                  : read_bad_word(generation, file, item_at(words, i - n_tokens));
        if (can_generate(generation, id))
            bans[generation->defaults.n_logit_bias++] = (mr_token_value){(int32_t)id, -INFINITY};
    }
}

static void read_stops(mr_request_options *defaults, mr_config file, mr_arena *arena)
{
    const json_t *list = mr_config_get(file, "stop_strings");
    const char **stops = allocate(arena, count_items(list), sizeof *stops, file.fault);
    defaults->stop = stops;
    defaults->n_stop = count_items(list);
    for (size_t i = 0; i < defaults->n_stop && file.fault->status == MR_OK; i++) {
        const char *stop = json_string_value(item_at(list, i));
        if (!stop || !*stop || strlen(stop) < json_string_length(item_at(list, i)))
            mr_config_reject(file, "stop_strings", "strings that are not empty and hold no NUL");
        else if (!(stops[i] = mr_arena_copy(arena, stop, strlen(stop))))
            (void)mr_fail_memory(file.fault);
    }
}

/* ---- What is refused ------------------------------------------------------------------------- */

typedef enum effect { ALWAYS, IF_SAMPLING, IF_GREEDY } effect;

/* The other settings of transformers' GenerationConfig that change a reply. Those of beam search
 * count only beside num_beams. */
static const struct unsupported {
    const char *key;
    double least, most; /* the numbers that change nothing; NAN if there are none */
    effect effect;
} UNSUPPORTED[] = {
    {"begin_suppress_tokens", NAN, NAN, ALWAYS},
    {"constraints", NAN, NAN, ALWAYS},
    {"dola_layers", NAN, NAN, ALWAYS},
    {"encoder_no_repeat_ngram_size", 0, 0, ALWAYS},
    {"encoder_repetition_penalty", 1, 1, ALWAYS},
    {"epsilon_cutoff", 0, 0, IF_SAMPLING},
    {"eta_cutoff", 0, 0, IF_SAMPLING},
    {"exponential_decay_length_penalty", NAN, NAN, ALWAYS},
    {"force_words_ids", NAN, NAN, ALWAYS},
    {"forced_bos_token_id", NAN, NAN, ALWAYS},
    {"forced_eos_token_id", NAN, NAN, ALWAYS},
    {"guidance_scale", 1, 1, ALWAYS},
    {"max_time", NAN, NAN, ALWAYS},
    {"min_length", 0, 1, ALWAYS}, /* it counts the prompt */
    {"min_new_tokens", 0, 0, ALWAYS},
    {"no_repeat_ngram_size", 0, 0, ALWAYS},
    {"num_beams", 1, 1, ALWAYS},
    {"penalty_alpha", 0, 0, IF_GREEDY},
    {"sequence_bias", NAN, NAN, ALWAYS},
    {"token_healing", NAN, NAN, ALWAYS},
    {"top_h", NAN, NAN, IF_SAMPLING},
    {"typical_p", 1, 1, IF_SAMPLING},
    {"watermarking_config", NAN, NAN, ALWAYS},
};

static bool is_neutral(const json_t *value, const struct unsupported *setting)
{
    double number = json_number_value(value);
    if (json_is_number(value)) return number >= setting->least && number <= setting->most;
    return !value || json_is_false(value) || count_items(value) == 0;
}

static void refuse_unsupported(mr_config file)
{
    effect own = mr_config_flag(file, "do_sample", false) ? IF_SAMPLING : IF_GREEDY;
    for (const struct unsupported *at = UNSUPPORTED; at < UNSUPPORTED + MR_COUNT(UNSUPPORTED); at++)
        if ((at->effect == ALWAYS || at->effect == own) &&
            !is_neutral(mr_config_get(file, at->key), at))
            mr_config_refuse(file, at->key, "remove the key to generate without it");
}

/* ---- Overrides ------------------------------------------------------------------------------- */

static const struct overridable {
    const char *key;
    bool implies_sampling; /* vLLM has no do_sample, so its users never give one */
} OVERRIDABLE[] = {
    {"temperature", true},
    {"top_k", true},
    {"top_p", true},
    {"min_p", true},
    {.key = "do_sample"},
    {.key = "repetition_penalty"},
    {.key = "presence_penalty"},
    {.key = "frequency_penalty"},
    {.key = "max_new_tokens"},
    {.key = "stop_strings"},
    {.key = "suppress_tokens"},
    {.key = "bad_words_ids"},
    {.key = END_KEY},
};

static bool is_setting(const char *key)
{
    for (size_t i = 0; i < MR_COUNT(OVERRIDABLE); i++)
        if (!strcmp(key, OVERRIDABLE[i].key)) return true;
    for (size_t i = 0; i < MR_COUNT(UNSUPPORTED); i++)
        if (!strcmp(key, UNSUPPORTED[i].key)) return true;
    return false;
}

/* A file may hold keys for other programs, but an override is meant to have an effect. */
static void override(json_t *settings, mr_config given, const mr_gguf *gguf)
{
    bool failed = false;
    for (size_t i = 0; i < MR_COUNT(OVERRIDABLE); i++)
        if (OVERRIDABLE[i].implies_sampling && mr_config_get(given, OVERRIDABLE[i].key))
            failed |= json_object_set(settings, "do_sample", json_true()) != 0;
    const char *key;
    json_t *value;
    json_object_foreach((json_t *)given.values, key, value)
    {
        if (mr_gguf_generation_drops(gguf, key, value)) continue;
        if (!is_setting(key))
            mr_config_refuse(given, key,
                             "the settings include temperature, top_k, top_p, min_p, the penalties "
                             "and max_new_tokens");
        failed |= json_object_set(settings, key, value) != 0;
    }
    if (failed) (void)mr_fail_memory(given.fault);
}

/* transformers has no presence or frequency penalty, so only the overrides give one. */
static float read_penalty(mr_config given, const char *key)
{
    const json_t *value = mr_config_get(given, key);
    if (json_is_number(value) && fabs(json_number_value(value)) <= 2)
        return (float)json_number_value(value);
    if (value) mr_config_reject(given, key, "from -2 to 2");
    return 0;
}

/* ---- The whole ------------------------------------------------------------------------------- */

/* As in transformers, what `outer` leaves unset comes from the text model's part. */
static json_t *merge_sections(mr_config outer, mr_config text)
{
    json_t *merged = json_object(), *value;
    bool failed = !merged || (text.values && json_object_update(merged, (json_t *)text.values));
    const char *key;
    json_object_foreach((json_t *)outer.values, key, value)
    {
        failed |= !json_is_null(value) && json_object_set(merged, key, value);
    }
    if (failed) (void)mr_fail_memory(outer.fault);
    return merged;
}

mr_status mr_generation_read(mr_generation *generation, const char *folder, const mr_gguf *gguf,
                             const json_t *config, json_t *overrides, int32_t vocabulary,
                             mr_arena *arena, mr_error *err)
{
    json_t *settings = NULL;
    *generation = (mr_generation){0};
    /* Room for three lists, and for the tokenizer's end token. */
    int32_t *end_tokens = mr_arena_alloc(arena, 3 * MAX_END_TOKENS + 1, sizeof *end_tokens);
    if (!end_tokens) return mr_fail_memory(err);
    MR_TRY(gguf ? mr_gguf_generation(&settings, gguf, overrides, err)
                : mr_json_load_optional(&settings, folder, OWN_FILE, err));

    mr_error fault = {0};
    mr_config outer = {config, .fault = &fault}, text = mr_config_section(outer, "text_config");
    mr_generation read = {.vocabulary = vocabulary, .end_tokens = end_tokens};
    read_end_tokens(&read, outer);
    read_end_tokens(&read, text);
    const char *name = settings && fault.status == MR_OK ? OWN_FILE : "config.json";
    if (gguf) name = mr_gguf_path(gguf);
    if (!settings && fault.status == MR_OK) settings = merge_sections(outer, text);

    mr_config file = {settings, .fault = &fault}, given = {overrides, .fault = &fault};
    if (fault.status == MR_OK) override(settings, given, gguf);
    read.defaults.presence_penalty = read_penalty(given, "presence_penalty");
    read.defaults.frequency_penalty = read_penalty(given, "frequency_penalty");
    read_end_tokens(&read, file);
    read_sampling(&read.defaults, file);
    read_bans(&read, file, arena);
    read_stops(&read.defaults, file, arena);
    refuse_unsupported(file);
    json_decref(settings);
    if (fault.status != MR_OK) return mr_fail(err, fault.status, "%s: %s", name, fault.message);
    *generation = read;
    return MR_OK;
}
