/* Prints what a config comes to, where the command line does not show it: the first layer's RoPE,
 * the cache's layout, the end tokens and the default sampling. Usage: model_facts FOLDER|GGUF_FILE
 */
#include <stdio.h>

#include "base/file.h"
#include "model/model.h"

static void print_program(const mr_program *program)
{
    const mr_rope *rope = NULL;
    printf("\"layers\": [");
    for (const mr_op *op = program->ops; op < program->ops + program->n_ops; op++) {
        if (op->kind != MR_OP_ATTENTION) continue;
        const mr_attention_op *layer = &op->attention;
        printf("%s[%d, %d, %zu, %zu]", rope ? ", " : "", layer->cache.pool, layer->window,
               layer->cache.layer_offset, layer->cache.page_bytes);
        if (!rope) rope = &layer->rope;
    }
    printf("], \"gain\": %.9g, \"frequencies\": [", rope ? rope->gain : 0);
    for (int32_t j = 0; rope && j < rope->width / 2; j++)
        printf("%s%.9g", j ? ", " : "", rope->frequencies[j]);
    printf("]");
}

static void print_generation(const mr_model *model, const mr_model_facts *facts)
{
    mr_request_options own = {.size = sizeof own};
    mr_model_default_sampling(&own, model);
    printf("\"sampling\": [%g, %d, %g, %g, %g], ", own.temperature, own.top_k, own.top_p, own.min_p,
           own.repetition_penalty);
    printf("\"max_tokens\": %d, \"stop\": [", own.max_tokens);
    for (size_t i = 0; i < own.n_stop; i++) printf("%s\"%s\"", i ? ", " : "", own.stop[i]);
    printf("], \"banned\": [");
    for (size_t i = 0; i < own.n_logit_bias; i++)
        printf("%s%d", i ? ", " : "", own.logit_bias[i].token);
    printf("], \"end_tokens\": [");
    for (int32_t i = 0; i < facts->n_end_tokens; i++)
        printf("%s%d", i ? ", " : "", facts->end_tokens[i]);
    printf("]");
}

int main(int argc, char **argv)
{
    mr_error err;
    mr_model *model = NULL;
    mr_program *program = NULL;
    mr_model_facts facts;
    bool random = argc != 2 || !mr_is_file(argv[1]); /* a GGUF file runs only its own weights */
    const mr_model_options opening = {.size = sizeof opening, .without_weights = random};
    const mr_program_options building = {.for_gpu = random, .random_weights = random};
    mr_status status = mr_model_open(&model, argc == 2 ? argv[1] : "", &opening, &err);
    if (status == MR_OK) status = mr_model_read_facts(&facts, model, &err);
    if (status == MR_OK) status = mr_program_build(&program, model, &building, &err);
    if (status == MR_OK) {
        printf("{");
        print_program(program);
        printf(", ");
        print_generation(model, &facts);
        printf("}\n");
    } else {
        fprintf(stderr, "%s\n", err.message);
    }
    mr_program_free(program);
    mr_model_free(model);
    return status != MR_OK;
}
