/* The CPU's operators, the reference for all others, against operator.h's definitions in double.
 * Whole models check them against transformers; here are the options that those do not reach. */
#include "backend/cpu/cpu.h"
#include "backend/cpu/quantize.h"
#include "base/memory.h"
#include "check.h"

static void run_once(const mr_op *op, const mr_operands *operands, const mr_batch *batch)
{
    mr_device *cpu;
    mr_prepared *prepared;
    mr_limits limits = {batch->n_tokens, 1, batch->n_tokens, 1024};
    assert_ok(mr_cpu_open(&cpu, &(mr_device_config){.threads = 2}, &err));
    assert_ok(cpu->backend->prepare(&prepared, cpu, op, &limits, &err));
    assert_ok(cpu->backend->run(cpu, prepared, operands, batch, &err));
    cpu->backend->free_prepared(cpu, prepared);
    cpu->backend->close(cpu);
}

static float rounded(double value, mr_float_type type)
{
    float single = (float)value, code;
    mr_narrow(&code, type, &single, 1);
    return mr_float_at(&code, type, 0);
}

static void fill(void *array, mr_float_type type, size_t count, uint64_t seed)
{
    for (size_t i = 0; i < count; i++)
        mr_narrow((char *)array + i * mr_float_size(type), type, &(float){random_normal(&seed)}, 1);
}

/* ---- Quantisers ------------------------------------------------------------------------------ */

static void quantisers_give_known_values(void **state)
{
    (void)state;
    static const struct {
        mr_input_format format;
        float x[4], scale;
        uint8_t codes[4];
        float used[4];
    } CASES[] = {
        // clang-format off
        {{MR_INPUT_E4M3_STATIC, .scale = 2}, {2, -34, 38, 1e4f}, 2, {0x38, 0xD8, 0x5A, 0x7E}, {2, -32, 40, 896}},
        {{MR_INPUT_E4M3_TOKEN, .bound = 0}, {-224, 0.5f, 0, 9.5f}, 0.5f, {0xFE, 0x38, 0, 0x5A}, {-224, 0.5f, 0, 10}},
        {{MR_INPUT_E4M3_TOKEN, .bound = 112}, {-224, 0.5f, 0, 1}, 0.25f, {0xFE, 0x40, 0, 0x48}, {-112, 0.5f, 0, 1}},
        {{MR_INPUT_E4M3_TOKEN, .bound = 0}, {0}, 1 / (448.0f * 512), {0}, {0}},
        {{MR_INPUT_E4M3_GROUP, .bound = 0}, {0}, 1e-4f / 448, {0}, {0}},
        {{MR_INPUT_E4M3_GROUP, .power_of_two = true}, {449, 2}, 2, {0x76, 0x38}, {448, 2}},
        {{MR_INPUT_E4M3_GROUP, .power_of_two = true}, {448, 2}, 1, {0x7E, 0x40}, {448, 2}},
        {{MR_INPUT_INT8_STATIC, .scale = 2, .zero = 100}, {5, 7, 99, -999}, 2, {102, 104, 127, 0x80}, {4, 8, 54, -456}},
        {{MR_INPUT_INT8_TOKEN, .zero = 0}, {-254, 1, 3, 0}, 2, {0x81, 0, 2, 0}, {-254, 0, 4, 0}},
        {{MR_INPUT_INT8_TOKEN, .zero = 0}, {0}, 0, {0}, {0}},
        {{MR_INPUT_NVFP4, .scale = 0.5f}, {51, -20, 3, 40}, 8, {0xC7, 0x61}, {48, -16, 4, 32}},
        {{MR_INPUT_NVFP4, .scale = 1}, {1e-4f, -1e-4f}, 0, {0}, {0}},
        // clang-format on
    };
    for (size_t i = 0; i < MR_COUNT(CASES); i++) {
        uint8_t codes[4] = {0};
        float scale, x[4];
        mr_quantize_input(codes, &scale, CASES[i].x, 4, &CASES[i].format);
        assert_true(scale == CASES[i].scale);
        assert_memory_equal(codes, CASES[i].codes, sizeof codes);
        mr_round_input(memcpy(x, CASES[i].x, sizeof x), 4, &CASES[i].format);
        assert_memory_equal(x, CASES[i].used, sizeof x);
    }
}

static void each_group_has_its_own_scale(void **state)
{
    (void)state;
    float x[130] = {[127] = 448, [128] = 896}, scales[9];
    uint8_t codes[130];
    mr_quantize_input(codes, scales, x, 130, &(mr_input_format){.scheme = MR_INPUT_E4M3_GROUP});
    assert_true(scales[0] == 1 && scales[1] == 2);
    mr_quantize_input(codes, scales, x, 130, &(mr_input_format){MR_INPUT_NVFP4, .scale = 1});
    assert_true(scales[6] == 0 && scales[7] == 72 && scales[8] == 144);
}

/* ---- Linear ---------------------------------------------------------------------------------- */

enum { TOKENS = 51, COLUMNS = 150, ROWS = 53 };

static double dot_with_row(const float *x, const mr_weight *weight, int32_t row)
{
    float values[COLUMNS], used[COLUMNS];
    mr_weight_read_row(values, weight, row);
    mr_round_input(memcpy(used, x, sizeof used), COLUMNS, &weight->input);
    double sum = 0;
    for (int32_t c = 0; c < COLUMNS; c++) sum += (double)values[c] * used[c];
    return sum;
}

static void parts_differ_in_format_order_and_scheme(void **state)
{
    (void)state;
    static uint16_t input[TOKENS][COLUMNS];
    static uint8_t codes[ROWS][COLUMNS];
    static float scales[ROWS][5], bias[2 * ROWS], ours[TOKENS][ROWS], expected[TOKENS][ROWS];
    int32_t order[COLUMNS], rows[TOKENS];
    fill(input, MR_BF16, (size_t)TOKENS * COLUMNS, 1);
    fill(codes, MR_E4M3, sizeof codes, 2);
    fill(scales, MR_F32, (size_t)ROWS * 5, 3);
    fill(bias, MR_F32, MR_COUNT(bias), 4);
    for (int32_t c = 0; c < COLUMNS; c++) order[c] = c * 77 % COLUMNS;
    for (int32_t t = 0; t < TOKENS; t++) rows[t] = TOKENS - 1 - t;

    mr_weight gate = {
        .rows = ROWS, .columns = COLUMNS, .code = MR_CODE_E4M3, .elements.data = codes};
    mr_weight up = gate;
    gate.input.scheme = MR_INPUT_INT8_TOKEN;
    up.code = MR_CODE_UINT4, up.zero = 8, up.permutation = order;
    up.group_rows = 1, up.group_columns = 32, up.scales.data = scales;
    up.input.scheme = MR_INPUT_E4M3_GROUP;
    mr_op op = {MR_OP_LINEAR,
                "gate_up",
                MR_BF16,
                {{COLUMNS, MR_BF16, 0, 0}},
                {ROWS, MR_F32, 0, 0},
                .linear = {{&gate, &up},
                           2,
                           bias,
                           .logit_rows = true,
                           .quantize_input = true,
                           .epilogue = MR_EPILOGUE_GLU,
                           .glu = MR_GLU_GELU_TANH}};
    run_once(&op, &(mr_operands){.src = {input}, .dst = ours},
             &(mr_batch){.n_tokens = TOKENS, .n_logit_rows = TOKENS, .logit_rows = rows});

    for (int32_t t = 0; t < TOKENS; t++) {
        float x[COLUMNS];
        mr_widen(x, input[rows[t]], MR_BF16, COLUMNS);
        for (int32_t r = 0; r < ROWS; r++) {
            double g = dot_with_row(x, &gate, r) + bias[r];
            double gelu = g / 2 * (1 + tanh(sqrt(2 / M_PI) * (g + 0.044715 * g * g * g)));
            expected[t][r] = gelu * (dot_with_row(x, &up, r) + bias[ROWS + r]);
        }
    }
    assert_true(relative_error(*ours, *expected, (size_t)TOKENS * ROWS) < 1e-6);
}

/* ---- Experts and merges ---------------------------------------------------------------------- */

static void define_norm(float *y, const float *x, const mr_rmsnorm *norm)
{
    double squares = 0;
    for (int c = 0; c < COLUMNS; c++) squares += (double)x[c] * x[c];
    for (int c = 0; c < COLUMNS; c++)
        y[c] = x[c] / sqrt(squares / COLUMNS + norm->epsilon) * norm->weight[c];
}

/* More tokens than the CPU takes at a time. The experts are square. */
enum { ROUTED = 5, TOP_K = 3, EXPERTS = ROUTED + 1, MANY_TOKENS = 520 };

static void add_expert(float *y, const float *x, const mr_moe_op *op, size_t e, double weight)
{
    float h[COLUMNS];
    const float *bias = op->gate_up_bias + e * 2 * COLUMNS;
    for (int r = 0; r < COLUMNS; r++) {
        double g = fmin(dot_with_row(x, &op->gates[e], r) + bias[r], 7);
        double u = fmax(fmin(dot_with_row(x, &op->ups[e], r) + bias[COLUMNS + r], 7), -7);
        h[r] = g / (1 + exp(-1.702 * g)) * (u + 1);
    }
    for (int r = 0; r < COLUMNS; r++)
        y[r] += weight * (dot_with_row(h, &op->downs[e], r) + op->down_bias[e * COLUMNS + r]);
}

static void define_experts(float *y, const float *input, const mr_linear_op *router,
                           const mr_moe_op *op)
{
    float for_router[COLUMNS], x[COLUMNS];
    define_norm(for_router, input, &router->norm);
    define_norm(x, input, &op->norm);
    double p[ROUTED], total = 0;
    bool chosen[ROUTED];
    for (int e = 0; e < ROUTED; e++)
        p[e] = exp(dot_with_row(for_router, router->parts[0], e) + router->bias[e]);
    for (int e = 0; e < ROUTED; e++) {
        int rank = 0;
        for (int other = 0; other < ROUTED; other++)
            rank += p[other] > p[e] || (p[other] == p[e] && other < e);
        chosen[e] = rank < TOP_K;
        if (chosen[e] || !op->routing.renormalize) total += p[e];
    }
    for (int c = 0; c < COLUMNS; c++) y[c] = op->epilogue == MR_EPILOGUE_ADD ? input[c] : 0;
    for (int e = 0; e < ROUTED; e++)
        if (chosen[e]) add_expert(y, x, op, e, p[e] / total * op->factors[e]);
    add_expert(y, x, op, ROUTED, 1 / (1 + exp(-dot_with_row(for_router, router->parts[1], 0))));
}

static mr_weight f32_weight(const float *elements, int32_t rows)
{
    return (mr_weight){.rows = rows, .columns = COLUMNS, .elements.data = elements};
}

/* In place. */
static void route_and_run(const mr_op *routing, const mr_op *op, void *x, int32_t n_tokens)
{
    static float logits[MANY_TOKENS][EXPERTS];
    const mr_batch batch = {.n_tokens = n_tokens};
    run_once(routing, &(mr_operands){.src = {x}, .dst = logits}, &batch);
    run_once(op, &(mr_operands){.src = {x, logits}, .dst = x}, &batch);
}

static void check_experts(bool renormalize, mr_epilogue epilogue)
{
    static float elements[3][EXPERTS][COLUMNS * COLUMNS], routers[EXPERTS][COLUMNS];
    static float input[MANY_TOKENS][COLUMNS], ours[MANY_TOKENS][COLUMNS];
    static float biases[3][EXPERTS * COLUMNS], norms[2][COLUMNS];
    const float router_bias[EXPERTS] = {0.3f, -1, 0.5f, -1, 0}, factors[ROUTED] = {1, 2, 3, 4, 5};
    fill(elements, MR_F32, sizeof elements / sizeof(float), 1);
    fill(routers, MR_F32, sizeof routers / sizeof(float), 2);
    fill(input, MR_F32, sizeof input / sizeof(float), 3);
    fill(biases, MR_F32, sizeof biases / sizeof(float), 4);
    fill(norms, MR_F32, sizeof norms / sizeof(float), 5);
    for (int c = 0; c < COLUMNS; c++) norms[0][c] /= 12;
    memcpy(routers[3], routers[1], sizeof *routers); /* these two always tie */

    mr_weight weights[3][EXPERTS];
    for (int i = 0; i < 3 * EXPERTS; i++)
        weights[i % 3][i / 3] = f32_weight(elements[i % 3][i / 3], COLUMNS);
    mr_weight router = f32_weight(*routers, ROUTED), shared = f32_weight(routers[ROUTED], 1);
    const mr_view x = {COLUMNS, .type = MR_F32}, logits = {EXPERTS, .type = MR_F32};
    mr_op routing = {
        MR_OP_LINEAR, "router",
        MR_F32,       {x},
        logits,       .linear = {{&router, &shared}, 2, router_bias, .norm = {norms[0], 0.1f}}};
    mr_op op = {MR_OP_MOE,
                "experts",
                MR_F32,
                {x, logits},
                x,
                .moe = {ROUTED,
                        TOP_K,
                        1,
                        true,
                        {.renormalize = renormalize},
                        {norms[1], 0.2f},
                        NULL,
                        factors,
                        weights[0],
                        weights[1],
                        weights[2],
                        (const float *)biases,
                        biases[2],
                        .glu = MR_GLU_CLAMPED,
                        .epilogue = epilogue}};
    memcpy(ours, input, sizeof ours);
    route_and_run(&routing, &op, ours, MANY_TOKENS);

    for (int t = 0; t < MANY_TOKENS; t += 37) {
        float expected[COLUMNS], alone[COLUMNS];
        define_experts(expected, input[t], &routing.linear, &op.moe);
        assert_true(relative_error(ours[t], expected, COLUMNS) < 5e-6);
        memcpy(alone, input[t], sizeof alone);
        route_and_run(&routing, &op, alone, 1);
        assert_memory_equal(alone, ours[t], sizeof alone);
    }
}

static void experts_follow_the_definition_whatever_the_batch(void **state)
{
    (void)state;
    check_experts(true, MR_EPILOGUE_ADD);
    check_experts(false, MR_EPILOGUE_STORE);
}

/* Routes one token over three groups of two, of which one competes, and checks both choices. */
static void check_routing(mr_routing routing, const float *bias, int32_t first, double first_weight,
                          double second_weight)
{
    /* Their sigmoids are 0.9, 0.1; 0.75, 0.5; and the same again. */
    const float logits[] = {logf(9), -logf(9), logf(3), 0, logf(3), 0};
    float scratch[2 * MR_COUNT(logits)];
    mr_expert_choice choices[2];
    routing.n_groups = 3, routing.top_groups = 1;
    mr_route_token(choices, scratch, logits,
                   &(mr_moe_op){6, 2, .routing = routing, .choice_bias = bias});
    assert_int_equal(choices[0].expert, first);
    assert_int_equal(choices[1].expert, first ^ 1);
    assert_float_equal(choices[0].weight, first_weight, 1e-6);
    assert_float_equal(choices[1].weight, second_weight, 1e-6);
}

static void groups_and_biases_choose_experts_but_do_not_weight_them(void **state)
{
    (void)state;
    const double all = 9 + 1.0 / 9 + 8;
    check_routing((mr_routing){0}, NULL, 0, 9 / all, 1 / (9 * all));
    check_routing((mr_routing){.sigmoid = true}, NULL, 2, 0.75, 0.5);
    check_routing((mr_routing){.sigmoid = true, .renormalize = true, .sum_epsilon = 0.75f},
                  (const float[]){0, 0, 0, 0, 0, 0.3f}, 5, 0.25, 0.375);
}

static void a_merge_norms_each_branch_and_their_sum(void **state)
{
    (void)state;
    float rows[6][COLUMNS], first[COLUMNS], second[COLUMNS], ours[COLUMNS], expected[COLUMNS];
    fill(rows, MR_F32, sizeof rows / sizeof(float), 1);
    mr_view row = {COLUMNS, MR_F32, 0, 0};
    mr_op op = {
        MR_OP_MERGE, "merge",
        MR_F32,      {row, row},
        row,         .merge = {{rows[3], 0.1f}, {rows[4], 0.2f}, {rows[5], 0.3f}, .scale = 0.7f}};
    define_norm(first, rows[0], &op.merge.input_norm);
    define_norm(second, rows[1], &op.merge.second_norm);
    for (int c = 0; c < COLUMNS; c++) first[c] += second[c];
    define_norm(first, first, &op.merge.sum_norm);
    for (int replaces = 0; replaces < 2; replaces++) {
        op.merge.replaces = replaces;
        run_once(&op, &(mr_operands){{rows[0], rows[1]}, .dst = memcpy(ours, rows[2], sizeof ours)},
                 &(mr_batch){.n_tokens = 1});
        for (int c = 0; c < COLUMNS; c++)
            expected[c] = ((replaces ? 0 : rows[2][c]) + first[c]) * 0.7f;
        assert_true(relative_error(ours, expected, COLUMNS) < 1e-6);
    }
}

/* ---- Attention ------------------------------------------------------------------------------- */

enum { LENGTH = 150, HEADS = 4, KV_HEADS = 2, SIZE = 24, ROTARY = 8, BLOCK = 7, WINDOW = 70 };
enum { ALL_HEADS = HEADS + 2 * KV_HEADS, PAGES = MR_DIVIDE_UP(LENGTH, BLOCK) };

typedef float token_heads[ALL_HEADS][SIZE];

/* Makes a head what the scores see: normed, rotated, and rounded on its way. */
static void define_head(float *head, const mr_op *op, int32_t index, int32_t position)
{
    const mr_attention_op *a = &op->attention;
    bool is_query = index < HEADS, is_value = index >= HEADS + KV_HEADS;
    const mr_rmsnorm *norm = is_query ? &a->query_norm : is_value ? &a->value_norm : &a->key_norm;
    if (norm->weight) {
        double squares = 0, x[SIZE];
        for (int i = 0; i < SIZE; i++) squares += (double)head[i] * head[i];
        for (int i = 0; i < SIZE; i++)
            head[i] = x[i] = head[i] / sqrt(squares / SIZE + norm->epsilon) * norm->weight[i];
        for (int j = 0, k = ROTARY / 2; !is_value && k < ROTARY; j++, k++) {
            double angle = (float)position * a->rope.frequencies[j];
            head[j] = (x[j] * cos(angle) - x[k] * sin(angle)) * a->rope.gain;
            head[k] = (x[k] * cos(angle) + x[j] * sin(angle)) * a->rope.gain;
        }
        for (int i = 0; i < SIZE; i++) head[i] = rounded(head[i], op->activation_type);
    }
    if (is_query) return;
    const float *scales = is_value ? a->cache.value_scales : a->cache.key_scales;
    float scale = a->cache.type == MR_E4M3 ? scales[index % KV_HEADS] : 1;
    for (int i = 0; i < SIZE; i++) head[i] = rounded(head[i] / scale, a->cache.type) * scale;
}

static void define_result(float *result, token_heads *heads, int32_t position, int32_t h,
                          const mr_attention_op *op, const float *gates)
{
    int32_t key = HEADS + h / (HEADS / KV_HEADS);
    double total = op->sinks ? expf(op->sinks[h]) : 0, sum[SIZE] = {0};
    for (int32_t p = MR_MAX(position - WINDOW + 1, 0); p <= position; p++) {
        double score = 0;
        for (int i = 0; i < SIZE; i++) score += (double)heads[position][h][i] * heads[p][key][i];
        score *= op->scale;
        if (op->cap) score = op->cap * tanh(score / op->cap);
        total += exp(score);
        for (int i = 0; i < SIZE; i++) sum[i] += exp(score) * heads[p][key + KV_HEADS][i];
    }
    for (int i = 0; i < SIZE; i++)
        result[i] = sum[i] / total / (op->gates.function ? 1 + expf(-gates[i]) : 1);
}

static void check_attention(mr_float_type type, mr_float_type cache_type, bool options,
                            double tolerance)
{
    static float input[LENGTH][HEADS + ALL_HEADS][SIZE]; /* with room for gates */
    static token_heads heads[LENGTH];
    static float cache[PAGES][2][2 * KV_HEADS * BLOCK * SIZE]; /* ours is the second layer */
    static float ours[LENGTH][HEADS][SIZE], expected[LENGTH][HEADS][SIZE];
    const float frequencies[] = {1, 0.3f, 0.1f, 0.01f}, scales[] = {0.02f, 0.5f, 0.1f};
    const float sinks[HEADS] = {-1, 0.5f, 2, 4};
    float norms[3][SIZE];
    int32_t positions[LENGTH], sequences[LENGTH] = {0}, pages[PAGES];
    for (int32_t t = 0; t < LENGTH; t++) positions[t] = t;
    for (int32_t i = 0; i < PAGES; i++) pages[i] = i * 5 % PAGES;
    fill(input, type, sizeof input / sizeof(float), 1);
    fill(norms, MR_F32, sizeof norms / sizeof(float), 2);
    memset(cache, 0xFF, sizeof cache);

    mr_op op = {MR_OP_ATTENTION,
                "attention",
                type,
                {{(HEADS + ALL_HEADS) * SIZE, type, 0, 0}},
                {HEADS * SIZE, MR_F32, 0, 0},
                .attention = {HEADS, KV_HEADS, SIZE, .query_norm = {norms[0], 0.1f},
                              .key_norm = {norms[1], 0.2f}, .rope = {ROTARY, frequencies, 1.2f},
                              .scale = 0.3f, .window = WINDOW,
                              .cache = {0, cache_type, BLOCK, sizeof *cache, sizeof **cache, scales,
                                        scales + 1}}};
    if (options) {
        op.attention.gates.function = MR_GATE_SIGMOID, op.attention.cap = 3,
        op.attention.sinks = sinks;
        op.attention.value_norm = (mr_rmsnorm){norms[2], 0.3f};
    }
    const char *keys = (const char *)input + mr_float_size(type) * 2 * HEADS * SIZE;
    run_once(&op,
             &(mr_operands){
                 {input, keys, keys + mr_float_size(type) * KV_HEADS * SIZE}, ours, .cache = cache},
             &(mr_batch){.n_tokens = LENGTH,
                         .n_sequences = 1,
                         .positions = positions,
                         .sequences = sequences,
                         .first_token = (int32_t[]){0, LENGTH},
                         .first_page = {sequences},
                         .pages = pages});

    for (int32_t t = 0; t < LENGTH; t++) {
        float row[HEADS + ALL_HEADS][SIZE];
        mr_widen((float *)row, (const char *)input + t * op.src[0].width * mr_float_size(type),
                 type, op.src[0].width);
        for (int32_t h = 0; h < ALL_HEADS; h++) {
            memcpy(heads[t][h], row[h >= HEADS ? HEADS + h : options ? 2 * h : h], sizeof *row);
            define_head(heads[t][h], &op, h, t);
        }
        for (int32_t h = 0; h < HEADS; h++)
            define_result(expected[t][h], heads, t, h, &op.attention, row[2 * h + 1]);
    }
    assert_true(relative_error(**ours, **expected, sizeof ours / sizeof(float)) < tolerance);
}

static void attention_rounds_where_the_definition_does(void **state)
{
    (void)state;
    check_attention(MR_F32, MR_F32, false, 1e-6);
    check_attention(MR_F32, MR_F32, true, 1e-6);
    /* Now and then double and f32 fall on either side of a rounding boundary, so these allow a
     * tenth of the error that leaving out one rounding would make. */
    check_attention(MR_BF16, MR_BF16, false, 0x1p-9 / 10);
    check_attention(MR_F16, MR_F16, false, 0x1p-12 / 10);
    check_attention(MR_BF16, MR_E4M3, false, 0x1p-9 / 10);
    check_attention(MR_BF16, MR_E4M3, true, 0x1p-9 / 10);
}

/* ---- Embedding ------------------------------------------------------------------------------- */

static void an_id_past_the_table_reads_its_last_row(void **state)
{
    (void)state;
    const float elements[][2] = {{1, 2}, {3, 4}, {5, 6}};
    const int32_t tokens[] = {1, 3, -1, -2}, slots[] = {INT32_MAX, 0};
    mr_weight table = {.rows = 3, .columns = 2, .elements.data = elements};
    mr_op op = {MR_OP_EMBED, "embed", MR_F32, .dst = {2, MR_F32}, .embed = {&table, .scale = 2}};
    float rows[8];
    run_once(&op, &(mr_operands){.dst = rows},
             &(mr_batch){.n_tokens = 4, .tokens = tokens, .slots = slots});
    assert_memory_equal(rows, ((float[]){6, 8, 10, 12, 10, 12, 2, 4}), sizeof rows);
}

static void a_rank_gives_zeros_for_the_rows_of_others(void **state)
{
    (void)state;
    const float elements[][2] = {{1, 2}, {3, 4}, {5, 6}, {7, 8}, {9, 10}};
    const int32_t tokens[] = {0, 1, 2, 3, 4, 5, -1, -2}, slots[] = {INT32_MAX, 2};
    const float expected[][16] = {
        {2, 4, 6, 8}, {[4] = 10, 12, 14, 16, [14] = 10, 12}, {[8] = 18, 20, 18, 20, 18, 20}};
    for (int32_t rank = 0; rank < 3; rank++) {
        int32_t first = 2 * rank;
        mr_weight table = {
            .rows = rank < 2 ? 2 : 1, .columns = 2, .elements.data = elements[first]};
        mr_op op = {MR_OP_EMBED, "embed", MR_F32, .dst = {2, MR_F32},
                    .embed = {&table, 2, first, 5}};
        float rows[16];
        run_once(&op, &(mr_operands){.dst = memset(rows, 0xFF, sizeof rows)},
                 &(mr_batch){.n_tokens = 8, .tokens = tokens, .slots = slots});
        assert_memory_equal(rows, expected[rank], sizeof rows);
    }
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(quantisers_give_known_values),
        cmocka_unit_test(each_group_has_its_own_scale),
        cmocka_unit_test(parts_differ_in_format_order_and_scheme),
        cmocka_unit_test(experts_follow_the_definition_whatever_the_batch),
        cmocka_unit_test(groups_and_biases_choose_experts_but_do_not_weight_them),
        cmocka_unit_test(a_merge_norms_each_branch_and_their_sum),
        cmocka_unit_test(attention_rounds_where_the_definition_does),
        cmocka_unit_test(an_id_past_the_table_reads_its_last_row),
        cmocka_unit_test(a_rank_gives_zeros_for_the_rows_of_others),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
