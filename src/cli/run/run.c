/* millrace run: a reply to one prompt, or a chat. */
#include <float.h>
#include <inttypes.h>
#include <stdio.h>
#include <string.h>
#include <unistd.h>

#include "base/error.h"
#include "base/memory.h"
#include "base/numbers.h"
#include "base/threads.h"
#include "cli/cli.h"
#include "cli/input.h"
#include "cli/node.h"
#include "cli/run/chat.h"
#include "cli/run/structured.h"

typedef struct conversation {
    cli_source source;
    const char *prompt_argument, *system_argument;
    bool raw, json;
    mr_request_options given; /* a sampling field is negative unless it was */
    cli_list stops;
    cli_structured structured;
    mr_engine_options options;

    char *prompt; /* NULL for a chat */
    json_t *messages;
    cli_generator gen;
    double load_seconds;
} conversation;

/* ---- Setting up ------------------------------------------------------------------------------ */

static bool is_piped(const conversation *run)
{
    return run->prompt_argument ? strcmp(run->prompt_argument, "-") == 0 : !isatty(STDIN_FILENO);
}

static mr_status read_prompt(conversation *run, mr_error *err)
{
    size_t length;
    cli_text_form form = run->raw ? CLI_RAW : CLI_TIDY;
    if (is_piped(run)) {
        MR_TRY(cli_read_text(&run->prompt, &length, "-", form, err));
        /* The line end that closes a file is no part of a message. */
        if (!run->raw && length > 0 && run->prompt[length - 1] == '\n')
            run->prompt[--length] = '\0';
    } else if (run->prompt_argument) {
        MR_TRY(cli_copy_text(&run->prompt, &length, run->prompt_argument, "the prompt", form, err));
    } else {
        return MR_OK;
    }
    if (length == 0 && (!run->raw || is_piped(run)))
        return mr_fail(err, MR_ERR_ARGUMENT,
                       "the prompt is empty; give one as an argument or on standard input");
    return run->raw ? MR_OK : cli_add_message(run->messages, "user", run->prompt, length, err);
}

static mr_status read_system_message(conversation *run, mr_error *err)
{
    char *text;
    size_t length;
    MR_TRY(cli_copy_text(&text, &length, run->system_argument, "--system", CLI_TIDY, err));
    mr_status status = cli_add_message(run->messages, "system", text, length, err);
    mr_free(text);
    return status;
}

static mr_request_options choose_sampling(const conversation *run)
{
    const mr_request_options *given = &run->given;
    mr_request_options options = {
        .size = sizeof options,
        .max_tokens = given->max_tokens,
        .ignore_eos = given->ignore_eos,
    };
    mr_model_default_sampling(&options, run->gen.model);
    options.seed = given->seed;
    /* A filter asks for sampling, even from a model that is greedy by default. */
    if (options.temperature == 0 && (given->top_k > 0 || given->top_p >= 0 || given->min_p > 0))
        options.temperature = 1;
    if (given->temperature >= 0) options.temperature = given->temperature;
    if (given->top_k >= 0) options.top_k = given->top_k;
    if (given->top_p >= 0) options.top_p = MR_MAX(given->top_p, FLT_MIN); /* 0 would mean off */
    if (given->min_p >= 0) options.min_p = given->min_p;
    if (given->repetition_penalty >= 0) options.repetition_penalty = given->repetition_penalty;
    return options;
}

/* The model's own stop strings hold beside the user's. */
static mr_status add_stops(mr_request_options *options, cli_list *given, mr_error *err)
{
    for (size_t i = 0; i < options->n_stop; i++) {
        if (!mr_reserve(&given->items, &given->capacity, given->count + 1))
            return mr_fail_memory(err);
        given->items[given->count++] = options->stop[i];
    }
    options->stop = given->items;
    options->n_stop = given->count;
    return MR_OK;
}

/* A chat would find a fault in a schema, regex or grammar only after the user's first message. */
static mr_status check_constraint(const cli_generator *gen, mr_error *err)
{
    mr_constraint *constraint;
    MR_TRY(cli_raw_constraint(&constraint, gen, err));
    mr_constraint_free(constraint);
    return MR_OK;
}

static mr_status start(conversation *run, mr_error *err)
{
    run->messages = json_array();
    if (!run->messages) return mr_fail_memory(err);
    if (run->system_argument) MR_TRY(read_system_message(run, err));
    MR_TRY(read_prompt(run, err));

    cli_generator *gen = &run->gen;
    MR_TRY(cli_structured_fields(&gen->fields, &run->structured, err));
    double began = mr_now();
    MR_TRY(cli_open_with_draft(&gen->model, &run->options, run->source, err));
    if (!run->prompt) MR_TRY(check_constraint(gen, err));
    mr_engine_stats stats;
    MR_TRY(cli_start_engine(&gen->engine, &stats, gen->model, &run->options, err));
    run->load_seconds = mr_now() - began;
    gen->options = choose_sampling(run);
    gen->quiet = run->json;
    gen->limit_is_given = run->given.max_tokens > 0;
    gen->context = stats.context;
    gen->longest_sequence = stats.longest_sequence;
    return add_stops(&gen->options, &run->stops, err);
}

/* ---- One reply ------------------------------------------------------------------------------- */

static double acceptance_rate(const mr_engine_stats *stats)
{
    return (double)stats->accepted_tokens / (double)MR_MAX(stats->drafted_tokens, 1);
}

static json_t *describe_reply(const conversation *run, const cli_reply *reply,
                              const mr_engine_stats *stats)
{
    json_t *ids = json_array();
    for (size_t i = 0; i < reply->n_ids; i++) {
        if (json_array_append_new(ids, json_integer(reply->ids[i])) == 0) continue;
        json_decref(ids);
        return NULL;
    }
    double decoding = reply->last_seconds - reply->first_seconds;
    // clang-format off
    return json_pack("{s:s%, s:s%, s:o, s:s, s:I, s:I, s:f, s:f, s:f, s:s?, s:I, s:I, s:I, s:f}",
                     "text", reply->text.data, reply->text.length,
                     "reasoning", reply->reasoning.data, reply->reasoning.length,
                     "token_ids", ids,
                     "finish_reason", reply->finish == MR_FINISH_STOP ? "stop" : "length",
                     "prompt_tokens", (json_int_t)reply->n_prompt,
                     "seed", (json_int_t)run->given.seed,
                     "load_ms", 1e3 * run->load_seconds,
                     "first_token_ms", 1e3 * reply->first_seconds,
                     "decode_tok_s", decoding > 0 ? (double)(reply->n_ids - 1) / decoding : 0.0,
                     "drafter", stats->drafter,
                     "drafts", (json_int_t)stats->drafts,
                     "drafted_tokens", (json_int_t)stats->drafted_tokens,
                     "accepted_tokens", (json_int_t)stats->accepted_tokens,
                     "acceptance_rate", acceptance_rate(stats));
    // clang-format on
}

static mr_status report_reply(const conversation *run, const cli_reply *reply, mr_error *err)
{
    mr_engine_stats stats = {.size = sizeof stats}; /* this reply is all that the engine has done */
    MR_TRY(mr_engine_read_stats(&stats, run->gen.engine, err));
    if (run->json) return cli_print_json(describe_reply(run, reply, &stats), err);
    if (stats.drafted_tokens && isatty(STDERR_FILENO))
        fprintf(stderr, "millrace: %.0f%% of %" PRIu64 " drafted tokens were accepted\n",
                100 * acceptance_rate(&stats), stats.drafted_tokens);
    return MR_OK;
}

static mr_status reply_once(conversation *run, mr_error *err)
{
    cli_reply reply = {0};
    mr_status status = run->raw ? cli_continue_text(&reply, &run->gen, run->prompt, err)
                                : cli_answer(&reply, &run->gen, run->messages, err);
    if (status == MR_OK) status = report_reply(run, &reply, err);
    cli_reply_release(&reply);
    return status;
}

/* ---- The command ----------------------------------------------------------------------------- */

static bool is_standard_input(const char *path)
{
    return path && strcmp(path, "-") == 0;
}

static void check_options(const conversation *run, const char *command)
{
    const cli_structured *form = &run->structured;
    if (run->raw && run->system_argument)
        cli_usage_error(command, "--system needs the chat template that --raw turns off");
    if (run->raw && form->thinking_budget >= 0)
        cli_usage_error(command,
                        "--thinking-token-budget needs the chat template that --raw turns off");
    if (run->raw && run->source.template_path)
        cli_usage_error(command, "give either --raw or --template");
    if (!!form->schema_path + !!form->regex + !!form->choices.count + !!form->grammar_path > 1)
        cli_usage_error(command, "give only one of --schema, --regex, --choice and --grammar");
    int n_piped_files = is_standard_input(run->source.template_path) +
                        is_standard_input(form->schema_path) +
                        is_standard_input(form->grammar_path);
    if (n_piped_files + is_piped(run) > 1)
        cli_usage_error(command, "standard input can give just one: the schema, the grammar, the "
                                 "template or the prompt");
    if ((run->raw || run->json) && !run->prompt_argument && !is_piped(run))
        cli_usage_error(command, "%s needs a prompt", run->raw ? "--raw" : "--json");
    for (size_t i = 0; i < run->stops.count; i++)
        if (!*run->stops.items[i])
            cli_usage_error(command, "--stop needs a text that is not empty");
}

static void parse(conversation *run, int argc, char **argv)
{
    mr_request_options *given = &run->given;
    *given = (mr_request_options){
        .temperature = -1,
        .top_k = -1,
        .top_p = -1,
        .min_p = -1,
        .repetition_penalty = -1,
        .seed = (uint32_t)mr_mix(mr_mix(getpid()) + (uint64_t)(1e9 * mr_now())),
    };
    cli_structured *form = &run->structured;
    form->thinking_budget = -1;
    const cli_option options[] = {
        {"--raw", NULL, "continue the prompt as it is, with no chat template", .flag = &run->raw},
        {"--system", "TEXT", "a system message", .text = &run->system_argument, .once = true},
        {"--template", "FILE", "a chat template in place of the model's",
         .text = &run->source.template_path, .once = true},
        {"--max-tokens", "N", "default: the model's limit, or until the context is full",
         .integer = &given->max_tokens, .min = 1},
        {"--temperature", "T", "0 is greedy", .real = &given->temperature, .max = 1e9},
        {"--top-k", "N", "sample among the N likeliest tokens; 0 is all", .integer = &given->top_k},
        {"--top-p", "P", "among the fewest that have this probability", .real = &given->top_p,
         .max = 1},
        {"--min-p", "P", "among those at least P times as likely as the best",
         .real = &given->min_p, .max = 1},
        {"--repetition-penalty", "X", "divides the logits of tokens seen; 1 is off",
         .real = &given->repetition_penalty, .min = 0.001, .max = 1000},
        {"--seed", "N", "default: a random one", .seed = &given->seed},
        {"--stop", "TEXT", "end the reply before this; may be repeated", .list = &run->stops},
        {"--ignore-eos", NULL, "go on past end tokens", .flag = &given->ignore_eos},
        {"--schema", "FILE", "the answer is JSON that satisfies this JSON Schema",
         .text = &form->schema_path, .once = true},
        {"--regex", "PATTERN", "the whole answer matches this", .text = &form->regex, .once = true},
        {"--choice", "TEXT", "the answer is one of these; repeat it for each",
         .list = &form->choices},
        {"--grammar", "FILE", "the answer follows this GBNF grammar", .text = &form->grammar_path,
         .once = true},
        {"--thinking-token-budget", "N", "most tokens of reasoning before the answer",
         .integer = &form->thinking_budget},
        {"--json", NULL, "print one JSON object when the reply is complete", .flag = &run->json},
        {0},
    };
    const cli_syntax syntax = {
        .summary = "Streams a reply to PROMPT, or else to a piped prompt, or else chats.\n"
                   "Sampling is the model's own, except where an option says otherwise.",
        .operands = {{"MODEL", .text = &run->source.name},
                     {"PROMPT", .text = &run->prompt_argument, .optional = true}},
        .options = options,
        .engine = &run->options,
        .model = &run->source,
    };
    cli_parse(&syntax, argc, argv);
    check_options(run, argv[0]);
}

static int converse(conversation *run)
{
    mr_error err;
    mr_status status = start(run, &err);
    if (status == MR_OK)
        status = run->prompt ? reply_once(run, &err) : cli_chat(&run->gen, run->messages, &err);
    mr_engine_free(run->gen.engine);
    mr_model_free(run->options.draft);
    mr_model_free(run->gen.model);
    json_decref(run->messages);
    mr_free(run->prompt);
    json_decref(run->gen.fields);
    return cli_finish(status, &err);
}

int cli_run(int argc, char **argv)
{
    conversation run = {.options.speculate = MR_SPECULATE_AUTO};
    parse(&run, argc, argv);
    int status =
        run.options.node_rank ? cli_run_node(run.source, run.options, NULL) : converse(&run);
    mr_free((void *)run.stops.items);
    mr_free((void *)run.structured.choices.items);
    return status;
}
