#include "text/constraint/schema/keys.h"

#include <stdlib.h>
#include <strings.h>

#include "base/numbers.h"
#include "text/constraint/schema/document.h"
#include "text/constraint/schema/reader.h"
#include "text/constraint/schema/rules.h"
#include "text/constraint/schema/strings.h"
#include "text/constraint/schema/texts.h"
#include "text/reply/types.h"

enum { MAX_TESTS = 64, NAME_STEPS = 16, NOT_BUILT = -1 };

static mr_key_class *add_class(mr_keys *keys, mr_key key)
{
    if (!mr_reserve(&keys->items, &keys->capacity, keys->count + 1)) {
        mr_grammar_fail_memory(keys->compiler->grammar);
        return NULL;
    }
    mr_key_class *added = &keys->items[keys->count++];
    *added = (mr_key_class){.key = key};
    for (size_t i = 0; i < MR_COUNT(added->rules); i++) added->rules[i] = NOT_BUILT;
    return added;
}

static void add_name(mr_keys *keys, const char *name, bool required, bool invited)
{
    mr_grammar *g = keys->compiler->grammar;
    if (!mr_grammar_count_steps(g, NAME_STEPS + strlen(name) / 16)) return;
    const json_t *index = json_object_get(keys->names, name);
    if (!index && json_object_set_new(keys->names, name, json_integer(keys->count)))
        mr_grammar_fail_memory(g);
    mr_key_class *named =
        index ? &keys->items[json_integer_value(index)] : add_class(keys, (mr_key){.name = name});
    if (!named) return;
    named->required |= required;
    named->invited |= invited;
}

/* Adds the names in "properties", and then those in "required", of the atoms that are `negated` or
 * of those that are not. */
static void add_names(mr_keys *keys, const mr_conjunction *all, bool negated)
{
    for (int i = 0; i < 2 * all->count; i++) {
        const mr_formula *term = all->terms[i % all->count], *atom = mr_formula_without_not(term);
        if (atom->kind != MR_PROPERTIES || (term != atom) != negated) continue;
        json_t *names = json_object_get(atom->value, i < all->count ? "properties" : "required");
        for (void *at = json_object_iter(names); at; at = json_object_iter_next(names, at))
            add_name(keys, json_object_iter_key(at), false, !negated);
        for (size_t j = 0; j < json_array_size(names); j++)
            add_name(keys, json_string_value(json_array_get(names, j)), !negated, !negated);
    }
}

/* The reply parser types a value by any branch of the schema that declares its key. So such a key
 * is never one of the unnamed, whose values are all typed alike. */
static void add_declared_names(mr_keys *keys)
{
    mr_alternatives objects;
    mr_parameters_alternatives(&objects, keys->compiler->document->root);
    for (size_t i = 0; i < objects.count; i++) {
        json_t *names = json_object_get(objects.schemas[i], "properties");
        for (void *at = json_object_iter(names); at; at = json_object_iter_next(names, at))
            add_name(keys, json_object_iter_key(at), false, false);
    }
}

static int compare_names(const void *a, const void *b)
{
    const char *first = ((const mr_key_class *)a)->key.name,
               *second = ((const mr_key_class *)b)->key.name;
    int order = strcasecmp(first, second);
    return order ? order : strcmp(first, second);
}

/* As Jinja's dictsort does. */
static void sort_names(mr_keys *keys)
{
    if (!keys->count || mr_grammar_failed(keys->compiler->grammar)) return;
    qsort(keys->items, keys->count, sizeof *keys->items, compare_names);
    for (size_t i = 0; i < keys->count; i++)
        json_integer_set(json_object_get(keys->names, keys->items[i].key.name), i);
}

static void add_test(mr_keys *keys, const mr_formula *test)
{
    for (size_t i = 0; i < keys->tests.count; i++)
        if (keys->tests.items[i] == test) return;
    if (keys->tests.count < MAX_TESTS)
        mr_formulas_add(&keys->tests, keys->compiler, test);
    else
        mr_grammar_fail(keys->compiler->grammar, MR_ERR_UNSUPPORTED,
                        "the schema is too large: an object has more than %d \"patternProperties\"",
                        MAX_TESTS);
}

static void add_tests(mr_keys *keys, const mr_conjunction *all)
{
    for (int i = 0; i < all->count; i++) {
        const mr_formula *atom = mr_formula_without_not(all->terms[i]);
        if (atom->kind == MR_PROPERTY_NAMES)
            add_test(keys, mr_schema_read(keys->compiler, atom->value));
        for (size_t j = 0; atom->kind == MR_PROPERTIES && j < atom->count; j++)
            if (atom->parts[j]->kind == MR_PATTERN) add_test(keys, atom->parts[j]);
    }
}

/* Splits `pattern`, whose keys have `passed` those of the tests before `test`, by all the rest. */
static void add_classes(mr_keys *keys, mr_pattern pattern, size_t test, uint64_t passed)
{
    mr_schema_compiler *compiler = keys->compiler;
    if (pattern.start == MR_DEAD || (test && !mr_rule_try_alternative(compiler))) return;
    if (test == keys->tests.count) {
        mr_key_class *added = add_class(keys, (mr_key){NULL, &keys->tests, passed});
        if (added) added->pattern = pattern;
        return;
    }
    for (uint64_t passes = 0; passes < 2; passes++) {
        const mr_formula *formula = keys->tests.items[test];
        mr_pattern texts =
            mr_texts_of(compiler, passes ? formula : mr_formula_not(compiler, formula), 1);
        add_classes(keys, mr_pattern_both(&compiler->patterns, pattern, texts), test + 1,
                    passed | passes << test);
    }
}

/* Whether any key is invited. Otherwise a model that has written all that the schema describes
 * could go on to invent more. */
static bool is_open(const mr_conjunction *all, size_t n_invited)
{
    bool describes = false, has_patterns = false;
    for (int i = 0; i < all->count; i++) {
        const mr_formula *atom = all->terms[i];
        if (atom->kind != MR_PROPERTIES) continue;
        if (all->compiler->open_objects || json_object_get(atom->value, "additionalProperties"))
            return true;
        describes |= !atom->number && json_object_get(atom->value, "properties");
        has_patterns |= atom->count > 0;
    }
    size_t least = mr_conjunction_size(all, MR_TYPE_OBJECT).low;
    return !has_patterns && (!describes || least > n_invited);
}

void mr_keys_find(mr_keys *keys, const mr_conjunction *all)
{
    *keys = (mr_keys){all->compiler, .names = json_object()};
    add_names(keys, all, false);
    bool open = is_open(all, keys->count);
    add_names(keys, all, true);
    if (all->form == MR_FORM_TAGS) add_declared_names(keys);
    if (all->form == MR_FORM_GEMMA) sort_names(keys);
    keys->n_named = keys->count;
    add_tests(keys, all);
    add_classes(keys, MR_ANY_TEXT, 0, 0);
    for (size_t i = 0; i < keys->count; i++) {
        mr_key_class *key = &keys->items[i];
        key->invited |= open;
        for (int j = 0; j < all->count && !key->invited; j++)
            key->invited = all->terms[j]->kind == MR_PROPERTIES &&
                           mr_formula_covers(all->compiler, all->terms[j], key->key);
    }
}

void mr_keys_release(mr_keys *keys)
{
    mr_free(keys->items);
    mr_free(keys->tests.items);
    json_decref(keys->names);
}

static mr_pattern unnamed_keys(const mr_keys *keys)
{
    if (!keys->n_named) return MR_ANY_TEXT;
    const char **names = mr_alloc(keys->n_named, sizeof *names);
    if (!names) {
        mr_grammar_fail_memory(keys->compiler->grammar);
        return MR_NO_TEXT;
    }
    for (size_t i = 0; i < keys->n_named; i++) names[i] = keys->items[i].key.name;
    mr_pattern pattern = mr_pattern_none_of(&keys->compiler->patterns, names, keys->n_named);
    mr_free(names);
    return pattern;
}

/* The checksum is the sum of the ASCII codes, modulo MR_KEY_CHECKSUMS. */
static mr_pattern with_checksum(mr_patterns *patterns, int checksum)
{
    enum { LAST_ASCII = 127 };
    mr_grammar *g = patterns->grammar;
    int32_t states[MR_KEY_CHECKSUMS];
    for (int sum = 0; sum < MR_KEY_CHECKSUMS; sum++) states[sum] = mr_grammar_label(g);
    for (int step = 0; step < MR_KEY_CHECKSUMS; step++) {
        mr_ranges codes = {0};
        for (int code = step; code <= LAST_ASCII; code += MR_KEY_CHECKSUMS)
            mr_ranges_add(&codes, code, code, patterns);
        if (!step) mr_ranges_add(&codes, LAST_ASCII + 1, MR_LAST_CHARACTER, patterns);
        int32_t set = mr_set_create(patterns, &codes, false);
        for (int sum = 0; sum < MR_KEY_CHECKSUMS; sum++)
            mr_grammar_link(
                g, states[sum],
                mr_pattern_character(patterns, set, states[(sum + step) % MR_KEY_CHECKSUMS]));
    }
    mr_grammar_link(g, states[checksum], MR_RETURN);
    return (mr_pattern){states[0], MR_KEY_CHECKSUMS, false};
}

int32_t mr_keys_rule(mr_keys *keys, size_t index, int checksum)
{
    mr_patterns *patterns = &keys->compiler->patterns;
    int32_t *rule = &keys->items[index].rules[checksum];
    if (*rule != NOT_BUILT) return *rule;
    mr_pattern pattern = mr_pattern_both(patterns, keys->items[index].pattern, unnamed_keys(keys));
    if (checksum != MR_ANY_CHECKSUM)
        pattern = mr_pattern_both(patterns, pattern, with_checksum(patterns, checksum));
    return *rule = mr_string_key_rule(keys->compiler, pattern);
}
