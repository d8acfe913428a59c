#include "cli/vllm.h"

#include <stdio.h>

#include "base/error.h"
#include "base/memory.h"
#include "cli/values.h"
#include "cli/vllm_speculation.h"

/* ---- Options that are accepted or refused ---------------------------------------------------- */

#define NO_CONTEXT_PARALLEL "the KV cache is cut by heads and by layers, not by tokens"
#define NO_LORA "LoRA adapters are not served; merge the adapter into the weights"
#define NO_TLS "the server speaks plain HTTP; put a proxy in front of it for TLS"

static const cli_option UNLISTED[] = {
    /* We detect the syntax of replies, and run no model's code. */
    {.name = "--enable-auto-tool-choice"},
    {.name = "--enable-reasoning"},
    {.name = "--trust-remote-code"},
    {"--code-revision", .value = "NAME"},
    {"--reasoning-parser", .value = "NAME"},
    {"--reasoning-parser-plugin", .value = "FILE"},
    {"--tool-call-parser", .value = "NAME"},
    {"--tool-parser-plugin", .value = "FILE"},
    /* What we always do. */
    {.name = "--enable-chunked-prefill"},
    {.name = "--enable-prefix-caching"},
    {.name = "--enable-prompt-tokens-details"},
    {.name = "--exclude-tools-when-tool-choice-none"},
    {.name = "--language-model-only"},
    /* For images and audio, which requests cannot hold. */
    {.name = "--skip-mm-profiling"},
    {"--allowed-local-media-path", .value = "DIR"},
    {"--limit-mm-per-prompt", .value = "JSON"},
    {"--media-io-kwargs", .value = "JSON"},
    {"--mm-encoder-tp-mode", .value = "NAME"},
    {"--mm-processor-cache-gb", .value = "N"},
    {"--mm-processor-cache-type", .value = "NAME"},
    {"--mm-processor-kwargs", .value = "JSON"},
    /* vLLM's own kernels, processes and logs. */
    {.name = "--async-scheduling"},
    {.name = "--disable-cascade-attn"},
    {.name = "--disable-custom-all-reduce"},
    {.name = "--disable-hybrid-kv-cache-manager"},
    {.name = "--disable-log-requests"},
    {.name = "--disable-log-stats"},
    {.name = "--disable-uvicorn-access-log"},
    {.name = "--enable-flashinfer-autotune"},
    {.name = "--enable-log-requests"},
    {.name = "--enforce-eager"},
    {.name = "--no-enable-expert-parallel"},
    {"--api-server-count", .value = "N"},
    {"--attention-backend", .value = "NAME"},
    {"--compilation-config", "JSON", .alias = "-cc"},
    {"--distributed-executor-backend", .value = "NAME"},
    {"--distributed-timeout-seconds", .value = "N"},
    {"--gdn-prefill-backend", .value = "NAME"},
    {"--guided-decoding-backend", .value = "NAME"},
    {"--mamba-cache-mode", .value = "NAME"},
    {"--max-cudagraph-capture-size", .value = "N"},
    {"--max-log-len", .value = "N"},
    {"--max-seq-len-to-capture", .value = "N"},
    {"--moe-backend", .value = "NAME"},
    {"--num-scheduler-steps", .value = "N"},
    {"--performance-mode", .value = "NAME"},
    {"--safetensors-load-strategy", .value = "NAME"},
    {"--stream-interval", .value = "N"},
    {"--swap-space", .value = "N"},
    {"--uvicorn-log-level", .value = "NAME"},

    /* Refused, but for the values that ask for what we do. */
    {"--data-parallel-size", "N", .alias = "-dp", .only = "1",
     .refusal = "start a server for each replica, behind a router such as vllm-router"},
    {"--decode-context-parallel-size", "N", .alias = "-dcp", .only = "1",
     .refusal = NO_CONTEXT_PARALLEL},
    {"--prefill-context-parallel-size", "N", .alias = "-pcp", .only = "1",
     .refusal = NO_CONTEXT_PARALLEL},
    {"--cpu-offload-gb", "N", .only = "0",
     .refusal = "weights stay on the GPUs; see --tensor-parallel-size and --quantize"},
    {"--runner", "NAME", .alias = "--task", .only = "auto|generate",
     .refusal = "models only generate text"},
    {"--config-format", "NAME", .only = "auto|hf|mistral", .refusal = "config.json is read"},
    {"--tokenizer-mode", "NAME", .only = "auto|hf|slow",
     .refusal =
         "prompts come from tokenizer.json and the chat template; leave it out to use those"},
    {"--chat-template-content-format", "NAME", .only = "auto",
     .refusal = "the template decides the form of content"},
    {"--logprobs-mode", "NAME", .only = "raw_logprobs",
     .refusal = "logprobs are the model's own, before penalties and filters"},
    {"--mamba-ssm-cache-dtype", "NAME", .only = "auto|float32",
     .refusal = "recurrent state is float32"},

    /* Refused. */
    {"--enable-lora", .refusal = NO_LORA},
    {"--lora-modules", "NAME=PATH", .refusal = NO_LORA},
    {"--max-cpu-loras", "N", .refusal = NO_LORA},
    {"--max-lora-rank", "N", .refusal = NO_LORA},
    {"--max-loras", "N", .refusal = NO_LORA},
    {"--ssl-certfile", "FILE", .refusal = NO_TLS},
    {"--ssl-keyfile", "FILE", .refusal = NO_TLS},
    {"--allowed-origins", "LIST", .refusal = "give each with --allow-origin"},
    {"--config", "FILE", .refusal = "give its options on the command line"},
    {"--download-dir", "DIR", .refusal = "set HF_HUB_CACHE"},
    {"--hf-token", "TOKEN", .refusal = "set HF_TOKEN"},
    {"--kv-cache-memory-bytes", "SIZE", .refusal = "--memory caps the weights and cache together"},
    {0},
};

/* ---- Options that are obeyed ----------------------------------------------------------------- */

/* --generation-config vllm: sample at temperature 1, unless the overrides say otherwise. */
static void neutralise_sampling(json_t *overrides)
{
    json_t *neutral = json_pack("{sb sn sn sn sn sn sn}", "do_sample", true, "temperature", "top_k",
                                "top_p", "min_p", "repetition_penalty", "max_new_tokens");
    cli_require_memory(neutral && !json_object_update_missing(overrides, neutral));
    json_decref(neutral);
}

void cli_vllm_parse(cli_vllm *out, cli_syntax syntax, int argc, char **argv)
{
    static const char *const DTYPES[] = {NULL, "f16", "f16", "bf16", "f32", "f32"};
    cli_source *model = syntax.model;
    const char *tokenizer = NULL, *load_format = "auto";
    int dtype = 0, generation_config = 0;
    *out = (cli_vllm){0};
    cli_vllm_speculation *speculation = cli_vllm_speculation_start();
    const cli_option obeyed[] = {
        {"--model", "MODEL", "in place of the argument", .text = &model->name, .once = true},
        {"--tokenizer", "MODEL", "must be the model itself", .text = &tokenizer},
        {"--dtype", "auto|half|float16|bfloat16|float|float32",
         "the checkpoint decides; a note says if it differs", .choice = &dtype},
        {"--quantization", "NAME", "the checkpoint's; or fp8, to quantise 16-bit weights",
         .text = &out->quantization, .alias = "-q"},
        {"--generation-config", "auto|vllm", "vllm drops the model's sampling defaults",
         .choice = &generation_config},
        {"--load-format", "NAME", "dummy is --random-weights", .text = &load_format,
         .only = "auto|dummy|hf|safetensors|fastsafetensors|runai_streamer|mistral|bitsandbytes|"
                 "gguf",
         .refusal = "weights are read from safetensors or GGUF files"},
        {"--rope-scaling", "JSON", "that key of --hf-overrides", .json = &model->config_overrides,
         .member = "rope_scaling"},
        {"--rope-theta", "N", "that key of --hf-overrides", .json = &model->config_overrides,
         .member = "rope_theta"},
        {"--speculative-config", "JSON", "sets --speculate, --draft and --draft-tokens",
         .json = &speculation->config, .alias = "-sc"},
        {"--spec-method", "NAME", "its method", .text = &speculation->method},
        {"--spec-model", "MODEL", "its model", .text = &speculation->model,
         .alias = "--speculative-model"},
        {"--spec-tokens", "N", "--draft-tokens", .integer = &syntax.engine->draft_tokens, .min = 1,
         .max = CLI_MAX_DRAFT_TOKENS, .alias = "--num-speculative-tokens"},
        {0},
    };
    syntax.compatible = obeyed;
    syntax.unlisted = UNLISTED;
    cli_parse(&syntax, argc, argv);
    cli_vllm_speculation_apply(speculation, syntax.engine, model, argv[0]);

    size_t length = strcspn(model->name, "@"); /* without a revision */
    if (tokenizer &&
        (strncmp(tokenizer, model->name, length) != 0 || strcspn(tokenizer, "@") != length))
        cli_usage_error(
            argv[0],
            "--tokenizer %s is not supported: the model's own is read; "
            "leave it out for a GGUF file, or put another's files in the model's folder",
            tokenizer);
    out->dtype = DTYPES[dtype];
    if (generation_config) neutralise_sampling(model->generation_overrides);
    if (!strcasecmp(load_format, "dummy"))
        syntax.engine->random_weights = true;
    else if (strcasecmp(load_format, "auto") != 0)
        out->load_format = load_format;
    if (!strcasecmp(load_format, "bitsandbytes") && !out->quantization)
        out->quantization = "bitsandbytes";
}

/* vLLM's names for each of our dialects, which often name a kernel too. */
static const struct dialect {
    const char *name, *methods;
    mr_quantize on_load; /* what vLLM makes of 16-bit weights */
} DIALECTS[] = {
    {"fp8", "fp8", MR_QUANTIZE_FP8},
    {"bitsandbytes", "bitsandbytes", MR_QUANTIZE_NF4},
    {"awq", .methods = "awq|awq_marlin|auto_awq|moe_wna16"},
    {"gptq", .methods = "gptq|gptq_marlin|auto_gptq|moe_wna16"},
    {"compressed-tensors", .methods = "compressed-tensors|compressed_tensors"},
    {"fbgemm_fp8", .methods = "fbgemm_fp8"},
    {"modelopt", .methods = "modelopt|modelopt_fp4|modelopt_mixed"},
    {"gguf", .methods = "gguf"},
    {"mxfp4", .methods = "mxfp4|gpt_oss_mxfp4"},
};

static mr_status match_dialect(mr_quantize *quantize, const char *method, const char *stored,
                               mr_error *err)
{
    bool plain = !strcmp(stored, "none");
    for (const struct dialect *at = DIALECTS; at < DIALECTS + MR_COUNT(DIALECTS); at++) {
        if (!cli_read_choice(&(int){0}, at->methods, method)) continue;
        if (!strcmp(stored, at->name)) return MR_OK;
        if (!plain || !at->on_load) continue;
        if (*quantize && *quantize != at->on_load)
            return mr_fail(err, MR_ERR_ARGUMENT, "--quantization %s contradicts --quantize",
                           method);
        *quantize = at->on_load;
        return MR_OK;
    }
    if (plain)
        return mr_fail(err, MR_ERR_ARGUMENT,
                       "--quantization is %s, but the checkpoint is not quantised; leave it out, "
                       "or see --quantize",
                       method);
    return mr_fail(err, MR_ERR_ARGUMENT,
                   "--quantization is %s, but the checkpoint is quantised by %s; leave it out",
                   method, stored);
}

static mr_status check_load_format(const char *format, const char *stored, mr_error *err)
{
    bool is_gguf = !strcmp(stored, "gguf");
    if (!format || is_gguf == !strcasecmp(format, "gguf")) return MR_OK;
    return mr_fail(err, MR_ERR_ARGUMENT, "--load-format is %s, but the model is %s", format,
                   is_gguf ? "a GGUF file; leave it out"
                           : "in safetensors; give a GGUF file, or owner/model:TAG");
}

mr_status cli_vllm_quantize(mr_engine_options *options, const cli_vllm *given, mr_model *model,
                            mr_error *err)
{
    if (!given->quantization && !given->load_format) return MR_OK;
    json_t *facts;
    MR_TRY(cli_describe_config(&facts, model, err));
    /* A model that cannot run has none, and creating its engine will say why. */
    const char *stored = json_string_value(json_object_get(facts, "quantization"));
    mr_status status = stored ? check_load_format(given->load_format, stored, err) : MR_OK;
    if (status == MR_OK && stored && given->quantization)
        status = match_dialect(&options->quantize, given->quantization, stored, err);
    json_decref(facts);
    return status;
}

mr_status cli_vllm_report_dtype(const cli_vllm *given, mr_model *model, mr_engine *engine,
                                mr_engine_options options, mr_error *err)
{
    if (!given->dtype) return MR_OK;
    mr_engine_stats stats = {.size = sizeof stats};
    MR_TRY(mr_engine_read_stats(&stats, engine, err));
    if (stats.cpu_reason) options.device = "cpu";
    char *text;
    json_t *facts;
    MR_TRY(mr_model_describe(&text, model, &options, err));
    MR_TRY(cli_take_json(&facts, text, err));
    const char *used = json_string_value(json_object_get(facts, "activation_dtype"));
    if (used && strcmp(used, given->dtype) != 0)
        fprintf(stderr,
                "note: --dtype asks for %s, but this checkpoint runs in %s on this device\n",
                given->dtype, used);
    json_decref(facts);
    return MR_OK;
}
