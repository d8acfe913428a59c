/* millrace serve: the options of the server, and the model that it serves. */
#include <ctype.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

#include "base/error.h"
#include "base/memory.h"
#include "cli/cli.h"
#include "cli/node.h"
#include "cli/vllm.h"
#include "server/access.h"
#include "server/server.h"

enum { DEFAULT_PORT = 8000, DEFAULT_BODY = 32 << 20, DEFAULT_TIMEOUT = 30 };

typedef struct settings {
    cli_source model;
    const char *host;
    int32_t port;
    mr_engine_options engine;
    api_options api;
    cli_vllm vllm;
} settings;

/* Standard output is kept for the address, which programs read. */
static mr_status describe(mr_engine *engine, const mr_engine_options *options, bool has_tokenizer,
                          bool has_template, mr_error *err)
{
    mr_engine_stats stats = {.size = sizeof stats};
    MR_TRY(mr_engine_read_stats(&stats, engine, err));
    if (stats.cpu_reason)
        fprintf(stderr, "Device: %s (no GPU is used: %s)\n", stats.device, stats.cpu_reason);
    else
        fprintf(stderr, "Device: %s\n", stats.device);
    fprintf(stderr, "Context: %d tokens", stats.longest_sequence);
    if (stats.longest_sequence < stats.context)
        fprintf(stderr, ", as the cache cannot hold %d; --memory gives it more", stats.context);
    fprintf(stderr, "\nKV cache: %.1f MiB\n", stats.cache_bytes / 1048576.0);
    cli_print_drafter(&stats, options);
    if (!has_tokenizer)
        fputs("The model has no tokenizer, so prompts and replies are token ids.\n", stderr);
    else if (!has_template)
        fputs("The model has no chat template, so chats are refused; see --template.\n", stderr);
    return MR_OK;
}

static mr_status serve(settings *given, mr_error *err)
{
    http_listener listener;
    MR_TRY(http_listener_bind(&listener, given->host, given->port, err));
    if (!listener.is_loopback && !given->api.key)
        fprintf(stderr, "warning: anyone who can reach %s can use it; set --api-key\n",
                listener.url);

    mr_model *model;
    mr_engine *engine = NULL;
    mr_status status = cli_open_with_draft(&model, &given->engine, given->model, err);
    bool has_tokenizer, has_template;
    if (status == MR_OK) status = mr_model_check_text(&has_tokenizer, &has_template, model, err);
    if (status == MR_OK) status = cli_check_defaults(model, &given->api.defaults, err);
    if (status == MR_OK) status = cli_vllm_quantize(&given->engine, &given->vllm, model, err);
    if (status == MR_OK) status = cli_create_engine(&engine, model, &given->engine, err);
    if (status == MR_OK)
        status = cli_vllm_report_dtype(&given->vllm, model, engine, given->engine, err);
    if (status == MR_OK)
        status = describe(engine, &given->engine, has_tokenizer, has_template, err);
    if (status == MR_OK)
        status = api_serve(&listener, model, engine, &given->api, err);
    else
        close(listener.descriptor);
    mr_engine_free(engine);
    mr_model_free(given->engine.draft);
    mr_model_free(model);
    return status;
}

static void quit(mr_status status, const mr_error *err)
{
    _exit(cli_finish(status, err));
}

/* A header cannot carry such a key, so no client could ever send it. */
static void check_key(const char *command, const char *key)
{
    if (!*key) cli_usage_error(command, "the API key is empty");
    for (const char *at = key; *at; at++)
        if (iscntrl((uint8_t)*at) || (*at == ' ' && (at == key || !at[1])))
            cli_usage_error(command, "the API key holds a line break or another control "
                                     "character, or begins or ends with a space");
}

/* Copies the last key given, if any, and wipes each from the arguments, which `ps` shows to all. */
static mr_status take_key(char **out, const char *command, const cli_list *keys, mr_error *err)
{
    const char *key = keys->count ? keys->items[keys->count - 1] : getenv("MILLRACE_API_KEY");
    if (key) check_key(command, key);
    *out = key ? mr_copy_string(key) : NULL;
    for (size_t i = 0; i < keys->count; i++)
        explicit_bzero((char *)keys->items[i], strlen(keys->items[i]));
    return key && !*out ? mr_fail_memory(err) : MR_OK;
}

int cli_serve(int argc, char **argv)
{
    settings given = {
        .host = "127.0.0.1",
        .port = DEFAULT_PORT,
        .engine = {.size = sizeof given.engine,
                   .speculate = MR_SPECULATE_AUTO,
                   .preallocate = true},
        .api = {.max_body = DEFAULT_BODY, .quit = quit},
    };
    cli_list keys = {0}, origins = {0};
    float timeout = DEFAULT_TIMEOUT, drain_delay = 0;
    const cli_option options[] = {
        {"--host", "ADDRESS", "where to listen; default 127.0.0.1", .text = &given.host},
        {"--port", "N", "default 8000; 0 takes a free one", .integer = &given.port, .max = 65535},
        {"--api-key", "KEY", "that clients must send; default $MILLRACE_API_KEY", .list = &keys},
        {"--allow-origin", "ORIGIN", "lets its web pages call; * for any; may be repeated",
         .list = &origins},
        {"--max-queue", "N", "most requests waiting beyond a full batch",
         .integer = &given.engine.max_queue, .min = 1},
        {"--max-body", "SIZE", "largest request; default 32M", .bytes = &given.api.max_body},
        {"--client-timeout", "SECONDS", "to send a request, or read on; default 30",
         .real = &timeout, .min = 0.1, .max = 86400},
        {"--drain-delay", "SECONDS",
         "go on serving after SIGTERM, until a router sees /health fail", .real = &drain_delay,
         .max = 3600},
        {"--random-weights", NULL, "for load tests; needs only the config",
         .flag = &given.engine.random_weights},
        {0},
    };
    const cli_syntax syntax = {
        .summary =
            "Serves OpenAI's and Anthropic's APIs. --max-batch defaults to 256 (CPU: 32).\n"
            "It takes a `vllm serve` line: options that cannot change an answer are accepted.",
        .operands = {{"MODEL", .text = &given.model.name}},
        .options = options,
        .engine = &given.engine,
        .model = &given.model,
        .requests = &given.api,
    };
    cli_vllm_parse(&given.vllm, syntax, argc, argv);
    for (size_t i = 0; i < origins.count; i++)
        if (!api_access_is_origin(origins.items[i]))
            cli_usage_error(argv[0], "--allow-origin takes * or SCHEME://HOST[:PORT], not '%s'",
                            origins.items[i]);
    given.model.without_weights = given.engine.random_weights;
    given.api.origins = origins.items;
    given.api.n_origins = origins.count;
    given.api.client_timeout = timeout;
    given.api.drain_delay = drain_delay;

    mr_error err;
    char *key;
    mr_status status = take_key(&key, argv[0], &keys, &err);
    given.api.key = key;
    bool is_node = status == MR_OK && given.engine.node_rank;
    int exit_status = is_node ? cli_run_node(given.model, given.engine, &given.vllm)
                              : cli_finish(status == MR_OK ? serve(&given, &err) : status, &err);
    mr_free(key);
    mr_free(keys.items);
    mr_free(origins.items);
    return exit_status;
}
