/* Merges into "added_tokens" the tokens from tokenizer_config.json, special_tokens_map.json and
 * added_tokens.json. As in transformers, a new token takes the next free id. The ids listed in the
 * files only give the order. */
#include "text/tokenizer/config.h"

#include <stdlib.h>

#include "base/error.h"
#include "base/memory.h"
#include "base/utf8.h"
#include "text/tokenizer/stages/stage.h"

#define CONFIG "tokenizer_config.json"
#define MAP "special_tokens_map.json"
#define ADDED "added_tokens.json"

/* A token here is a string, or an object with a "content" and flags. */
typedef struct collector {
    const char *folder;
    json_t *list;       /* "added_tokens" of tokenizer.json, which grows */
    json_t *by_content; /* its entries */
    json_t *named;      /* the special tokens with a role, such as "eos_token", by that name */
    json_t *extra;      /* a list of those without */
    json_t *special;    /* the contents of both kinds, as keys */
    bool failed;        /* memory ran out */
} collector;

static mr_slice content_of(const json_t *token)
{
    return json_is_string(token) ? mr_json_slice(token) : mr_stage_text(token, "content");
}

static bool is_token(const json_t *value)
{
    return json_is_string(value) || json_is_string(json_object_get(value, "content"));
}

static json_t *look_up(const json_t *table, const json_t *token)
{
    mr_slice content = content_of(token);
    return json_object_getn(table, content.data, content.length);
}

static void enter(collector *g, json_t *table, const json_t *token, json_t *value)
{
    mr_slice content = content_of(token);
    if (json_object_setn(table, content.data, content.length, value)) g->failed = true;
}

static void set_special(collector *g, json_t *entry, bool special)
{
    if (json_object_set_new(entry, "special", json_boolean(special))) g->failed = true;
}

/* An entry of the list, with every flag spelled out. */
static json_t *make_entry(mr_slice content, const json_t *flags, bool special)
{
    special |= mr_stage_flag(flags, "special", false);
    return json_pack("{s:s%, s:b, s:b, s:b, s:b, s:b}", "content", content.data, content.length,
                     "special", special, "normalized", mr_stage_flag(flags, "normalized", !special),
                     "single_word", mr_stage_flag(flags, "single_word", false), "lstrip",
                     mr_stage_flag(flags, "lstrip", false), "rstrip",
                     mr_stage_flag(flags, "rstrip", false));
}

/* Adds an entry, which it releases, or changes the flags of the one with that content. A token that
 * was special stays so. */
static void put(collector *g, json_t *entry)
{
    json_t *old = look_up(g->by_content, entry);
    if (mr_stage_flag(old, "special", false)) set_special(g, entry, true);
    if (old ? json_object_update(old, entry) : json_array_append(g->list, entry)) g->failed = true;
    if (!old) enter(g, g->by_content, entry, entry);
    json_decref(entry);
}

static mr_status refuse(const collector *g, const char *file, const char *key, const char *wanted,
                        mr_error *err)
{
    return mr_fail(err, MR_ERR_FORMAT, "%s/%s: \"%s\" should be %s", g->folder, file, key, wanted);
}

/* ---- Special tokens ---- */

/* Enters the standard roles first, which fixes their order. A class's default token is used only if
 * it is already in the vocabulary or among the added tokens. */
static void name_defaults(collector *g, const mr_tokenizer_class *class, const mr_vocab *vocab)
{
    static const char *const ROLES[MR_N_TOKEN_ROLES] = {
        "bos_token", "eos_token", "unk_token", "sep_token", "pad_token", "cls_token", "mask_token"};
    for (size_t i = 0; i < MR_COUNT(ROLES); i++) {
        const char *text = class ? class->default_tokens[i] : NULL;
        bool known = text && (json_object_get(g->by_content, text) ||
                              mr_vocab_find(vocab, mr_slice_of(text)) >= 0);
        if (json_object_set_new(g->named, ROLES[i], known ? json_string(text) : json_null()))
            g->failed = true;
    }
}

static mr_status read_roles(collector *g, json_t *fields, bool any_key, const char *file,
                            mr_error *err)
{
    for (void *at = json_object_iter(fields); at; at = json_object_iter_next(fields, at)) {
        const char *key = json_object_iter_key(at);
        json_t *value = json_object_iter_value(at);
        if (!any_key && !mr_slice_ends(mr_slice_of(key), mr_slice_of("_token"))) continue;
        if (is_token(value) || json_is_null(value))
            g->failed |= json_object_set(g->named, key, value) != 0;
        else if (any_key || json_object_get(g->named, key))
            return refuse(g, file, key, "a token", err);
    }
    return MR_OK;
}

static mr_status read_special(collector *g, json_t *fields, const char *file, mr_error *err)
{
    MR_TRY(read_roles(g, fields, false, file, err));
    const char *key = "extra_special_tokens";
    if (!json_object_get(fields, key) && !json_array_size(g->extra))
        key = "additional_special_tokens";
    json_t *extra = mr_json_field(fields, key);
    if (json_is_object(extra)) return read_roles(g, extra, true, file, err);
    bool is_list = !extra || json_is_array(extra);
    for (size_t i = 0; i < json_array_size(extra); i++)
        is_list &= is_token(json_array_get(extra, i));
    if (!is_list) return refuse(g, file, key, "a list of tokens", err);
    if (extra && json_array_extend(g->extra, extra)) g->failed = true;
    return MR_OK;
}

static void index_special(collector *g)
{
    for (size_t i = 0; i < json_array_size(g->extra); i++)
        enter(g, g->special, json_array_get(g->extra, i), json_true());
    for (void *at = json_object_iter(g->named); at; at = json_object_iter_next(g->named, at))
        enter(g, g->special, json_object_iter_value(at), json_true());
}

/* A token that is there already keeps its flags, but a role makes it special. */
static void add_special(collector *g, const json_t *token, bool by_role, bool resets_flags)
{
    mr_slice content = content_of(token);
    json_t *old = look_up(g->by_content, token);
    if (!content.length) return;
    if (!old || resets_flags)
        put(g, make_entry(content, resets_flags ? NULL : token, true));
    else if (by_role)
        set_special(g, old, true);
}

static bool has_role(const collector *g, mr_slice text, const char *role)
{
    return text.length && mr_slice_equal(text, content_of(json_object_get(g->named, role)));
}

/* Some models use id 0, which is "!", as their pad token. It must not be special, since ordinary
 * text needs it. */
static void spare_padding_character(collector *g, const mr_vocab *vocab)
{
    const json_t *pad = json_object_get(g->named, "pad_token");
    mr_slice text = content_of(pad);
    if (mr_utf8_count(text.data, text.length) == 1 && mr_vocab_find(vocab, text) >= 0 &&
        !has_role(g, text, "eos_token"))
        set_special(g, look_up(g->by_content, pad), false);
}

/* ---- Tokens listed by id ---- */

typedef struct listed {
    json_int_t id;
    mr_slice content;
    const json_t *flags; /* NULL in added_tokens.json */
} listed;

static int compare_ids(const void *a, const void *b)
{
    json_int_t first = ((const listed *)a)->id, second = ((const listed *)b)->id;
    return (first > second) - (first < second);
}

/* added_tokens_decoder has tokens by id, and added_tokens.json ids by content. */
static mr_status read_listed(listed *out, const collector *g, void *at, bool by_id, mr_error *err)
{
    mr_slice key = {json_object_iter_key(at), json_object_iter_key_len(at)};
    const json_t *value = json_object_iter_value(at);
    if (!by_id) {
        *out = (listed){json_integer_value(value), key, NULL};
        return json_is_integer(value) ? MR_OK : refuse(g, ADDED, key.data, "an id", err);
    }
    char *end;
    *out = (listed){strtoll(key.data, &end, 10), content_of(value), value};
    if (key.length && !*end && json_is_object(value) && is_token(value)) return MR_OK;
    return refuse(g, CONFIG, "added_tokens_decoder", "an object of tokens by id", err);
}

static mr_status add_listed(collector *g, json_t *table, bool by_id, mr_error *err)
{
    listed *tokens = mr_alloc(json_object_size(table) + 1, sizeof *tokens);
    mr_status status = tokens ? MR_OK : mr_fail_memory(err);
    size_t count = 0;
    for (void *at = json_object_iter(table); at && status == MR_OK;
         at = json_object_iter_next(table, at))
        status = read_listed(&tokens[count++], g, at, by_id, err);
    if (status == MR_OK) qsort(tokens, count, sizeof *tokens, compare_ids);
    for (size_t i = 0; i < count && status == MR_OK; i++) {
        mr_slice content = tokens[i].content;
        if (by_id)
            put(g, make_entry(content, tokens[i].flags, false));
        else if (!json_object_getn(g->by_content, content.data, content.length))
            put(g, make_entry(content, NULL,
                              json_object_getn(g->special, content.data, content.length)));
    }
    mr_free(tokens);
    return status;
}

/* ---- The files ---- */

/* transformers reads the two older files only if the config has no added_tokens_decoder. */
static mr_status read_files(collector *g, json_t *config, mr_error *err)
{
    json_t *decoder = json_object_get(config, "added_tokens_decoder"), *older;
    MR_TRY(read_special(g, config, CONFIG, err));
    if (decoder) {
        if (!json_is_object(decoder))
            return refuse(g, CONFIG, "added_tokens_decoder", "an object of tokens by id", err);
        return add_listed(g, decoder, true, err);
    }
    MR_TRY(mr_json_load_optional(&older, g->folder, MAP, err));
    mr_status status = read_special(g, older, MAP, err);
    json_decref(older);
    MR_TRY(status);
    index_special(g);
    MR_TRY(mr_json_load_optional(&older, g->folder, ADDED, err));
    status = add_listed(g, older, false, err);
    json_decref(older);
    return status;
}

static mr_status gather(collector *g, const mr_vocab *vocab, json_t *config,
                        const mr_tokenizer_class *class, mr_error *err)
{
    for (size_t i = 0; i < json_array_size(g->list); i++)
        enter(g, g->by_content, json_array_get(g->list, i), json_array_get(g->list, i));
    name_defaults(g, class, vocab);
    MR_TRY(read_files(g, config, err));
    bool resets_flags = class && class->resets_flags;
    for (void *at = json_object_iter(g->named); at; at = json_object_iter_next(g->named, at))
        add_special(g, json_object_iter_value(at), true, resets_flags);
    for (size_t i = 0; i < json_array_size(g->extra); i++)
        add_special(g, json_array_get(g->extra, i), false, resets_flags);
    spare_padding_character(g, vocab);
    return g->failed ? mr_fail_memory(err) : MR_OK;
}

mr_status mr_tokenizer_config_add_tokens(mr_tokenizer_config *out, json_t *settings,
                                         const mr_vocab *vocab, json_t *config,
                                         const mr_tokenizer_class *class, const char *folder,
                                         mr_error *err)
{
    if (!json_object_get(settings, "added_tokens") &&
        json_object_set_new(settings, "added_tokens", json_array()))
        return mr_fail_memory(err);
    json_t *list = json_object_get(settings, "added_tokens");
    if (!json_is_array(list)) return MR_OK; /* its stage refuses it */
    collector g = {folder, list, json_object(), json_object(), json_array(), json_object(), false};
    mr_status status = g.by_content && g.named && g.extra && g.special
                           ? gather(&g, vocab, config, class, err)
                           : mr_fail_memory(err);
    mr_slice unknown = mr_stage_text(json_object_get(settings, "model"), "unk_token");
    out->unknown_is_boundary =
        has_role(&g, unknown, "bos_token") || has_role(&g, unknown, "eos_token");
    mr_slice end = content_of(json_object_get(g.named, "eos_token"));
    out->end_token = json_stringn(end.data, end.length);
    if (status == MR_OK && !out->end_token) status = mr_fail_memory(err);
    json_decref(g.by_content);
    json_decref(g.named);
    json_decref(g.extra);
    json_decref(g.special);
    return status;
}
