/* The self-test: runs small random models on a device, and compares their logits with the CPU's. */
#include <math.h>

#include "base/error.h"
#include "base/json.h"
#include "base/memory.h"
#include "engine/engine.h"
#include "model/options.h"

/* The device takes the tokens in these steps, which reach the GEMM kernels for prefill, for a batch
 * and for decode, at a context that is long enough for split-KV. The CPU takes them in one. */
static const int32_t STEPS[] = {300, 48, 16, 7, 2, 1, 1, 1};
enum { TOKENS = 376, CONTEXT = 512, VOCABULARY = 512 };

/* Bounds on the relative error of any row of logits. Each is a few times the figure beside it,
 * which is what the CPU back end loses when it rounds values to a GPU's types. Unrelated logits
 * give 1.4. */
#define TOLERANCE_F16 0.01  /* 0.0015 */
#define TOLERANCE_BF16 0.05 /* 0.015 */
#define TOLERANCE_DELTA 0.2 /* 0.057: the RMSNorm of a head's small output magnifies its error */
#define TOLERANCE_FP8 0.3   /* 0.14: with FP8 arithmetic, each GEMM's input is E4M3 */

#define QUOTE(...) #__VA_ARGS__

// clang-format off
static const char BASE_CONFIG[] = QUOTE({
    "model_type": "qwen3", "dtype": "bfloat16", "num_hidden_layers": 2,
    "hidden_size": 256, "intermediate_size": 512,
    "num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 128});

typedef struct test_case {
    const char *name;
    const char *changes; /* to BASE_CONFIG */
    mr_quantize quantize;
    double tolerance;
} test_case;

static const test_case CASES[] = {
    {"bf16", "{}", MR_QUANTIZE_NONE, TOLERANCE_BF16},
    {"f16, sliding window",
     QUOTE({"model_type": "mistral", "dtype": "float16", "head_dim": 64, "sliding_window": 100}),
     MR_QUANTIZE_NONE, TOLERANCE_F16},
    {"int4", "{}", MR_QUANTIZE_INT4, TOLERANCE_BF16},
    {"nvfp4", "{}", MR_QUANTIZE_NVFP4, TOLERANCE_BF16},
    {"fp8", "{}", MR_QUANTIZE_FP8, TOLERANCE_FP8},
    /* Each token takes every expert, since rounding could tip a choice between two. */
    {"MoE",
     QUOTE({"model_type": "qwen3_moe", "num_experts": 4, "num_experts_per_tok": 4,
            "moe_intermediate_size": 128}),
     MR_QUANTIZE_NONE, TOLERANCE_BF16},
    {"gated delta",
     QUOTE({"model_type": "qwen3_5_text", "full_attention_interval": 2,
            "linear_num_key_heads": 1, "linear_num_value_heads": 2,
            "linear_key_head_dim": 128, "linear_value_head_dim": 128}),
     MR_QUANTIZE_NONE, TOLERANCE_DELTA},
};
// clang-format on

typedef struct comparison {
    int32_t tokens[TOKENS];
    float expected[TOKENS][VOCABULARY], found[TOKENS][VOCABULARY];
    mr_token_value sampled; /* after the last token, greedily, with its logprob */
    mr_error fallback;
} comparison;

/* ---- Running --------------------------------------------------------------------------------- */

static mr_status make_model(mr_model **out, const test_case *test, mr_error *err)
{
    json_t *config = json_loads(BASE_CONFIG, 0, NULL);
    json_t *sizes =
        json_pack("{s:i, s:i}", "vocab_size", VOCABULARY, "max_position_embeddings", CONTEXT);
    int failed = json_object_update_new(config, sizes);
    failed |= json_object_update_new(config, json_loads(test->changes, 0, NULL));
    mr_status status = failed ? mr_fail_memory(err) : mr_model_from_config(out, config, err);
    json_decref(config);
    return status;
}

static mr_status compute_logits(float *logits, mr_engine *engine, const int32_t *tokens,
                                const int32_t *steps, mr_error *err)
{
    mr_session *session;
    mr_status status = mr_session_create(&session, engine, err);
    for (size_t done = 0; status == MR_OK && done < TOKENS; done += *steps++)
        status = mr_session_append(logits + done * VOCABULARY, *steps, session, tokens + done,
                                   *steps, err);
    mr_session_free(session);
    return status;
}

static mr_status sample(comparison *c, mr_engine *engine, mr_error *err)
{
    mr_request *request;
    mr_request_options options = {sizeof options, .max_tokens = 1, .ids_only = true,
                                  .logprobs = true};
    MR_TRY(mr_engine_submit(&request, engine, c->tokens, TOKENS, &options, err));
    mr_event event = {.size = sizeof event};
    mr_status status = mr_request_next(&event, request, true, err);
    c->sampled = (mr_token_value){event.token, event.logprob};
    mr_request_free(request);
    return status;
}

static mr_status run_on_device(comparison *c, mr_model *model, const mr_engine_options *options,
                               mr_error *err)
{
    mr_engine *engine;
    MR_TRY(mr_engine_create(&engine, model, options, err));
    c->fallback = engine->executor->fallback;
    mr_status status = engine->executor->no_gpu.status == MR_OK
                           ? compute_logits(c->found[0], engine, c->tokens, STEPS, err)
                           : mr_fail_again(err, &engine->executor->no_gpu);
    if (status == MR_OK) status = sample(c, engine, err);
    mr_engine_free(engine);
    return status;
}

static mr_status run_on_cpu(comparison *c, mr_model *model, mr_engine_options options,
                            mr_error *err)
{
    mr_engine *engine;
    options.device = "cpu";
    MR_TRY(mr_engine_create(&engine, model, &options, err));
    mr_status status = compute_logits(c->expected[0], engine, c->tokens, &(int32_t){TOKENS}, err);
    mr_engine_free(engine);
    return status;
}

/* ---- Comparing ------------------------------------------------------------------------------- */

static double squared_length(const float *row)
{
    double sum = 0;
    for (int i = 0; i < VOCABULARY; i++) sum += (double)row[i] * row[i];
    return sum;
}

static double row_error(const float *found, const float *expected)
{
    float difference[VOCABULARY];
    for (int i = 0; i < VOCABULARY; i++) difference[i] = found[i] - expected[i];
    return sqrt(squared_length(difference) / squared_length(expected));
}

/* How far the sampled token is from the likeliest, plus how far off its logprob is. Single logits
 * stray some four times as far as a row does on average, so that is the unit. */
static double sampling_error(mr_token_value sampled, const float *expected)
{
    if (sampled.token < 0 || sampled.token >= VOCABULARY) return INFINITY;
    double largest = -INFINITY, mass = 0, own = expected[sampled.token];
    for (int i = 0; i < VOCABULARY; i++) {
        largest = fmax(largest, expected[i]);
        mass += exp((double)expected[i]);
    }
    double error = largest - own + fabs(sampled.value - (own - log(mass)));
    return error / (4 * sqrt(squared_length(expected) / VOCABULARY));
}

/* Fails with MR_ERR_NUMERIC if the worst error is beyond the tolerance or is not a number. */
static mr_status judge(double *worst, const comparison *c, double tolerance, mr_error *err)
{
    int worst_row = 0;
    *worst = 0;
    for (int row = 0; row <= TOKENS && !isnan(*worst); row++) {
        double error = row < TOKENS ? row_error(c->found[row], c->expected[row])
                                    : sampling_error(c->sampled, c->expected[TOKENS - 1]);
        if (!(error <= *worst)) *worst = error, worst_row = row;
    }
    if (*worst <= tolerance) return MR_OK;
    if (worst_row == TOKENS)
        return mr_fail(err, MR_ERR_NUMERIC, "the sampled token or its logprob is not the CPU's");
    return mr_fail(err, MR_ERR_NUMERIC, "the logits differ from the CPU's, most at position %d",
                   worst_row);
}

/* ---- All the cases --------------------------------------------------------------------------- */

/* Runs a case and adds its result. A failure on the device fails only that case, unless it is a
 * lack of memory. */
static mr_status add_case(json_t *results, bool *passed, comparison *c, mr_model *model,
                          const test_case *test, mr_engine_options options, mr_error *err)
{
    options.quantize = test->quantize;
    MR_TRY(run_on_cpu(c, model, options, err));
    double error = NAN;
    mr_error problem;
    c->fallback.status = MR_OK;
    mr_status status = run_on_device(c, model, &options, &problem);
    if (status == MR_ERR_MEMORY) return mr_fail_again(err, &problem);
    if (status == MR_OK) status = judge(&error, c, test->tolerance, &problem);
    *passed &= status == MR_OK;

    // clang-format off
    json_t *result = json_pack("{s:s, s:b, s:o, s:f, s:s?, s:s?}",
        "name", test->name, "passed", status == MR_OK,
        "error", isfinite(error) ? json_real(error) : json_null(), "tolerance", test->tolerance,
        "problem", status ? problem.message : NULL,
        "kernel_fallback", c->fallback.status ? c->fallback.message : NULL);
    // clang-format on
    return json_array_append_new(results, result) ? mr_fail_memory(err) : MR_OK;
}

static mr_status run_cases(json_t *results, bool *passed, const mr_engine_options *given,
                           mr_error *err)
{
    const mr_engine_options options = {
        .size = sizeof options,
        .device = given->device,
        .threads = given->threads,
        .cuda_arch = given->cuda_arch,
        .attention = given->attention,
        .attention_partition = given->attention_partition,
        .attention_threshold = given->attention_threshold,
        .cache_dir = given->cache_dir,
        .max_batch = 1,
        .tuning = MR_TUNING_OFF,
        .random_weights = true,
        .no_prefix_cache = true,
    };
    comparison *c = mr_alloc(1, sizeof *c);
    if (!c) return mr_fail_memory(err);
    for (int i = 0; i < TOKENS; i++) c->tokens[i] = (int32_t)(mr_mix(i) % VOCABULARY);

    mr_status status = MR_OK;
    for (size_t i = 0; i < MR_COUNT(CASES) && status == MR_OK; i++) {
        mr_model *model = NULL;
        status = make_model(&model, &CASES[i], err);
        if (status == MR_OK) status = add_case(results, passed, c, model, &CASES[i], options, err);
        mr_model_free(model);
    }
    mr_free(c);
    return status;
}

mr_status mr_system_self_test(char **json, const mr_engine_options *options, mr_error *err)
{
    *json = NULL;
    mr_engine_options ours;
    MR_TRY(mr_read_engine_options(&ours, options, err));
    mr_device_config config = mr_device_config_from(&ours);
    mr_device *device; /* while it is open, the engines share its context */
    MR_TRY(mr_device_open(&device, &config, err));

    bool passed = true;
    json_t *results = json_array();
    mr_status status =
        device->no_gpu.status == MR_OK
            ? run_cases(results, &passed, &ours, err)
            : mr_fail(err, MR_ERR_DEVICE, "there is no GPU to test: %s", device->no_gpu.message);
    if (status == MR_OK)
        status = mr_json_finish(json,
                                json_pack("{s:s, s:b, s:O}", "device", device->name, "passed",
                                          passed, "cases", results),
                                err);
    json_decref(results);
    device->backend->close(device);
    return status;
}
