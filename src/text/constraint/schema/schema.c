#include "text/constraint/schema/schema.h"

#include "text/constraint/schema/arrays.h"
#include "text/constraint/schema/choices.h"
#include "text/constraint/schema/constants.h"
#include "text/constraint/schema/document.h"
#include "text/constraint/schema/objects.h"
#include "text/constraint/schema/parameters.h"
#include "text/constraint/schema/punctuation.h"
#include "text/constraint/schema/reader.h"
#include "text/constraint/schema/rules.h"
#include "text/constraint/schema/scalars.h"

void mr_schema_compiler_init(mr_schema_compiler *compiler, mr_grammar *grammar)
{
    *compiler = (mr_schema_compiler){
        .grammar = grammar, .patterns.grammar = grammar, .space = mr_punctuation_space(grammar)};
}

void mr_schema_compiler_release(mr_schema_compiler *compiler)
{
    mr_patterns_release(&compiler->patterns);
    mr_interner_release(&compiler->parameters);
    mr_interner_release(&compiler->texts);
    mr_interner_release(&compiler->formulas);
    json_decref(compiler->kept);
    mr_interner_release(&compiler->shared);
    mr_interner_release(&compiler->rules);
    mr_interner_release(&compiler->scalars);
}

/* Refuses the terms that no writer handles. */
static void check_terms(const mr_conjunction *all)
{
    for (int i = 0; i < all->count; i++) {
        const mr_formula *atom = mr_formula_without_not(all->terms[i]);
        if (atom->kind == MR_UNENFORCEABLE && atom->types & all->types)
            mr_formula_refuse(all->compiler, atom);
        size_t n_excluded = atom->kind == MR_ENUM ? json_array_size(atom->value) : 0;
        if (!mr_grammar_count_steps(all->compiler->grammar, n_excluded)) return;
        for (size_t j = 0; j < n_excluded; j++)
            if (mr_type_of(json_array_get(atom->value, j)) & all->types &
                (MR_TYPE_ARRAY | MR_TYPE_OBJECT))
                mr_schema_cannot_enforce(all->compiler,
                                         "a negated \"const\" or \"enum\" of arrays or objects");
    }
}

static int32_t write_null_or_boolean(const mr_conjunction *all)
{
    json_t *values = json_pack("[nbb]", true, false);
    if (!values) return mr_grammar_fail_memory(all->compiler->grammar);
    int32_t start = mr_constants_rule(all, values, NULL);
    json_decref(values);
    return start;
}

static int32_t write_value(const mr_conjunction *all)
{
    static const struct {
        int types;
        mr_value_writer *write;
    } WRITERS[] = {{MR_TYPE_NULL | MR_TYPE_BOOLEAN, write_null_or_boolean},
                   {MR_TYPE_NUMBER, mr_scalar_number},
                   {MR_TYPE_STRING, mr_scalar_string},
                   {MR_TYPE_ARRAY, mr_array_rule},
                   {MR_TYPE_OBJECT, mr_object_rule}};
    mr_grammar *g = all->compiler->grammar;
    const mr_formula *constants = mr_conjunction_find(all, MR_ENUM);
    if (constants && all->form == MR_FORM_TAGS) return mr_parameters_as_json(all);
    if (constants) return mr_constants_rule(all, constants->value, constants);
    check_terms(all);
    int32_t start = MR_DEAD;
    for (size_t i = 0; i < MR_COUNT(WRITERS) && !mr_grammar_failed(g); i++)
        if (all->types & WRITERS[i].types)
            start = mr_grammar_either(g, start, WRITERS[i].write(all));
    return start;
}

static mr_value_form form_of_arguments(const mr_call_syntax *syntax)
{
    if (syntax->style == MR_CALL_TAGS) return MR_FORM_TAGS;
    if (syntax->style == MR_CALL_PYTHON) return MR_FORM_KEYWORDS;
    return syntax->style == MR_CALL_GEMMA ? MR_FORM_GEMMA : MR_FORM_JSON_IN_CALL;
}

int32_t mr_schema_compile(mr_schema_compiler *compiler, const json_t *schema,
                          const mr_call_syntax *syntax, int32_t next)
{
    mr_grammar *g = compiler->grammar;
    mr_document document = {g, .root = schema};
    compiler->document = &document;
    compiler->syntax = syntax;
    compiler->open_objects = !syntax && json_object_get(schema, "$schema");
    mr_conjunction all = mr_conjunction_of_anything(compiler);
    if (syntax) {
        all.types = MR_TYPE_OBJECT;
        all.form = form_of_arguments(syntax);
    }
    mr_conjunction_add(&all, mr_schema_read(compiler, schema));
    int32_t start = mr_rule_call(&all, next);
    while (compiler->n_written < compiler->rules.count && !mr_grammar_failed(g)) {
        mr_interned rule = compiler->rules.items[compiler->n_written++];
        memcpy(&all, rule.key, rule.size);
        compiler->form = all.form;
        mr_grammar_link(g, rule.value,
                        all.form == MR_FORM_PARAMETER ? mr_parameter_rule(&all)
                                                      : mr_choices_expand(&all, write_value));
    }
    compiler->form = MR_FORM_JSON;
    compiler->document = NULL;
    mr_document_release(&document);
    return start;
}
