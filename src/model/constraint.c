/* The public constraints: a grammar joined to a model's tokens. */
#include "model/chat.h"
#include "model/handle.h"
#include "text/constraint/fallback.h"
#include "text/constraint/masks/matcher.h"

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

static mr_status compile(mr_compiled_grammar **out, mr_demands *demands,
                         const mr_vocabulary *vocabulary, mr_error *err)
{
    mr_grammar grammar;
    mr_status status = mr_demands_compile(&grammar, demands, err);
    if (status == MR_OK) status = mr_compiled_grammar_create(out, &grammar, vocabulary, err);
    mr_grammar_release(&grammar);
    return status;
}

static mr_status find_or_compile(mr_compiled_grammar **out, mr_constraint_cache *cache,
                                 mr_demands *demands, mr_error *err)
{
    char *key = mr_demands_key(demands);
    if (!key) return mr_fail_memory(err);
    mr_status status = MR_OK;
    *out = mr_constraint_cache_find(cache, mr_slice_of(key));
    if (!*out) {
        status = compile(out, demands, cache->vocabulary, err);
        if (status == MR_OK) mr_constraint_cache_keep(cache, mr_slice_of(key), *out);
    }
    mr_free(key);
    return status;
}

/* Leaves `*out` alone if the demands leave the reply free. */
static mr_status enforce(mr_constraint **out, mr_model *model, mr_demands *demands, mr_error *err)
{
    mr_thinking_budget budget = mr_thinking_budget_of(&demands->form, demands->thinking_budget);
    if (!demands->binding && !budget.syntax) return MR_OK;
    const mr_vocabulary *vocabulary;
    mr_compiled_grammar *compiled = NULL;
    MR_TRY(find_vocabulary(&vocabulary, model, err));
    if (demands->binding) MR_TRY(find_or_compile(&compiled, &model->constraints, demands, err));
    mr_status status = mr_constraint_create(out, compiled, budget, vocabulary, err);
    mr_compiled_grammar_free(compiled);
    return status;
}

mr_status mr_constraint_from_schema(mr_constraint **out, mr_model *model, const char *schema,
                                    mr_error *err)
{
    mr_demands demands = {.binding = true, .content.kind = MR_CONTENT_JSON};
    *out = NULL;
    MR_TRY(mr_json_argument(&demands.content.source, schema, "the schema", err));
    mr_status status = enforce(out, model, &demands, err);
    mr_demands_release(&demands);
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
