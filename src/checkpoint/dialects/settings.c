#include "checkpoint/dialects/settings.h"

#include <fnmatch.h>
#include <stdio.h>
#include <strings.h>

#define PCRE2_CODE_UNIT_WIDTH 8
#include <pcre2.h>

const json_t *mr_setting(const json_t *settings, const char *key)
{
    const json_t *value = json_object_get(settings, key);
    return json_is_null(value) ? NULL : value;
}

const char *mr_setting_text(const json_t *settings, const char *key, const char *absent)
{
    const json_t *value = mr_setting(settings, key);
    return !value ? absent : json_is_string(value) ? json_string_value(value) : "";
}

static int32_t small_integer(const json_t *value)
{
    json_int_t integer = json_integer_value(value);
    return integer > -(1 << 30) && integer < 1 << 30 ? integer : 0;
}

int32_t mr_setting_integer(const json_t *settings, const char *key, int32_t absent)
{
    const json_t *value = mr_setting(settings, key);
    return value ? small_integer(value) : absent;
}

bool mr_setting_flag(const json_t *settings, const char *key, bool absent)
{
    const json_t *value = mr_setting(settings, key);
    return value ? json_is_true(value) : absent;
}

bool mr_setting_block(int32_t *rows, int32_t *columns, const json_t *settings, const char *key)
{
    const json_t *pair = mr_setting(settings, key);
    int32_t first = small_integer(json_array_get(pair, 0));
    int32_t second = small_integer(json_array_get(pair, 1));
    if (json_array_size(pair) != 2 || first <= 0 || second <= 0) return false;
    *rows = first;
    *columns = second;
    return true;
}

bool mr_is_one_of(const char *word, const char *words)
{
    while (*words) {
        size_t length = strcspn(words, ",");
        if (strlen(word) == length && strncasecmp(word, words, length) == 0) return true;
        words += length + strspn(words + length, ", ");
    }
    return false;
}

mr_status mr_refuse_setting(const json_t *settings, const char *key, const char *supported,
                            mr_error *err)
{
    char *value = mr_json_print(json_object_get(settings, key), 0);
    mr_error_set(err, MR_ERR_UNSUPPORTED, "%s %.200s is not supported (supported: %s)", key,
                 value ? value : "null", supported);
    mr_free(value);
    return MR_ERR_UNSUPPORTED;
}

mr_status mr_check_choice(const json_t *settings, const char *key, const char *choices,
                          mr_error *err)
{
    const json_t *value = mr_setting(settings, key);
    char number[16];
    snprintf(number, sizeof number, "%d", small_integer(value));
    /* Numbers and words never share a list, and "4" is not 4. */
    bool numeric = *choices >= '0' && *choices <= '9';
    if (!value || mr_is_one_of(numeric ? number : mr_setting_text(settings, key, ""), choices))
        return MR_OK;
    return mr_refuse_setting(settings, key, choices, err);
}

mr_status mr_check_group_size(const json_t *settings, const char *key, mr_error *err)
{
    int32_t size = mr_setting_integer(settings, key, -1);
    if (size > 0 || size == -1) return MR_OK;
    return mr_refuse_setting(settings, key, "a positive integer, or -1 for a whole row", err);
}

/* Writes the module's name under the prefix with this index, if there is such a one. */
static bool alias(char name[MR_MAX_TENSOR_NAME], const mr_module *module, size_t index)
{
    static const char *const BODY[] = {"model.language_model.", "language_model.model.", "model."};
    static const char *const HEAD[] = {"language_model.", ""};
    bool is_head = module->role == MR_ROLE_HEAD;
    const char *const *prefixes = is_head ? HEAD : BODY;
    size_t count = is_head ? MR_COUNT(HEAD) : MR_COUNT(BODY);

    for (size_t own = 0; own < count; own++) {
        size_t length = strlen(prefixes[own]);
        if (strncmp(module->name, prefixes[own], length) != 0) continue;
        snprintf(name, MR_MAX_TENSOR_NAME, "%s%s", prefixes[(own + index) % count],
                 module->name + length);
        return index < count;
    }
    snprintf(name, MR_MAX_TENSOR_NAME, "%s", module->name);
    return index == 0;
}

static bool has_parts(const char *name, const char *parts)
{
    size_t length = strlen(parts);
    for (const char *at = name; length && (at = strstr(at, parts)); at++)
        if ((at == name || at[-1] == '.') && (at[length] == '.' || !at[length])) return true;
    return false;
}

/* A pattern that does not compile matches nothing. */
static bool regex_matches(const mr_module *module, const char *name, const char *pattern)
{
    enum { MAX_STEPS = 100000 };
    if (module->pattern_fault->status != MR_OK) return false;
    int problem;
    PCRE2_SIZE offset;
    pcre2_code *code = pcre2_compile((PCRE2_SPTR)pattern, PCRE2_ZERO_TERMINATED, PCRE2_ANCHORED,
                                     &problem, &offset, NULL);
    if (!code && problem != PCRE2_ERROR_HEAP_FAILED) return false;
    pcre2_match_data *match = pcre2_match_data_create(1, NULL);
    pcre2_match_context *limits = pcre2_match_context_create(NULL);
    int result = PCRE2_ERROR_NOMEMORY;
    if (code && match && limits) {
        pcre2_set_match_limit(limits, MAX_STEPS);
        result = pcre2_match(code, (PCRE2_SPTR)name, PCRE2_ZERO_TERMINATED, 0, 0, match, limits);
    }
    pcre2_match_context_free(limits);
    pcre2_match_data_free(match);
    pcre2_code_free(code);
    if (result == PCRE2_ERROR_NOMEMORY) (void)mr_fail_memory(module->pattern_fault);
    if (result == PCRE2_ERROR_MATCHLIMIT)
        mr_error_set(module->pattern_fault, MR_ERR_UNSUPPORTED,
                     "matching %s to the pattern \"%.200s\" takes more than the limit of %d steps",
                     name, pattern, MAX_STEPS);
    return result >= 0;
}

static bool name_matches(const mr_module *module, const char *name, const char *pattern,
                         mr_pattern_kind kind)
{
    switch (kind) {
    case MR_PATTERN_EXACT: return strcmp(name, pattern) == 0;
    case MR_PATTERN_PARTS: return has_parts(name, pattern);
    case MR_PATTERN_GLOB: return fnmatch(pattern, name, 0) == 0;
    case MR_PATTERN_REGEX: return regex_matches(module, name, pattern);
    }
    return false;
}

bool mr_module_matches(const mr_module *module, const char *pattern, mr_pattern_kind kind)
{
    /* A pattern that says what a name is not would always find a prefix to agree with it. */
    if (kind == MR_PATTERN_REGEX && strstr(pattern, "(?!"))
        return regex_matches(module, module->name, pattern);
    char name[MR_MAX_TENSOR_NAME];
    for (size_t i = 0; alias(name, module, i); i++)
        if (name_matches(module, name, pattern, kind)) return true;
    return false;
}

bool mr_module_listed(const mr_module *module, const char *key, mr_pattern_kind wild)
{
    const json_t *list = mr_setting(module->settings, key);
    for (size_t i = 0; i < json_array_size(list); i++) {
        const char *entry = json_string_value(json_array_get(list, i));
        if (!entry) continue;
        bool is_wild = strpbrk(entry, "*?+[(|^$\\") != NULL;
        if (mr_module_matches(module, entry, is_wild ? wild : MR_PATTERN_PARTS)) return true;
    }
    return false;
}

const json_t *mr_module_entry(const mr_module *module, const json_t *object)
{
    char name[MR_MAX_TENSOR_NAME];
    for (size_t i = 0; alias(name, module, i); i++) {
        const json_t *entry = json_object_get(object, name);
        const char *experts = strstr(name, ".experts.");
        if (!entry && experts)
            entry = json_object_getn(object, name, experts - name + strlen(".experts"));
        if (entry) return entry;
    }
    return NULL;
}
