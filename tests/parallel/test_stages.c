/* Stages get layers in proportion to their memory. */
#include "check.h"
#include "executor/stages.h"
#include "model/model.h"

static void divide(int32_t *starts, int32_t vocabulary, int32_t n_stages, const size_t *memory)
{
    json_t *config = json_pack("{ss si si si si si}", "model_type", "llama", "hidden_size", 64,
                               "intermediate_size", 256, "num_hidden_layers", 30,
                               "num_attention_heads", 2, "vocab_size", vocabulary);
    const mr_program_options options = {.random_weights = true, .sizes_only = true};
    mr_model *model;
    mr_program *whole;
    assert_ok(mr_model_from_config(&model, config, &err));
    assert_ok(mr_program_build(&whole, model, &options, &err));
    assert_ok(mr_divide_layers(
        starts, whole, &(mr_engine_options){.pipeline_parallel_size = n_stages}, memory, &err));
    mr_program_free(whole);
    mr_model_free(model);
    json_decref(config);
}

static void a_larger_card_gets_more_layers(void **state)
{
    (void)state;
    int32_t starts[3];
    divide(starts, 16, 2, (size_t[]){(size_t)24 << 30, (size_t)12 << 30});
    assert_memory_equal(starts, ((int32_t[]){0, 20, 30}), sizeof starts);
    divide(starts, 16, 2, (size_t[]){1, (size_t)12 << 30});
    assert_memory_equal(starts, ((int32_t[]){0, 1, 30}), sizeof starts);
}

/* Each of the two is as large as three layers. */
static void the_embedding_and_the_head_take_the_place_of_layers(void **state)
{
    (void)state;
    int32_t starts[4];
    divide(starts, 3072, 3, NULL);
    assert_memory_equal(starts, ((int32_t[]){0, 9, 21, 30}), sizeof starts);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(a_larger_card_gets_more_layers),
        cmocka_unit_test(the_embedding_and_the_head_take_the_place_of_layers),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
