/* The public constraints: a grammar joined to a model's tokens. */
#include <string.h>

#include "model/chat.h"
#include "model/handle.h"
#include "text/constraint/ambiguity.h"
#include "text/constraint/demands.h"
#include "text/constraint/matcher.h"

enum { MAX_SCHEMA_BYTES = 1 << 20 };

static mr_status find_vocabulary(const mr_vocabulary **out, mr_model *model, mr_error *err)
{
    const mr_tokenizer *tokenizer;
    mr_model_facts facts;
    MR_TRY(mr_model_tokenizer(&tokenizer, model, err));
    MR_TRY(mr_model_read_facts(&facts, model, err));

    mr_constraint_cache *cache = &model->constraints;
    mr_status status = MR_OK;
    pthread_mutex_lock(&cache->lock);
    if (!cache->vocabulary)
        status = mr_vocabulary_create(&cache->vocabulary, tokenizer, facts.vocabulary,
                                      facts.end_tokens, facts.n_end_tokens, err);
    *out = cache->vocabulary;
    pthread_mutex_unlock(&cache->lock);
    return status;
}

/* Builds a grammar of `source`, and returns where it starts. */
typedef int32_t writer(mr_schema_compiler *compiler, const void *source);

/* `key` is text that decides the grammar. */
static mr_status find_or_compile(mr_constraint **out, mr_model *model, const char *key,
                                 writer *write, const void *source, mr_thinking_budget budget,
                                 mr_error *err)
{
    if (key && strlen(key) > MAX_SCHEMA_BYTES)
        return mr_fail(err, MR_ERR_UNSUPPORTED, "the schema is longer than %d bytes",
                       MAX_SCHEMA_BYTES);
    const mr_vocabulary *vocabulary;
    MR_TRY(find_vocabulary(&vocabulary, model, err));
    mr_compiled_grammar *compiled =
        key ? mr_constraint_cache_find(&model->constraints, mr_slice_of(key)) : NULL;
    mr_status status = MR_OK;
    if (key && !compiled) {
        mr_grammar grammar;
        mr_schema_compiler compiler;
        mr_grammar_init(&grammar);
        mr_schema_compiler_init(&compiler, &grammar);
        status = mr_grammar_finish(&grammar, write(&compiler, source), err);
        mr_schema_compiler_release(&compiler);
        if (status == MR_OK) status = mr_ambiguity_check(&grammar, err);
        if (status == MR_OK)
            status = mr_compiled_grammar_create(&compiled, &grammar, vocabulary, err);
        if (status == MR_OK)
            mr_constraint_cache_keep(&model->constraints, mr_slice_of(key), compiled);
        mr_grammar_release(&grammar);
    }
    if (status == MR_OK) status = mr_constraint_create(out, compiled, budget, vocabulary, err);
    mr_compiled_grammar_free(compiled);
    return status;
}

static int32_t write_value(mr_schema_compiler *compiler, const void *schema)
{
    return mr_schema_space(compiler, mr_schema_compile(compiler, schema, false, MR_RETURN));
}

mr_status mr_constraint_from_schema(mr_constraint **out, mr_model *model, const char *schema,
                                    mr_error *err)
{
    json_t *parsed;
    *out = NULL;
    MR_TRY(mr_json_argument(&parsed, schema, "the schema", err));
    mr_status status =
        find_or_compile(out, model, schema, write_value, parsed, (mr_thinking_budget){0}, err);
    json_decref(parsed);
    return status;
}

static int32_t write_reply(mr_schema_compiler *compiler, const void *demands)
{
    return mr_demands_write(compiler, demands);
}

static mr_status enforce(mr_constraint **out, mr_model *model, const mr_demands *demands,
                         mr_error *err)
{
    mr_thinking_budget budget = mr_thinking_budget_of(&demands->form, demands->thinking_budget);
    if (!demands->binding && !budget.syntax) return MR_OK;
    char *key = demands->binding ? mr_demands_key(demands) : NULL;
    if (demands->binding && !key) return mr_fail_memory(err);
    mr_status status = find_or_compile(out, model, key, write_reply, demands, budget, err);
    mr_free(key);
    return status;
}

mr_status mr_chat_create_constraint(mr_constraint **out, const mr_chat *chat, mr_error *err)
{
    mr_demands demands;
    *out = NULL;
    mr_status status = mr_demands_read(&demands, chat->conversation, err);
    demands.form = chat->form;
    if (status == MR_OK) status = enforce(out, chat->model, &demands, err);
    mr_demands_release(&demands);
    return status;
}

/* Without "messages" the reply is to a raw prompt, and the form stays zeroed. */
static mr_status find_form(mr_demands *demands, mr_model *model, json_t *conversation,
                           mr_error *err)
{
    if (!json_object_get(conversation, "messages"))
        return json_object_size(demands->tools)
                   ? mr_fail(err, MR_ERR_ARGUMENT, "\"tools\" need \"messages\"")
                   : MR_OK;
    mr_chat *chat;
    MR_TRY(mr_chat_from_json(&chat, model, conversation, err));
    demands->form = chat->form;
    mr_chat_free(chat);
    return MR_OK;
}

mr_status mr_constraint_from_chat(mr_constraint **out, mr_model *model, const char *chat,
                                  mr_error *err)
{
    json_t *parsed;
    *out = NULL;
    MR_TRY(mr_json_argument(&parsed, chat, "the conversation", err));
    mr_demands demands;
    mr_status status = mr_demands_read(&demands, parsed, err);
    if (status == MR_OK && (demands.binding || demands.thinking_budget >= 0))
        status = find_form(&demands, model, parsed, err);
    if (status == MR_OK) status = enforce(out, model, &demands, err);
    mr_demands_release(&demands);
    json_decref(parsed);
    return status;
}
