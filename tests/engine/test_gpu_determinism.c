/* With `deterministic`, logits have the same bits under any load. The model is wide enough for its
 * GEMMs to be split, and the text long enough for several tiles of keys. */
#include <string.h>

#include "base/memory.h"
#include "base/numbers.h"
#include "tiny_engine.h"

enum { TEXT = 450, MIXES = 50, MOST_RIVALS = 70, REPLY = 12 };

#define WIDE                                                                                       \
    "\"hidden_size\": 1024, \"intermediate_size\": 2624, \"num_attention_heads\": 8, "             \
    "\"num_key_value_heads\": 2, \"head_dim\": 128, \"max_position_embeddings\": 512, "            \
    "\"sliding_window\": 150"
#define DENSE "{" WIDE "}"
#define EXPERTS                                                                                    \
    "{" WIDE ", \"model_type\": \"qwen3_moe\", \"num_experts\": 12, \"num_experts_per_tok\": 3, "  \
    "\"moe_intermediate_size\": 256}"

#define HYBRID                                                                                     \
    "{" WIDE ", \"model_type\": \"qwen3_5_text\", \"full_attention_interval\": 2, "                \
    "\"linear_num_key_heads\": 2, \"linear_num_value_heads\": 4, \"mtp_num_hidden_layers\": 1}"

typedef struct subject {
    tiny_engine tiny;
    int32_t text[TEXT];
    float expected[TEXT][TINY_VOCABULARY];
    tiny_reply reply; /* to the text */
} subject;

static void start_engine(subject *s, mr_engine_options options)
{
    mr_engine_options device = tested_device();
    options.size = sizeof options;
    options.device = device.device, options.cuda_arch = device.cuda_arch;
    options.random_weights = true;
    options.max_batch = MOST_RIVALS + 2;
    mr_engine_free(s->tiny.engine);
    assert_ok(mr_engine_create(&s->tiny.engine, s->tiny.model, &options, &err));
}

static tiny_reply answer(const subject *s)
{
    mr_request_options options = {sizeof options, .max_tokens = REPLY, .temperature = 1,
                                  .ignore_eos = true, .logprobs = true};
    mr_request *request;
    assert_ok(mr_engine_submit(&request, s->tiny.engine, s->text, TEXT, &options, &err));
    return read_reply(request);
}

/* What is expected comes from an idle engine, in one piece. */
static subject *open_subject(const char *shape, mr_engine_options options)
{
    tested_device();
    subject *s = mr_alloc(1, sizeof *s);
    assert_non_null(s);
    s->tiny.model = open_changed_model(SOME_WINDOWS, shape);
    options.prefill_chunk = 512;
    start_engine(s, options);
    uint64_t seed = 1;
    for (int i = 0; i < TEXT; i++) s->text[i] = (int32_t)random_below(&seed, TINY_END);
    mr_session *session;
    assert_ok(mr_session_create(&session, s->tiny.engine, &err));
    assert_ok(mr_session_append(s->expected[0], TEXT, session, s->text, TEXT, &err));
    mr_session_free(session);
    assert_memory_not_equal(s->expected[0], s->expected[1], sizeof s->expected[0]);
    s->reply = answer(s);
    assert_int_equal(s->reply.cached_tokens, 0);
    return s;
}

static void close_subject(subject *s)
{
    close_tiny_engine(&s->tiny);
    mr_free(s);
}

/* Goes through the text in pieces of every size, and counts the rows of logits that differ. */
static int count_changed_rows(const subject *s, uint64_t *seed)
{
    static float rows[TEXT][TINY_VOCABULARY];
    mr_session *session;
    assert_ok(mr_session_create(&session, s->tiny.engine, &err));
    int changed = 0;
    for (int32_t done = 0, count; done < TEXT; done += count) {
        count = 1 + (int32_t)random_below(seed, 1 << random_below(seed, 9));
        count = MR_MIN(count, TEXT - done);
        int32_t n_rows = 1 + (int32_t)random_below(seed, count);
        assert_ok(mr_session_append(rows[0], n_rows, session, s->text + done, count, &err));
        for (int32_t i = 0; i < n_rows; i++)
            changed +=
                !mr_same_bytes(rows[i], s->expected[done + count - n_rows + i], sizeof *rows);
    }
    mr_session_free(session);
    return changed;
}

static void check_mix(const subject *s, uint64_t mix)
{
    uint64_t seed = mix;
    mr_request *rivals[MOST_RIVALS];
    uint32_t n_rivals = random_below(&seed, mix % 2 ? MOST_RIVALS + 1 : 9);
    for (uint32_t i = 0; i < n_rivals; i++) {
        mr_request_options options = {.max_tokens = 1 + (int32_t)random_below(&seed, 60),
                                      .ignore_eos = true};
        tiny_prompt prompt = random_prompt(100 * mix + i, 1 + random_below(&seed, TINY_CONTEXT));
        rivals[i] = submit_prompt(&s->tiny, prompt, options);
    }
    int changed = count_changed_rows(s, &seed);
    tiny_reply reply = answer(s);
    for (uint32_t i = 0; i < n_rivals; i++) mr_request_free(rivals[i]);
    if (changed) fail_msg("%d rows of logits changed in mix %d", changed, (int)mix);
    assert_memory_equal(reply.tokens, s->reply.tokens, sizeof reply.tokens);
    assert_memory_equal(reply.logprobs, s->reply.logprobs, sizeof reply.logprobs);
}

/* Half of the mixes run on a second engine, with other settings. */
static void check_mixes(const char *shape, mr_engine_options options, mr_tuning later_tuning)
{
    options.deterministic = true;
    options.tuning = MR_TUNING_OFF;
    subject *s = open_subject(shape, options);
    for (int mix = 0; mix < MIXES; mix++) {
        if (mix == MIXES / 2) {
            assert_true(stats_of(&s->tiny).cached_tokens >= TEXT);
            options.prefill_chunk = 100;
            options.speculate = strstr(shape, "mtp_") ? MR_SPECULATE_MTP : MR_SPECULATE_NGRAM;
            options.fixed_drafts = true;
            options.tuning = later_tuning;
            start_engine(s, options);
        }
        check_mix(s, mix);
    }
    close_subject(s);
}

static void bf16_keeps_its_bits_even_when_tuned(void **state)
{
    (void)state;
    check_mixes(DENSE, (mr_engine_options){0}, MR_TUNING_FULL);
}

static void quantised_weights_activations_and_cache_keep_their_bits(void **state)
{
    (void)state;
    check_mixes(DENSE, (mr_engine_options){.quantize = MR_QUANTIZE_FP8, .kv_dtype = MR_KV_FP8},
                MR_TUNING_OFF);
}

static void experts_of_four_bits_keep_their_bits(void **state)
{
    (void)state;
    check_mixes(EXPERTS, (mr_engine_options){.quantize = MR_QUANTIZE_INT4}, MR_TUNING_OFF);
}

static void a_hybrid_and_its_mtp_head_keep_their_bits(void **state)
{
    (void)state;
    check_mixes(HYBRID, (mr_engine_options){0}, MR_TUNING_OFF);
}

static void without_the_option_bits_do_change(void **state)
{
    (void)state;
    if (strcmp(tested_device().device, "cpu") == 0) skip();
    subject *s = open_subject(DENSE, (mr_engine_options){.tuning = MR_TUNING_OFF});
    assert_true(count_changed_rows(s, &(uint64_t){1}) > 0);
    close_subject(s);
}

static void what_cannot_be_deterministic_is_refused(void **state)
{
    (void)state;
    mr_engine_options options = {sizeof options, "cpu", .random_weights = true,
                                 .deterministic = true};
    mr_engine *engine;
    mr_model *dense = open_tiny_model(NO_WINDOWS);
    options.attention = MR_ATTENTION_SPLIT, options.attention_partition = 64;
    assert_fails(mr_engine_create(&engine, dense, &options, &err), MR_ERR_ARGUMENT, "--attention");
    mr_model_free(dense);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(bf16_keeps_its_bits_even_when_tuned),
        cmocka_unit_test(quantised_weights_activations_and_cache_keep_their_bits),
        cmocka_unit_test(experts_of_four_bits_keep_their_bits),
        cmocka_unit_test(a_hybrid_and_its_mtp_head_keep_their_bits),
        cmocka_unit_test(without_the_option_bits_do_change),
        cmocka_unit_test(what_cannot_be_deterministic_is_refused),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
