#include "server/request/unsupported.h"

#include "server/request/aliases.h"

typedef struct field {
    const char *name;
    const char *neutral; /* a JSON array of the values that make it a no-op; or NULL */
} field;

static const field UNSUPPORTED[] = {
    /* OpenAI */
    {"audio", NULL},
    {"best_of", "[1]"},
    {"function_call", "[\"none\"]"},
    {"functions", "[[]]"},
    {"modalities", "[[\"text\"]]"},
    {"moderation", NULL},
    {"suffix", "[\"\"]"},
    {"web_search_options", NULL},
    /* vLLM */
    {"allowed_token_ids", NULL},
    {"bad_words", "[[]]"},
    {"chat_template", NULL},
    {"documents", "[[]]"},
    {"enable_response_messages", "[false]"},
    {"guided_whitespace_pattern", NULL},
    {"include_stop_str_in_output", "[false]"},
    {"length_penalty", "[1]"},
    {"logits_processors", "[[]]"},
    {"logprob_token_ids", "[[]]"},
    {"previous_input_messages", "[[]]"},
    {"prompt_embeds", NULL},
    {"repetition_detection", NULL},
    {"return_prompt_text", "[false]"},
    {"return_token_strs", "[false]"},
    {"return_tokens_as_token_ids", "[false]"},
    {"use_beam_search", "[false]"},
    {"vllm_xargs", "[{}]"},
    {"watermarking", "[false]"},
    /* SGLang */
    {"custom_logit_processor", NULL},
    {"custom_params", "[{}]"},
    {"extra_key", NULL},
    {"input_ids", NULL},
    {"lora_path", NULL},
    {"no_stop_trim", "[false]"},
    {"return_hidden_states", "[false]"},
    {"return_prompt_token_ids", "[false]"},
    {"return_routed_experts", "[false]"},
    {"return_sampling_mask", "[false]"},
    {"separate_reasoning", "[true]"},
    {"session_params", NULL},
    {"stop_regex", "[[]]"},
    {"task", NULL},
    {"watermark", NULL},
    /* llama.cpp */
    {"adaptive_target", "[-1]"},
    {"add_special", NULL},
    {"dry_multiplier", "[0]"},
    {"dynatemp_range", "[0]"},
    {"generation_prompt", "[\"\"]"},
    {"lora", "[[]]"},
    {"min_keep", "[0, 1]"},
    {"mirostat", "[0]"},
    {"n_cmpl", "[1]"},
    {"n_indent", "[0]"},
    {"n_predict", "[-1]"},
    {"n_probs", "[0]"},
    {"parse_special", "[true]"},
    {"parse_tool_calls", "[true]"},
    {"post_sampling_probs", "[false]"},
    {"preserved_tokens", "[[]]"},
    {"reasoning_budget", "[-1]"},
    {"reasoning_budget_tokens", "[-1]"},
    {"reasoning_format", "[\"auto\", \"deepseek\"]"},
    {"response_fields", "[[]]"},
    {"return_tokens", "[false]"},
    {"samplers", NULL},
    {"t_max_predict_ms", "[-1, 0]"},
    {"tfs_z", "[1]"},
    {"thinking_budget_tokens", "[-1]"},
    {"top_a", "[0]"},
    {"top_n_sigma", "[-1, 0]"},
    {"typical_p", "[1]"},
    {"with_pieces", "[false]"},
    {"xtc_probability", "[0]"},
    /* Generation settings under the names of other APIs and of transformers */
    {"bad_words_ids", "[[]]"},
    {"conversation", "[\"\"]"},
    {"do_sample", NULL},
    {"epsilon_cutoff", "[0]"},
    {"eta_cutoff", "[0]"},
    {"extra_body", "[{}]"}, /* an argument of OpenAI's client, which should have been unpacked */
    {"format", NULL},
    {"input", "[\"\", []]"},
    {"instructions", "[\"\"]"},
    {"max_length", NULL},
    {"max_new_tokens", NULL},
    {"max_output_tokens", NULL},
    {"mcp_servers", "[[]]"},
    {"min_new_tokens", "[0]"},
    {"no_repeat_ngram_size", "[0]"},
    {"num_beams", "[1]"},
    {"options", "[{}]"},
    {"output_config", "[{}]"},
    {"output_format", NULL},
    {"previous_response_id", NULL},
    {"sampling_params", "[{}]"},
    {"stop_sequences", "[[]]"},
    {"stop_strings", "[[]]"},
    {"suppress_tokens", "[[]]"},
    {"system", "[\"\"]"},
    {"text", "[\"\", {}]"},
    {"think", NULL},
    {"thinking", NULL},
    {"thinking_budget", "[-1]"},
    {0},
};

static const field CHAT_ONLY[] = {
    {"chat_template_kwargs", "[{}]"},
    {"continue_final_message", "[false]"},
    {"enable_thinking", NULL},
    {"include_reasoning", "[true]"},
    {"reasoning_effort", NULL},
    {"thinking_token_budget", "[-1]"},
    {"tool_choice", "[\"none\", \"auto\"]"},
    {"tools", "[[]]"},
    {"top_logprobs", "[0]"},
    {"verbosity", "[\"medium\"]"},
    {0},
};

static const field COMPLETIONS_ONLY[] = {
    {"echo", "[false]"},
    {"skip_special_tokens", "[true]"},
    {0},
};

/* These shape a response in ways that the translated APIs have no place for. */
static const field UNTRANSLATED[] = {
    {"include_reasoning", "[true]"}, {"logprobs", "[false, 0]"}, {"prompt_logprobs", NULL},
    {"return_token_ids", "[false]"}, {"top_logprobs", "[0]"},    {0},
};

static const field PENALTY_MODIFIERS[] = {
    {"penalize_nl", "[true]"},
    {"repeat_last_n", "[-1]"},
    {0},
};

static bool is_neutral(const json_t *value, const field *known, http_error *error)
{
    json_t *neutrals = NULL;
    if (known->neutral && mr_json_argument(&neutrals, known->neutral, known->name, NULL))
        http_fail_memory(error);
    bool found = false;
    for (size_t i = 0; i < json_array_size(neutrals); i++)
        found |= api_same_value(value, json_array_get(neutrals, i));
    json_decref(neutrals);
    return found;
}

static void refuse(api_fields fields, const field *table, const char *why)
{
    for (const field *known = table; known->name; known++) {
        const json_t *value = api_get(fields, known->name);
        if (value && !is_neutral(value, known, fields.error))
            http_fail(fields.error, 400, known->name, "%s %s", known->name, why);
    }
}

bool api_check_supported(api_generation *gen, api_fields fields)
{
    const char *name = api_get_string(fields, "model");
    if (name && *name && !api_find_model(&gen->server->options, name)) {
        gen->error.cause = HTTP_UNKNOWN_MODEL;
        http_fail(&gen->error, 404, "model",
                  "the model \"%.200s\" is not served here; see /v1/models", name);
    }
    refuse(fields, UNSUPPORTED, "is not supported");
    api_resolve_aliases(fields);
    return api_should_continue(gen);
}

void api_refuse_chat_fields(api_fields fields)
{
    refuse(fields, CHAT_ONLY, "is supported only by /v1/chat/completions");
}

void api_refuse_completion_fields(api_fields fields)
{
    refuse(fields, COMPLETIONS_ONLY, "is supported only by /v1/completions");
}

void api_refuse_untranslated_fields(api_fields fields)
{
    refuse(fields, UNTRANSLATED, "is not supported by this API; use /v1/chat/completions");
}

void api_refuse_penalty_fields(api_fields fields)
{
    refuse(fields, PENALTY_MODIFIERS, "is not supported, and would change the penalties in use");
}
