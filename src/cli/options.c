/* The options that commands share: for a model, its engine, the device and API requests. */
#include <ctype.h>
#include <stdlib.h>
#include <string.h>

#include "base/buffer.h"
#include "base/file.h"
#include "cli/arguments.h"
#include "cli/parallel_options.h"
#include "cli/values.h"

/* ---- The engine and the device --------------------------------------------------------------- */

/* Reads ":N" for a positive N, if that comes next. */
static bool read_field(int32_t *value, const char **text)
{
    if ((*text)[0] != ':' || !isdigit((unsigned char)(*text)[1])) return false;
    char *end;
    long long number = strtoll(*text + 1, &end, 10);
    if (number < 1 || number >= INT32_MAX) return false;
    *value = (int32_t)number;
    *text = end;
    return true;
}

static bool read_attention(mr_engine_options *engine, const char *text)
{
    engine->attention = !strcmp(text, "auto")     ? MR_ATTENTION_AUTO
                        : !strcmp(text, "direct") ? MR_ATTENTION_DIRECT
                                                  : MR_ATTENTION_SPLIT;
    if (engine->attention != MR_ATTENTION_SPLIT) return true;
    if (strncmp(text, "split", strlen("split")) != 0) return false;
    text += strlen("split");
    if (!read_field(&engine->attention_partition, &text)) return false;
    return !*text || (read_field(&engine->attention_threshold, &text) && !*text);
}

static bool names_device(const char *text)
{
    if (!strcmp(text, "auto") || !strcmp(text, "cpu") || !strcmp(text, "cuda")) return true;
    if (strncmp(text, "cuda:", strlen("cuda:")) != 0) return false;
    text += strlen("cuda:");
    int32_t cards[CLI_MAX_RANKS];
    return !text[strspn(text, "0123456789,")] &&
           cli_read_numbers(cards, CLI_MAX_RANKS, text, 0, INT32_MAX);
}

/* Option values that need converting for mr_engine_options. A choice is -1 unless given. */
typedef struct spelled_values {
    const char *attention;
    int tuning, kv_dtype, quantize, activations, speculate;
} spelled_values;

static void apply_engine(mr_engine_options *engine, const spelled_values *given,
                         const char *command)
{
    static const mr_tuning tunings[] = {MR_TUNING_OFF, MR_TUNING_CACHED, MR_TUNING_STARTUP};
    engine->size = sizeof *engine;
    if (given->tuning >= 0) engine->tuning = tunings[given->tuning];
    if (given->kv_dtype >= 0) engine->kv_dtype = given->kv_dtype ? MR_KV_FP8 : MR_KV_AUTO;
    if (given->quantize >= 0) engine->quantize = (mr_quantize)(MR_QUANTIZE_FP8 + given->quantize);
    if (given->activations >= 0) engine->activations = (mr_activations)given->activations;
    if (given->attention && !read_attention(engine, given->attention))
        cli_usage_error(command,
                        "--attention takes auto, direct or split:PARTITION[:THRESHOLD], not '%s'",
                        given->attention);
    if (engine->device && !names_device(engine->device))
        cli_usage_error(command, "--device takes auto, cpu, cuda or cuda:N[,N...], not '%s'",
                        engine->device);
}

/* `choice` is that of --speculate, or -1 to keep the command's default. */
static void apply_speculation(mr_engine_options *engine, int choice, const char *draft,
                              const char *command)
{
    static const struct {
        const char *word;
        mr_speculate value;
    } CHOICES[] = {{"auto", MR_SPECULATE_AUTO},
                   {"off", MR_SPECULATE_OFF},
                   {"ngram", MR_SPECULATE_NGRAM},
                   {"mtp", MR_SPECULATE_MTP}};
    if (choice >= 0) engine->speculate = CHOICES[choice].value;
    if (draft && choice >= 0 && engine->speculate != MR_SPECULATE_AUTO)
        cli_usage_error(command, "--draft contradicts --speculate %s", CHOICES[choice].word);
    if (draft || engine->speculate != MR_SPECULATE_OFF) return;
    if (engine->draft_tokens || engine->fixed_drafts)
        cli_usage_error(
            command, "%s %s", engine->draft_tokens ? "--draft-tokens" : "--fixed-drafts",
            choice >= 0 ? "contradicts --speculate off" : "needs --speculate or --draft");
}

/* ---- The model and requests ------------------------------------------------------------------ */

/* A program parses one command line, whose values live until it exits. */
static struct {
    json_t *config_overrides, *generation_overrides, *template_kwargs;
    cli_list names;
    char *name_at_revision;
} kept;

static void apply_requests(api_options *api, const char *model_name)
{
    api->only_these_names = kept.names.count;
    if (!kept.names.count) cli_read_value(&(cli_option){.list = &kept.names}, model_name);
    api->names = kept.names.items;
    api->n_names = kept.names.count;
    if (json_object_size(kept.template_kwargs))
        api->defaults.template_kwargs = kept.template_kwargs;
    /* Opening the model refuses one that is out of range. */
    double cap = json_number_value(json_object_get(kept.generation_overrides, "max_new_tokens"));
    if (cap >= 1 && cap <= INT32_MAX) api->defaults.max_tokens = (int32_t)cap;
}

static void apply_revision(cli_source *model, const char *revision, const char *command)
{
    if (mr_is_entry(model->name) || strchr(model->name, '@'))
        cli_usage_error(command, "--revision is for a hub name without @REVISION, not for '%s'",
                        model->name);
    model->name = kept.name_at_revision = mr_format("%s@%s", model->name, revision);
    cli_require_memory(model->name);
}

/* ---- The tables ------------------------------------------------------------------------------ */

void cli_parse(const cli_syntax *syntax, int argc, char **argv)
{
    mr_engine_options unused = {0}, *engine = syntax->engine ? syntax->engine : &unused;
    spelled_values given = {NULL, -1, -1, -1, -1, -1};
    cli_source no_model = {0}, *model = syntax->model ? syntax->model : &no_model;
    api_defaults no_defaults = {0},
                 *defaults = syntax->requests ? &syntax->requests->defaults : &no_defaults;
    const char *revision = NULL;
    cli_parallel_values parallel = {0};
    model->config_overrides = kept.config_overrides = json_object();
    model->generation_overrides = kept.generation_overrides = json_object();
    kept.template_kwargs = json_object();
    cli_require_memory(kept.config_overrides && kept.generation_overrides && kept.template_kwargs);

    const cli_option request_options[] = {
        {"--served-model-name", "NAME...", "that requests must use; default any",
         .list = &kept.names, .several = true},
        {"--template", "FILE", "replaces the model's chat template", .text = &model->template_path,
         .alias = "--chat-template"},
        {"--default-chat-template-kwargs", "JSON",
         "such as {\"enable_thinking\": false}; a request's own win",
         .json = &kept.template_kwargs},
        {"--seed", "N", "from which requests without a seed draw theirs", .seed = &defaults->seed,
         .given = &defaults->seeded},
        {0},
    };
    const cli_option model_options[] = {
        {"--revision", "NAME", "a hub model's branch, tag or commit", .text = &revision},
        {"--hf-overrides", "JSON", "merged over config.json, as for YaRN",
         .json = &model->config_overrides},
        {"--override-generation-config", "JSON", "merged over generation_config.json",
         .json = &model->generation_overrides},
        {0},
    };
    const cli_option device_options[] = {
        {"--device", syntax->device_only ? "auto|cpu|cuda[:N]" : "auto|cpu|cuda[:N,N...]",
         "where to run; auto takes a GPU if there is one", .text = &engine->device},
        {"--threads", "N", "threads on the CPU; default: one a core", .integer = &engine->threads,
         .min = 1, .max = 1024},
        {"--attention", "auto|direct|split:PARTITION[:THRESHOLD]", "the form of decode attention",
         .text = &given.attention},
        {"--tuning", "off|cached|startup", "when kernels are timed; default startup",
         .choice = &given.tuning},
        {"--cache-dir", "DIR", "for kernels and tuning; default ~/.cache/millrace",
         .text = &engine->cache_dir},
        {"--cuda-arch", "N", "compile for an older architecture, such as 80",
         .integer = &engine->cuda_arch, .min = 80, .max = 999},
        {0},
    };
    const cli_option engine_options[] = {
        {"--context", "N", "most tokens in a sequence; default: the model's",
         .integer = &engine->context, .min = 1, .tokens = true, .zero = "auto|-1",
         .alias = "--max-model-len"},
        {"--memory", "SIZE", "cap on weights, buffers and cache, such as 8G",
         .bytes = &engine->memory},
        {"--gpu-memory-utilization", "SHARE", "that cap as a share of the device's memory",
         .real = &engine->memory_share, .min = 0.001, .max = 1},
        {"--max-batch", "N", "most sequences in a step", .integer = &engine->max_batch, .min = 1,
         .max = 1024, .alias = "--max-num-seqs"},
        {"--prefill-chunk", "N", "most tokens in a step; default 2048 (CPU: 512)",
         .integer = &engine->prefill_chunk, .min = 1, .tokens = true,
         .alias = "--max-num-batched-tokens"},
        {"--block-size", "N", "tokens in a cache page; default 16", .integer = &engine->block_size,
         .min = 1},
        {"--kv-dtype", "auto|fp8|fp8_e4m3", "the cache's number format", .choice = &given.kv_dtype,
         .alias = "--kv-cache-dtype"},
        {"--quantize", "fp8|int4|nvfp4|nf4", "quantise a 16-bit checkpoint as it loads",
         .choice = &given.quantize},
        {"--activations", "auto|16bit|checkpoint", "whether activations are quantised",
         .choice = &given.activations},
        {"--speculate", "auto|off|ngram|mtp",
         engine->speculate == MR_SPECULATE_AUTO
             ? "the drafter; default auto: the model's MTP head, if any"
             : "the drafter; default off",
         .choice = &given.speculate},
        {"--draft", "MODEL", "a draft model, DFlash, EAGLE-3 or Gemma assistant",
         .text = &model->draft, .once = true},
        {"--draft-tokens", "N", "most drafts in a round; default 7, or DFlash's own",
         .integer = &engine->draft_tokens, .min = 1, .max = CLI_MAX_DRAFT_TOKENS},
        {"--fixed-drafts", NULL, "always draft that many, even where fewer would be faster",
         .flag = &engine->fixed_drafts},
        {"--no-prefix-cache", NULL, "compute every prompt in full",
         .flag = &engine->no_prefix_cache, .alias = "--no-enable-prefix-caching"},
        {"--deterministic", NULL, "the same logits, bit for bit, whatever the load",
         .flag = &engine->deterministic},
        {0},
    };
    const cli_option parallel_options[] = {
        {"--tensor-parallel-size", "N", "GPUs that share each layer",
         .integer = &engine->tensor_parallel_size, .min = 1, .max = CLI_MAX_RANKS, .alias = "-tp"},
        {"--pipeline-parallel-size", "N", "stages, each with some of the layers",
         .integer = &engine->pipeline_parallel_size, .min = 1, .max = CLI_MAX_RANKS,
         .alias = "-pp"},
        {"--enable-expert-parallel", NULL, "each GPU holds whole experts",
         .flag = &engine->expert_parallel, .alias = "-ep"},
        {"--stage-layers", "N,N...", "each stage's layers; default: by its memory",
         .text = &parallel.stage_layers},
        {"--nnodes", "N", "machines, which all set $MILLRACE_CLUSTER_SECRET",
         .integer = &engine->n_nodes, .min = 1, .max = CLI_MAX_RANKS, .alias = "-n"},
        {"--node-rank", "N", "this machine; all but 0 only run ranks",
         .integer = &engine->node_rank, .max = CLI_MAX_RANKS - 1, .alias = "-r"},
        {"--master-addr", "ADDRESS", "of machine 0; default 127.0.0.1",
         .text = &engine->master_addr},
        {"--master-port", "N", "where it waits for the others; default 29501",
         .integer = &engine->master_port, .min = 1, .max = 65535},
        {"--headless", NULL, "as in vLLM; a --node-rank above 0 implies it",
         .flag = &parallel.headless},
        {0},
    };

    cli_section sections[8];
    int n_sections = 0;
    if (syntax->options) sections[n_sections++] = (cli_section){"Options", syntax->options};
    if (syntax->requests)
        sections[n_sections++] = (cli_section){"Request options", request_options};
    if (syntax->model) sections[n_sections++] = (cli_section){"Model options", model_options};
    if (syntax->engine && !syntax->device_only)
        sections[n_sections++] = (cli_section){"Engine options", engine_options};
    if (syntax->engine) sections[n_sections++] = (cli_section){"Device options", device_options};
    if (syntax->engine && !syntax->device_only)
        sections[n_sections++] = (cli_section){"Parallel options", parallel_options};
    if (syntax->compatible)
        sections[n_sections++] = (cli_section){"Options as in vLLM", syntax->compatible};
    if (syntax->unlisted) sections[n_sections++] = (cli_section){NULL, syntax->unlisted};
    cli_read_arguments(syntax, sections, n_sections, argc, argv);
    apply_engine(engine, &given, argv[0]);
    if (syntax->device_only && engine->device && strchr(engine->device, ','))
        cli_usage_error(argv[0], "--device takes one device here, not '%s'", engine->device);
    cli_parallel_apply(engine, &parallel, argv[0]);
    if (!syntax->starts_no_engine) cli_parallel_read_secret(engine, argv[0]);
    apply_speculation(engine, given.speculate, model->draft, argv[0]);
    if (syntax->requests) apply_requests(syntax->requests, model->name);
    if (revision) apply_revision(model, revision, argv[0]);
}
