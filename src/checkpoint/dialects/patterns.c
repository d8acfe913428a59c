#include "checkpoint/dialects/patterns.h"

#include <ctype.h>
#include <fnmatch.h>
#include <stdio.h>

#define PCRE2_CODE_UNIT_WIDTH 8
#include <pcre2.h>

#include "checkpoint/dialects/settings.h"

/* Writes the module's name under the prefix with this index, if there is such a one. */
static bool alias(char name[MR_MAX_TENSOR_NAME], const mr_module *module, size_t index)
{
    static const char *const BODY[] = {"model.language_model.", "language_model.model.", "model.",
                                       "backbone."};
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
static bool regex_matches(const mr_module *module, const char *name, const char *pattern,
                          mr_pattern_kind kind)
{
    enum { MAX_STEPS = 100000 };
    if (module->pattern_fault->status != MR_OK) return false;
    int problem;
    PCRE2_SIZE offset;
    uint32_t options = kind == MR_PATTERN_REGEX ? PCRE2_ANCHORED : 0;
    pcre2_code *code =
        pcre2_compile((PCRE2_SPTR)pattern, PCRE2_ZERO_TERMINATED, options, &problem, &offset, NULL);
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

/* Gives the text of a regex of the form .*a\.b.*, and says whether it has that form. AutoRound
 * writes one for each module that it was told to skip, which is too many to compile each time. */
static bool as_substring(char text[MR_MAX_TENSOR_NAME], const char *regex)
{
    if (strncmp(regex, ".*", 2) != 0) return false;
    size_t length = 0;
    for (regex += 2; length < MR_MAX_TENSOR_NAME - 1; regex++) {
        bool is_dot = regex[0] == '\\' && regex[1] == '.';
        if (!is_dot && !isalnum((unsigned char)*regex) && *regex != '_') break;
        regex += is_dot;
        text[length++] = *regex;
    }
    text[length] = '\0';
    return strcmp(regex, ".*") == 0;
}

static bool name_matches(const mr_module *module, const char *name, const char *pattern,
                         mr_pattern_kind kind)
{
    char text[MR_MAX_TENSOR_NAME];
    switch (kind) {
    case MR_PATTERN_EXACT: return strcmp(name, pattern) == 0;
    case MR_PATTERN_PREFIX: return strncmp(name, pattern, strlen(pattern)) == 0;
    case MR_PATTERN_PARTS: return has_parts(name, pattern);
    case MR_PATTERN_GLOB: return fnmatch(pattern, name, 0) == 0;
    case MR_PATTERN_REGEX:
    case MR_PATTERN_SEARCH:
        return as_substring(text, pattern) ? strstr(name, text) != NULL
                                           : regex_matches(module, name, pattern, kind);
    }
    return false;
}

bool mr_is_pattern(const char *entry)
{
    return strpbrk(entry, "*?+[(|^$\\") != NULL;
}

bool mr_module_matches(const mr_module *module, const char *pattern, mr_pattern_kind kind)
{
    /* A negative look-ahead would always match under some prefix, so try only the real name. */
    if ((kind == MR_PATTERN_REGEX || kind == MR_PATTERN_SEARCH) && strstr(pattern, "(?!"))
        return regex_matches(module, module->name, pattern, kind);
    char name[MR_MAX_TENSOR_NAME];
    for (size_t i = 0; alias(name, module, i); i++)
        if (name_matches(module, name, pattern, kind)) return true;
    return false;
}

bool mr_module_listed(const mr_module *module, const char *key, mr_pattern_kind wild)
{
    const json_t *list = mr_json_field(module->settings, key);
    for (size_t i = 0; i < json_array_size(list); i++) {
        const char *entry = json_string_value(json_array_get(list, i));
        if (!entry) continue;
        if (mr_module_matches(module, entry, mr_is_pattern(entry) ? wild : MR_PATTERN_PARTS))
            return true;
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

const json_t *mr_module_entry_by_parts(const mr_module *module, const json_t *object)
{
    const char *name = module->name;
    for (size_t end = strlen(name); end; end--) {
        if (name[end] && name[end] != '.') continue;
        for (size_t start = 0; start < end; start++) {
            if (start && name[start - 1] != '.') continue;
            const json_t *entry = json_object_getn(object, name + start, end - start);
            if (entry) return entry;
        }
    }
    return NULL;
}
