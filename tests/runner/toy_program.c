#include "toy_program.h"

#include <math.h>
#include <stdio.h>

#include "check.h"

enum { QUERIES = TOY_HEADS * TOY_HEAD_SIZE, KEYS = TOY_KV_HEADS * TOY_HEAD_SIZE, HIDDEN = 75 };

static const mr_view STREAM = {TOY_WIDTH, MR_F32, 0, 0}, QKV = {QUERIES + 2 * KEYS, MR_F32, 1, 0},
                     ATTENDED = {QUERIES, MR_F32, 2, 0}, GATED = {HIDDEN, MR_F32, 1, 0},
                     LOGITS = {TOY_VOCABULARY, MR_F32, 3, 0};

static const mr_weight *add_weight(toy_program *toy, int32_t rows, int32_t columns)
{
    int n = toy->n_weights++;
    snprintf(toy->names[n], sizeof toy->names[n], "w%d", n);
    toy->weights[n] =
        (mr_weight){.name = toy->names[n], .rows = rows, .columns = columns, .code = MR_CODE_BF16};
    toy->arrays[toy->program.n_arrays++] = (mr_weight_array){&toy->weights[n], 1};
    return &toy->weights[n];
}

static mr_op *add_op(toy_program *toy, mr_op_kind kind, const char *name, mr_view input,
                     mr_view output)
{
    mr_op *op = &toy->ops[toy->program.n_ops++];
    *op = (mr_op){.kind = kind, .name = name, .src = {input}, .dst = output};
    mr_value *value = &toy->program.values[output.value];
    value->row_bytes = MR_MAX(value->row_bytes, output.width * sizeof(float));
    return op;
}

static void add_linear(toy_program *toy, const char *name, mr_view input, mr_view output,
                       mr_epilogue epilogue, const int32_t rows[MR_MAX_PARTS])
{
    mr_linear_op linear = {.epilogue = epilogue};
    if (epilogue != MR_EPILOGUE_ADD) linear.norm = (mr_rmsnorm){toy->norm, 1e-5f};
    for (; linear.n_parts < MR_MAX_PARTS && rows[linear.n_parts]; linear.n_parts++)
        linear.parts[linear.n_parts] = add_weight(toy, rows[linear.n_parts], input.width);
    add_op(toy, MR_OP_LINEAR, name, input, output)->linear = linear;
}

static void add_layer(toy_program *toy, int32_t layer)
{
    int32_t window = layer ? TOY_WINDOW : 0;
    toy->program.groups[toy->program.n_groups++] = (mr_cache_group){TOY_PAGE_BYTES, window};
    add_linear(toy, "qkv", STREAM, QKV, MR_EPILOGUE_STORE,
               (int32_t[MR_MAX_PARTS]){QUERIES, KEYS, KEYS});
    mr_op *op = add_op(toy, MR_OP_ATTENTION, "attention", QKV, ATTENDED);
    op->src[1] = op->src[2] = QKV;
    op->src[1].column = QUERIES, op->src[2].column = QUERIES + KEYS;
    op->attention = (mr_attention_op){
        .n_heads = TOY_HEADS,
        .n_kv_heads = TOY_KV_HEADS,
        .head_size = TOY_HEAD_SIZE,
        .rope = {TOY_HEAD_SIZE, toy->frequencies, 1},
        .scale = 0.6f,
        .window = window,
        .cache = {layer, MR_F32, TOY_BLOCK_SIZE, TOY_PAGE_BYTES, .layer_offset = 0}};
    add_linear(toy, "out", ATTENDED, STREAM, MR_EPILOGUE_ADD, (int32_t[MR_MAX_PARTS]){TOY_WIDTH});
    add_linear(toy, "gate_up", STREAM, GATED, MR_EPILOGUE_GLU,
               (int32_t[MR_MAX_PARTS]){HIDDEN, HIDDEN});
    add_linear(toy, "down", GATED, STREAM, MR_EPILOGUE_ADD, (int32_t[MR_MAX_PARTS]){TOY_WIDTH});
}

void build_toy_program(toy_program *toy)
{
    *toy = (toy_program){.program = {.ops = toy->ops,
                                     .arrays = toy->arrays,
                                     .n_values = 4,
                                     .vocabulary = TOY_VOCABULARY,
                                     .block_size = TOY_BLOCK_SIZE}};
    uint64_t seed = 1;
    for (int i = 0; i < TOY_WIDTH; i++) toy->norm[i] = 1 + 0.3f * random_normal(&seed);
    for (int j = 0; j < TOY_HEAD_SIZE / 2; j++) toy->frequencies[j] = powf(0.5f, (float)j);

    const mr_weight *table = add_weight(toy, TOY_VOCABULARY, TOY_WIDTH);
    add_op(toy, MR_OP_EMBED, "embed", (mr_view){0}, STREAM)->embed =
        (mr_embed_op){table, .scale = 1};
    for (int32_t layer = 0; layer < TOY_LAYERS; layer++) add_layer(toy, layer);
    add_op(toy, MR_OP_LINEAR, "head", STREAM, LOGITS)->linear = (mr_linear_op){
        .parts = {table}, .n_parts = 1, .norm = {toy->norm, 1e-5f}, .logit_rows = true};
    int32_t n_ops = toy->program.n_ops;
    toy->program.passes[MR_PASS_BODY] = (mr_pass){0, n_ops - 1, STREAM.value};
    toy->program.passes[MR_PASS_HEAD] = (mr_pass){n_ops - 1, n_ops, LOGITS.value};
    toy->program.values[LOGITS.value].rows = MR_LOGIT_ROWS;
}
