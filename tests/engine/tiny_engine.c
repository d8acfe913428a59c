#include "tiny_engine.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "backend/backend.h"
#include "base/buffer.h"
#include "base/json.h"
#include "base/memory.h"

/* ---- The model ------------------------------------------------------------------------------- */

static json_t *make_attention_config(tiny_layers layers)
{
    // clang-format off
    return json_pack("{s:s, s:s, s:i, s:i, s:i, s:i, s:i, s:i, s:i, s:i, s:i, s:b, s:i, s:i}",
                     "model_type", "qwen3", "torch_dtype", "bfloat16",
                     "vocab_size", TINY_VOCABULARY, "eos_token_id", TINY_END,
                     "hidden_size", 64, "intermediate_size", 96, "num_hidden_layers", 2,
                     "num_attention_heads", 2, "num_key_value_heads", 1, "head_dim", 64,
                     "max_position_embeddings", TINY_CONTEXT,
                     "use_sliding_window", layers != NO_WINDOWS, "sliding_window", TINY_WINDOW,
                     "max_window_layers", layers == SOME_WINDOWS);
    // clang-format on
}

/* RECURRENT has a gated-delta layer on each side of its attention, and an MTP head. */
static json_t *make_config(tiny_layers layers)
{
    if (layers != RECURRENT) return make_attention_config(layers);
    json_t *config = make_attention_config(NO_WINDOWS);
    // clang-format off
    json_object_update_new(config, json_pack("{s:s, s:i, s:i, s:i, s:i, s:i, s:i, s:i}",
        "model_type", "qwen3_5_text", "num_hidden_layers", 3, "full_attention_interval", 2,
        "linear_num_key_heads", 1, "linear_num_value_heads", 2,
        "linear_key_head_dim", 32, "linear_value_head_dim", 32, "mtp_num_hidden_layers", 1));
    // clang-format on
    return config;
}

static json_t *make_tokenizer(void)
{
    json_t *vocabulary = json_pack("{s:i, s:i}", "<end>", TINY_END, "<other>", TINY_OTHER_END);
    for (int token = 0; token < TINY_END; token++)
        json_object_set_new(vocabulary, (char[]){(char)(' ' + token), '\0'}, json_integer(token));
    return json_pack("{s:{s:s, s:o, s:[]}, s:{s:s}}", "model", "type", "BPE", "vocab", vocabulary,
                     "merges", "decoder", "type", "Fuse");
}

mr_model *open_tiny_model(tiny_layers layers)
{
    return open_changed_model(layers, "{}");
}

mr_model *open_changed_model(tiny_layers layers, const char *changes)
{
    json_t *config = make_config(layers);
    assert_int_equal(json_object_update_new(config, json_loads(changes, 0, NULL)), 0);
    char folder[] = P_tmpdir "/millrace-tiny-XXXXXX";
    assert_non_null(mkdtemp(folder));
    struct {
        char *path;
        json_t *content;
    } files[] = {
        {mr_format("%s/config.json", folder), config},
        {mr_format("%s/tokenizer.json", folder), make_tokenizer()},
        {mr_format("%s/generation_config.json", folder),
         json_pack("{s:[i, i]}", "eos_token_id", TINY_END, TINY_OTHER_END)},
    };
    for (size_t i = 0; i < MR_COUNT(files); i++)
        assert_int_equal(json_dump_file(files[i].content, files[i].path, 0), 0);

    mr_model *model;
    const char *bytes;
    size_t length;
    mr_model_options options = {sizeof options, .without_weights = true};
    assert_ok(mr_model_open(&model, folder, &options, &err));
    assert_ok(mr_model_token_bytes(&bytes, &length, model, 0, &err)); /* all is read by now */
    for (size_t i = 0; i < MR_COUNT(files); i++) {
        unlink(files[i].path);
        mr_free(files[i].path);
        json_decref(files[i].content);
    }
    rmdir(folder);
    return model;
}

tiny_engine open_tiny_engine(tiny_layers layers, mr_engine_options options)
{
    tiny_engine tiny = {.model = open_tiny_model(layers)};
    options.size = sizeof options;
    options.random_weights = true;
    options.tuning = MR_TUNING_OFF;
    if (!options.device) options.device = "cpu";
    if (!options.threads) options.threads = 1;
    assert_ok(mr_engine_create(&tiny.engine, tiny.model, &options, &err));
    return tiny;
}

mr_engine_options tested_device(void)
{
    const char *name = getenv("MILLRACE_TEST_DEVICE"), *arch = getenv("MILLRACE_TEST_CUDA_ARCH");
    if (!name || !*name) name = "cuda";
    mr_error why;
    if (strcmp(name, "cpu") != 0 &&
        mr_cuda_find(&(int){0}, &(mr_device_config){0}, &why) != MR_OK) {
        print_message("skipping: %s\n", why.message);
        skip();
    }
    return (mr_engine_options){.device = name,
                               .cuda_arch = arch ? (int32_t)strtol(arch, NULL, 10) : 0};
}

void close_tiny_engine(tiny_engine *tiny)
{
    mr_engine_free(tiny->engine);
    mr_model_free(tiny->model);
}

mr_engine_stats stats_of(const tiny_engine *tiny)
{
    mr_engine_stats stats = {.size = sizeof stats};
    assert_ok(mr_engine_read_stats(&stats, tiny->engine, &err));
    return stats;
}

/* ---- Requests -------------------------------------------------------------------------------- */

tiny_prompt random_prompt(uint64_t seed, size_t length)
{
    tiny_prompt prompt = {.length = length};
    seed *= 0x10001;
    for (size_t i = 0; i < length; i++) prompt.ids[i] = (int32_t)random_below(&seed, TINY_END);
    return prompt;
}

mr_request *submit_prompt(const tiny_engine *tiny, tiny_prompt prompt, mr_request_options options)
{
    mr_request *request;
    options.size = sizeof options;
    assert_ok(mr_engine_submit(&request, tiny->engine, prompt.ids, prompt.length, &options, &err));
    return request;
}

tiny_reply read_reply(mr_request *request)
{
    tiny_reply reply = {0};
    mr_event event = {.size = sizeof event};
    for (size_t length = 0; event.kind != MR_EVENT_END; length += event.length) {
        assert_ok(mr_request_next(&event, request, true, &err));
        assert_true(event.length == strlen(event.text) && length + event.length <= TINY_CONTEXT);
        memcpy(reply.text + length, event.text, event.length);
        if (event.kind == MR_EVENT_END) continue;
        assert_true(reply.n_tokens < TINY_CONTEXT);
        reply.n_scored += event.kind == MR_EVENT_PROMPT;
        reply.logprobs[reply.n_tokens] = event.logprob;
        reply.tokens[reply.n_tokens++] = event.token;
    }
    reply.finish = event.finish;
    reply.cached_tokens = event.cached_tokens;
    mr_request_free(request);
    return reply;
}

tiny_reply generate(const tiny_engine *tiny, tiny_prompt prompt, mr_request_options options)
{
    return read_reply(submit_prompt(tiny, prompt, options));
}

tiny_prompt foretelling_prompt(const tiny_engine *tiny, mr_request_options options)
{
    options.ignore_eos = options.no_speculation = true;
    tiny_prompt prompt = random_prompt(options.seed, options.max_tokens);
    tiny_reply reply = generate(tiny, prompt, options);
    for (int32_t i = 0; i < reply.n_tokens; i++)
        if (i != 10 && i != 25 && i != 41) prompt.ids[i] = reply.tokens[i];
    return prompt;
}

/* ---- Holding the engine still ---------------------------------------------------------------- */

static void wait_at_gate(void *context)
{
    tiny_gate *gate = context;
    if (gate->passed) return;
    gate->passed = true;
    pthread_barrier_wait(&gate->barrier);
    pthread_barrier_wait(&gate->barrier);
}

void close_gate(tiny_gate *gate, const tiny_engine *tiny)
{
    *gate = (tiny_gate){0};
    pthread_barrier_init(&gate->barrier, NULL, 2);
    mr_request_options options = {.prompt_only = true, .on_ready = wait_at_gate, .user = gate};
    gate->request = submit_prompt(tiny, random_prompt(0, 1), options);
    pthread_barrier_wait(&gate->barrier);
}

void open_gate(tiny_gate *gate)
{
    pthread_barrier_wait(&gate->barrier);
    mr_request_free(gate->request);
    pthread_barrier_destroy(&gate->barrier);
}

/* ---- Every way ------------------------------------------------------------------------------- */

enum { BLOCK_SIZE = 8, PAGES_LEFT = 19, MOST_HOGS = 1000 };

static mr_request *submit_rival(const tiny_engine *tiny, int rival, mr_request_options options)
{
    options.seed = rival;
    options.max_tokens = 62;
    options.ignore_eos = options.logprobs = true;
    return submit_prompt(tiny, random_prompt(1 + rival, 17 + 5 * rival), options);
}

static void run_rivals(tiny_reply *replies, const tiny_engine *tiny, mr_request_options options)
{
    mr_request *requests[N_RIVALS];
    tiny_gate gate;
    close_gate(&gate, tiny);
    for (int i = 0; i < N_RIVALS; i++) requests[i] = submit_rival(tiny, i, options);
    open_gate(&gate);
    for (int i = 0; i < N_RIVALS; i++) replies[i] = read_reply(requests[i]);
}

/* Sessions of `each` pages hold all of the cache but what two of the rivals need. */
static void run_under_pressure(tiny_reply *replies, const tiny_engine *tiny, size_t each,
                               mr_request_options options)
{
    mr_session *hogs[MOST_HOGS];
    tiny_prompt text = random_prompt(0, 1 + (each - 1) * BLOCK_SIZE);
    int n_hogs = 0;
    do {
        assert_true(n_hogs < MOST_HOGS);
        assert_ok(mr_session_create(&hogs[n_hogs], tiny->engine, &err));
        assert_ok(mr_session_append(NULL, 0, hogs[n_hogs++], text.ids, text.length, &err));
    } while ((double)each * (n_hogs / stats_of(tiny).cache_use - n_hogs) > PAGES_LEFT + 0.5);
    run_rivals(replies, tiny, options);
    assert_true(stats_of(tiny).preemptions > 0);
    while (n_hogs > 0) mr_session_free(hogs[--n_hogs]);
}

void run_in_every_way(tiny_reply replies[N_WAYS][N_RIVALS], tiny_layers layers,
                      mr_engine_options engine_options, mr_request_options options)
{
    engine_options.max_batch = N_RIVALS;
    engine_options.block_size = BLOCK_SIZE;
    engine_options.prefill_chunk = 20;
    options.group = 1; /* or the clock would decide how they are batched */
    tiny_engine tiny = open_tiny_engine(layers, engine_options);
    for (int i = 0; i < N_RIVALS; i++) {
        replies[ALONE][i] = read_reply(submit_rival(&tiny, i, options));
        replies[FROM_THE_CACHE][i] = read_reply(submit_rival(&tiny, i, options));
        assert_int_equal(replies[ALONE][i].cached_tokens, 0);
        assert_true(replies[FROM_THE_CACHE][i].cached_tokens >= BLOCK_SIZE);
    }
    /* Small sessions would use up the states first, and so only keep the rivals waiting. */
    run_under_pressure(replies[AFTER_PREEMPTION], &tiny, layers == RECURRENT ? 15 : 1, options);
    assert_true(stats_of(&tiny).cache_use == 0);
    close_tiny_engine(&tiny);

    tiny = open_tiny_engine(layers, engine_options);
    run_rivals(replies[IN_A_BATCH], &tiny, options);
    assert_in_range(stats_of(&tiny).steps, engine_options.speculate ? 16 : 62, 80);
    close_tiny_engine(&tiny);
}

void run_constrained(tiny_reply replies[2][N_RIVALS], tiny_layers layers,
                     mr_engine_options engine_options, mr_request_options options)
{
    engine_options.block_size = BLOCK_SIZE;
    tiny_engine tiny = open_tiny_engine(layers, engine_options);
    for (int way = IN_A_BATCH; way >= ALONE; way--) {
        mr_constraint *constraint;
        assert_ok(mr_constraint_from_schema(&constraint, tiny.model,
                                            "{\"type\": \"string\", \"minLength\": 70}", &err));
        options.constraint = constraint;
        if (way == IN_A_BATCH) run_rivals(replies[way], &tiny, options);
        for (int i = 0; way == ALONE && i < N_RIVALS; i++)
            replies[way][i] = read_reply(submit_rival(&tiny, i, options));
        mr_constraint_free(constraint);
    }
    close_tiny_engine(&tiny);
}
