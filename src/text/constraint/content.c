#include "text/constraint/content.h"

#include "base/json.h"
#include "text/constraint/gbnf/gbnf.h"
#include "text/constraint/triggers.h"
#include "text/constraint/unquoted.h"

enum { MAX_SCHEMA_BYTES = 1 << 20, MAX_TRIGGER_BYTES = 64, MAX_STRUCTURES = 4096 };

int32_t mr_content_write_json(mr_schema_compiler *compiler, const json_t *schema,
                              const mr_call_syntax *syntax, int32_t next)
{
    if (json_dumpb(schema, NULL, 0, JSON_COMPACT | JSON_ENCODE_ANY) > MAX_SCHEMA_BYTES)
        return mr_grammar_fail(compiler->grammar, MR_ERR_UNSUPPORTED,
                               "the schema is longer than %d bytes", MAX_SCHEMA_BYTES);
    return mr_schema_compile(compiler, schema, syntax, next);
}

static int32_t write_json(mr_schema_compiler *compiler, const json_t *schema)
{
    return mr_content_write_json(compiler, schema, NULL, MR_RETURN);
}

static int32_t write_regex(mr_schema_compiler *compiler, const json_t *regex)
{
    return mr_unquoted_regex(compiler->grammar, mr_json_slice(regex), MR_RETURN);
}

static int32_t write_gbnf(mr_schema_compiler *compiler, const json_t *source)
{
    return mr_gbnf_compile(compiler->grammar, mr_json_slice(source), MR_RETURN);
}

static int32_t write_choice(mr_schema_compiler *compiler, const json_t *choices)
{
    size_t count = json_array_size(choices);
    mr_literal *literals = mr_alloc(count, sizeof *literals);
    if (!literals) return mr_grammar_fail_memory(compiler->grammar);
    for (size_t i = 0; i < count; i++)
        literals[i] = (mr_literal){mr_json_slice(json_array_get(choices, i)), MR_RETURN};
    int32_t start = mr_grammar_literals(compiler->grammar, literals, count);
    mr_free(literals);
    return start;
}

/* A string without NULs, or NULL. */
static const char *marker_of(const json_t *value)
{
    const char *text = json_string_value(value);
    return text && strlen(text) == json_string_length(value) ? text : NULL;
}

/* What follows the trigger. */
static int32_t write_structure(mr_schema_compiler *compiler, const json_t *structure,
                               const char *trigger, int32_t next)
{
    mr_grammar *g = compiler->grammar;
    const char *begin = marker_of(mr_json_field(structure, "begin")),
               *end = marker_of(mr_json_field(structure, "end"));
    const json_t *schema = mr_json_field(structure, "schema");
    if (!begin || !end || !schema || strncmp(begin, trigger, strlen(trigger)) != 0)
        return mr_grammar_fail(g, MR_ERR_ARGUMENT,
                               "each of its \"structures\" needs a \"begin\" that starts with the "
                               "trigger, a \"schema\" and an \"end\"");
    int32_t value = mr_content_write_json(compiler, schema, NULL, mr_grammar_marker(g, end, next));
    return mr_grammar_marker(g, begin + strlen(trigger), mr_grammar_require(g, value, NULL));
}

/* Free text, in which the trigger leads into one of the structures. */
static int32_t write_structural_tag(mr_schema_compiler *compiler, const json_t *tag)
{
    mr_grammar *g = compiler->grammar;
    const json_t *structures = mr_json_field(tag, "structures"),
                 *triggers = mr_json_field(tag, "triggers");
    const char *trigger = marker_of(json_array_get(triggers, 0));
    size_t count = json_array_size(structures);
    if (!count || count > MAX_STRUCTURES || json_array_size(triggers) != 1 || !trigger ||
        !*trigger || strlen(trigger) > MAX_TRIGGER_BYTES)
        return mr_grammar_fail(g, MR_ERR_UNSUPPORTED,
                               "the only form supported has 1 to %d \"structures\", and one string "
                               "of up to %d bytes in \"triggers\"",
                               MAX_STRUCTURES, MAX_TRIGGER_BYTES);
    int32_t triggered = mr_grammar_label(g),
            text =
                mr_grammar_until(g, &(mr_literal){mr_slice_of(trigger), triggered}, 1, MR_RETURN);
    for (size_t i = 0; i < count; i++)
        mr_grammar_link(g, triggered,
                        write_structure(compiler, json_array_get(structures, i), trigger, text));
    g->is_unchecked = true; /* structures that begin alike are followed together */
    return text;
}

int32_t mr_content_write(mr_schema_compiler *compiler, const mr_content *content)
{
    static const struct {
        const char *name;
        int32_t (*write)(mr_schema_compiler *compiler, const json_t *source);
    } KINDS[] = {
        [MR_CONTENT_JSON] = {"schema", write_json},
        [MR_CONTENT_REGEX] = {"regex", write_regex},
        [MR_CONTENT_CHOICE] = {"choice", write_choice},
        [MR_CONTENT_GRAMMAR] = {"grammar", write_gbnf},
        [MR_CONTENT_STRUCTURAL_TAG] = {"structural_tag", write_structural_tag},
    };
    mr_grammar *g = compiler->grammar;
    if (mr_grammar_failed(g)) return MR_DEAD;
    g->subject = KINDS[content->kind].name;
    int32_t start =
        mr_grammar_require(g, KINDS[content->kind].write(compiler, content->source), NULL);
    if (mr_grammar_failed(g) && content->kind != MR_CONTENT_JSON)
        mr_error_prefix(&g->failure, "\"%s\"", g->subject);
    return start;
}
