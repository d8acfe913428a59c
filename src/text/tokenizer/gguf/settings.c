#include "text/tokenizer/gguf/settings.h"

#include "base/error.h"
#include "base/memory.h"
#include "base/numbers.h"
#include "base/utf8.h"
#include "text/tokenizer/patterns.h"

#define PRE MR_GGUF_TOKENIZER "pre"
#define SCHEME MR_GGUF_TOKENIZER "metaspace.prepend_scheme"

/* What a file leaves to the name of its pre-tokenizer, or of its model. */
typedef struct traits {
    const char *name;
    const char *patterns[6]; /* split the text into words, one after another */
    bool breaks_lines;       /* before that, each run of newlines begins a piece */
    bool gpt2_pattern;       /* GPT-2's pattern splits it too */
    bool ignore_merges, nfc, add_bos, add_eos, space_prefix;
} traits;

static const traits PRE_TOKENIZERS[] = {
    {"llama-bpe", {MR_PATTERN_LLAMA3}, .ignore_merges = true, .add_bos = true},
    {"llama3", {MR_PATTERN_LLAMA3}, .ignore_merges = true, .add_bos = true},
    {"llama-v3", {MR_PATTERN_LLAMA3}, .ignore_merges = true, .add_bos = true},
    {"dbrx", .patterns = {MR_PATTERN_LLAMA3}},
    {"smaug-bpe", .patterns = {MR_PATTERN_LLAMA3}},
    {"qwen2", {MR_PATTERN_QWEN2}, .nfc = true},
    {"deepseek-r1-qwen", {MR_PATTERN_QWEN2}, .nfc = true},
    {"qwen35", {MR_PATTERN_QWEN3_5}, .nfc = true},
    {"tekken", {MR_PATTERN_TEKKEN}, .ignore_merges = true, .add_bos = true},
    {"pixtral", {MR_PATTERN_TEKKEN}, .ignore_merges = true, .add_bos = true},
    {"gpt-4o", .patterns = {MR_PATTERN_O200K}},
    {"llama4", {MR_PATTERN_O200K}, .ignore_merges = true},
    {"glm4", {MR_PATTERN_LLAMA3}, .ignore_merges = true},
    {"lfm2", {MR_PATTERN_LLAMA3}, .ignore_merges = true, .add_bos = true},
    {"laguna", {MR_PATTERN_QWEN2}, .breaks_lines = true},
    {"deepseek-llm", .patterns = {MR_PATTERNS_DEEPSEEK_V2}},
    {"deepseek-v3", .patterns = {MR_PATTERNS_DEEPSEEK_V3}},
    {"smollm", {"\\p{N}"}, .gpt2_pattern = true},
    {"refact", {"\\p{N}"}, .gpt2_pattern = true},
    {"gpt-2", .gpt2_pattern = true},
};

/* ---- Keys ---- */

static mr_status refuse_name(const mr_gguf *gguf, const char *key, mr_slice name,
                             const char *supported, mr_error *err)
{
    if (!name.length)
        return mr_gguf_fail(err, MR_ERR_FORMAT, gguf, "%s is missing; convert the model again",
                            key);
    int shown = (int)mr_utf8_valid_length(name.data, MR_MIN(name.length, 100));
    return mr_gguf_fail(err, MR_ERR_UNSUPPORTED, gguf, "%s \"%.*s\" is not supported, only %s", key,
                        shown, name.data, supported);
}

static mr_status find_traits(traits *out, mr_slice model, const mr_gguf *gguf, mr_error *err)
{
    *out = (traits){.add_bos = true, .space_prefix = mr_slice_is(model, "llama")};
    if (mr_slice_is(model, "llama") || mr_slice_is(model, "gemma4")) return MR_OK;
    if (!mr_slice_is(model, "gpt2"))
        return refuse_name(gguf, MR_GGUF_TOKENIZER "model", model, "gpt2, llama and gemma4", err);
    mr_slice pre;
    MR_TRY(mr_gguf_slice(&pre, gguf, PRE, err));
    for (size_t i = 0; i < MR_COUNT(PRE_TOKENIZERS); i++) {
        *out = PRE_TOKENIZERS[i];
        if (mr_slice_is(pre, out->name)) return MR_OK;
    }
    mr_buffer names = {0};
    for (size_t i = 0; i < MR_COUNT(PRE_TOKENIZERS); i++)
        mr_buffer_printf(&names, "%s%s", i ? ", " : "", PRE_TOKENIZERS[i].name);
    mr_status status =
        names.failed ? mr_fail_memory(err) : refuse_name(gguf, PRE, pre, names.data, err);
    mr_buffer_release(&names);
    return status;
}

static mr_status read_flags(traits *own, const mr_gguf_tokens *tokens, const mr_gguf *gguf,
                            mr_error *err)
{
    MR_TRY(mr_gguf_bool(&own->nfc, gguf, MR_GGUF_TOKENIZER "normalizer.nfc", err));
    MR_TRY(mr_gguf_bool(&own->add_bos, gguf, MR_GGUF_TOKENIZER "add_bos_token", err));
    MR_TRY(mr_gguf_bool(&own->add_eos, gguf, MR_GGUF_TOKENIZER "add_eos_token", err));
    MR_TRY(mr_gguf_bool(&own->space_prefix, gguf, MR_GGUF_TOKENIZER "add_space_prefix", err));
    bool lacks_bos = own->add_bos && tokens->ids[MR_GGUF_BOS] < 0;
    if (!lacks_bos && !(own->add_eos && tokens->ids[MR_GGUF_EOS] < 0)) return MR_OK;
    return mr_gguf_fail(err, MR_ERR_FORMAT, gguf,
                        MR_GGUF_TOKENIZER "%s_token_id is missing, but each text needs that token",
                        lacks_bos ? "bos" : "eos");
}

static mr_status refuse_other_normalizers(const mr_gguf *gguf, mr_error *err)
{
    static const char *const KEYS[] = {
        MR_GGUF_TOKENIZER "normalizer.lowercase", MR_GGUF_TOKENIZER "normalizer.strip_accents",
        MR_GGUF_TOKENIZER "remove_extra_whitespaces", MR_GGUF_TOKENIZER "precompiled_charsmap"};
    for (size_t i = 0; i < MR_COUNT(KEYS); i++) {
        const mr_gguf_value *value = mr_gguf_find(gguf, KEYS[i]);
        if (value && value->count && (value->kind != MR_GGUF_BOOL || mr_gguf_number_at(value, 0)))
            return mr_gguf_fail(err, MR_ERR_UNSUPPORTED, gguf, "%s is not supported", KEYS[i]);
    }
    return MR_OK;
}

/* Empty if the file has none. */
static mr_status read_scheme(mr_slice *scheme, traits *own, const mr_gguf *gguf, mr_error *err)
{
    MR_TRY(mr_gguf_slice(scheme, gguf, SCHEME, err));
    if (!scheme->length) return MR_OK;
    bool prepends = mr_slice_is(*scheme, "first") || mr_slice_is(*scheme, "always");
    if (!mr_slice_is(*scheme, "never") && (!prepends || own->name))
        return refuse_name(gguf, SCHEME, *scheme, own->name ? "never" : "first, always and never",
                           err);
    if (!prepends || !mr_gguf_find(gguf, MR_GGUF_TOKENIZER "add_space_prefix"))
        own->space_prefix = prepends;
    return MR_OK;
}

/* ---- Stages ----
 * Each function gives NULL if memory runs out, and json_pack() fails on a NULL. */

/* Takes both. */
static json_t *append(json_t *list, json_t *item)
{
    if (json_array_append_new(list, item) == 0) return list;
    json_decref(list);
    return NULL;
}

static json_t *sequence(const char *name, json_t *steps)
{
    return json_pack("{s:s, s:o}", "type", "Sequence", name, steps);
}

static json_t *step(const char *type)
{
    return json_pack("{s:s}", "type", type);
}

static json_t *replace(const char *from, const char *to)
{
    return json_pack("{s:s, s:{s:s}, s:s}", "type", "Replace", "pattern", "String", from, "content",
                     to);
}

static json_t *split(const char *regex, const char *behavior)
{
    return json_pack("{s:s, s:{s:s}, s:s}", "type", "Split", "pattern", "Regex", regex, "behavior",
                     behavior);
}

/* As in llama.cpp and for a folder, the prefix space is only for GPT-2's own pre-tokenizer. */
static json_t *byte_level_stages(const traits *own)
{
    json_t *steps = json_array();
    if (own->breaks_lines)
        steps = append(steps, split("(?:\\r?\\n)+(?!\\r?\\n)", "MergedWithNext"));
    for (size_t i = 0; i < MR_COUNT(own->patterns) && own->patterns[i]; i++)
        steps = append(steps, split(own->patterns[i], "Isolated"));
    steps = append(steps,
                   json_pack("{s:s, s:b, s:b}", "type", "ByteLevel", "use_regex", own->gpt2_pattern,
                             "add_prefix_space", own->space_prefix && !*own->patterns));
    return json_pack("{s:{s:b}, s:o, s:o, s:o}", "model", "ignore_merges", own->ignore_merges,
                     "normalizer", own->nfc ? step("NFC") : json_null(), "pre_tokenizer",
                     sequence("pretokenizers", steps), "decoder", step("ByteLevel"));
}

/* Without a scheme, "▁" goes before each run of ordinary text, even one that starts with a space.
 */
static json_t *sentencepiece_stages(const traits *own, mr_slice scheme, mr_slice unknown)
{
    json_t *steps = json_array();
    if (own->nfc) steps = append(steps, step("NFC"));
    if (own->space_prefix && !scheme.length)
        steps = append(steps, json_pack("{s:s, s:s}", "type", "Prepend", "prepend", "▁"));
    if (!own->space_prefix || !scheme.length) scheme = mr_slice_of("never");
    json_t *pre = json_pack("{s:s, s:s, s:s%, s:b}", "type", "Metaspace", "replacement", "▁",
                            "prepend_scheme", scheme.data, scheme.length, "split", false);
    json_t *decoders =
        json_pack("[o, o, o, {s:s, s:s, s:i}]", replace("▁", " "), step("ByteFallback"),
                  step("Fuse"), "type", "Strip", "content", " ", "start", own->space_prefix);
    return json_pack("{s:{s:b, s:b, s:s%}, s:o, s:o, s:o}", "model", "byte_fallback", true,
                     "fuse_unk", true, "unk_token", unknown.data, unknown.length, "normalizer",
                     sequence("normalizers", steps), "pre_tokenizer", pre, "decoder",
                     sequence("decoders", decoders));
}

static json_t *post_processor(const traits *own, const mr_gguf_tokens *tokens)
{
    json_t *before = own->add_bos ? json_pack("[i]", tokens->ids[MR_GGUF_BOS]) : json_array();
    json_t *after = own->add_eos ? json_pack("[i]", tokens->ids[MR_GGUF_EOS]) : json_array();
    return json_pack("{s:s, s:[{s:{s:s}}, {s:{}}, {s:{s:s}}], s:{s:{s:o}, s:{s:o}}}", "type",
                     "TemplateProcessing", "single", "SpecialToken", "id", "before", "Sequence",
                     "SpecialToken", "id", "after", "special_tokens", "before", "ids", before,
                     "after", "ids", after);
}

/* Some files mistype the tokens that begin and end a text. A single character is left alone, since
 * ordinary text needs it. Gemma 4's delimiters of calls and thoughts are special in the original,
 * and the converter retypes them only so that llama.cpp prints them. */
static bool is_special(const mr_gguf_tokens *tokens, int32_t id)
{
    const mr_gguf_token *token = &tokens->by_id[id];
    mr_slice text = token->spelling;
    if (token->type == MR_GGUF_TOKEN_CONTROL || token->type == MR_GGUF_TOKEN_UNKNOWN) return true;
    if (token->ends_reply || id == tokens->ids[MR_GGUF_BOS])
        return mr_utf8_count(text.data, text.length) > 1;
    return token->type == MR_GGUF_TOKEN_USER_DEFINED && mr_slice_is(tokens->model, "gemma4") &&
           (mr_slice_starts(text, mr_slice_of("<|")) || mr_slice_ends(text, mr_slice_of("|>")));
}

/* No key says that Phi-3's turn delimiters absorb the whitespace after them. */
static json_t *added_tokens(const mr_gguf_tokens *tokens, bool is_phi3)
{
    json_t *list = json_array();
    for (int32_t id = 0; id < tokens->count && list; id++) {
        mr_gguf_token_type type = tokens->by_id[id].type;
        mr_slice text = tokens->by_id[id].spelling;
        bool special = is_special(tokens, id);
        if (type == MR_GGUF_TOKEN_UNUSED || !(special || type == MR_GGUF_TOKEN_USER_DEFINED))
            continue;
        bool rstrip = is_phi3 && !mr_slice_is(text, "<unk>") && !mr_slice_is(text, "<s>") &&
                      !mr_slice_is(text, "<|endoftext|>");
        list = append(list, json_pack("{s:s%, s:b, s:b, s:b}", "content", text.data, text.length,
                                      "special", special, "normalized", false, "rstrip", rstrip));
    }
    return list;
}

mr_status mr_gguf_tokenizer_settings(json_t **out, const mr_gguf_tokens *tokens,
                                     const mr_gguf *gguf, mr_error *err)
{
    traits own;
    mr_slice scheme, architecture;
    *out = NULL;
    MR_TRY(find_traits(&own, tokens->model, gguf, err));
    if (!tokens->count)
        return refuse_name(gguf, MR_GGUF_TOKENIZER "tokens", mr_slice_of(""), "", err);
    MR_TRY(read_flags(&own, tokens, gguf, err));
    MR_TRY(read_scheme(&scheme, &own, gguf, err));
    MR_TRY(refuse_other_normalizers(gguf, err));
    MR_TRY(mr_gguf_slice(&architecture, gguf, "general.architecture", err));
    bool is_phi3 = mr_slice_is(architecture, "phi3") && mr_slice_is(tokens->model, "llama");

    *out = own.name
               ? byte_level_stages(&own)
               : sentencepiece_stages(&own, scheme, mr_gguf_role_spelling(tokens, MR_GGUF_UNK));
    bool failed = json_object_set_new(*out, "post_processor", post_processor(&own, tokens)) ||
                  json_object_set_new(*out, "added_tokens", added_tokens(tokens, is_phi3));
    return failed ? mr_fail_memory(err) : MR_OK;
}
