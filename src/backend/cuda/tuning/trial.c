#include "backend/cuda/tuning/trial.h"

#include "backend/cuda/runtime/memory.h"
#include "backend/cuda/runtime/timing.h"

/* Candidates round to 16 bits at different points (weights, sums, x), by 2^-9 each time. */
#define TOLERANCE 0.01

enum { CHECKED_TOKENS = 16, COLD_BYTES = 200 << 20, MOST_RUNS = 32, MOST_ARRAYS = 5 };

/* Device arrays that last for one trial, and two results on the host. */
typedef struct bench {
    mr_gpu *gpu;
    void *arrays[MOST_ARRAYS];
    int n_arrays;
    void *output;
    mr_float_type type;
    size_t n_checked;
    float *expected, *found;
    void *stored;
} bench;

static mr_status add_array(void *out, bench *b, int type, size_t count, float scale, mr_error *err)
{
    void **array = &b->arrays[b->n_arrays++];
    size_t size = count * (type == MR_RANDOM_BYTES ? 1 : mr_float_size(type));
    MR_TRY(mr_gpu_allocate(array, &b->gpu->device, size, err));
    memcpy(out, array, sizeof *array);
    return mr_gpu_fill(b->gpu, *array, type, count, scale, b->n_arrays, err);
}

static mr_status add_output(bench *b, mr_float_type type, size_t count, size_t n_checked,
                            mr_error *err)
{
    b->type = type, b->n_checked = n_checked;
    b->expected = mr_alloc(n_checked, sizeof(float));
    b->found = mr_alloc(n_checked, sizeof(float));
    b->stored = mr_alloc(n_checked, mr_float_size(type));
    if (!b->expected || !b->found || !b->stored) return mr_fail_memory(err);
    return add_array(&b->output, b, type, count, 1, err);
}

static void release(bench *b)
{
    for (int i = 0; i < b->n_arrays; i++) mr_gpu_release(&b->gpu->device, b->arrays[i]);
    mr_free(b->expected);
    mr_free(b->found);
    mr_free(b->stored);
}

typedef mr_status work(mr_gpu *gpu, void *context, mr_error *err);

static mr_status result_of(float *values, bench *b, work *run, void *context, mr_error *err)
{
    size_t size = b->n_checked * mr_float_size(b->type);
    MR_TRY(mr_gpu_clear(b->gpu, b->output, size, err));
    MR_TRY(run(b->gpu, context, err));
    MR_TRY(mr_gpu_copy_out(&b->gpu->device, b->stored, b->output, size, err));
    mr_widen(values, b->stored, b->type, b->n_checked);
    return MR_OK;
}

/* Checks `once`, and then times `often`. */
static mr_status judge(double *seconds, bench *b, work *run, void *once, void *often, mr_error *err)
{
    *seconds = INFINITY;
    /* A refusal, such as cuBLASLt's of a shape, leaves the device working; a fault does not. */
    if (result_of(b->found, b, run, once, NULL) != MR_OK)
        return b->gpu->device.backend->wait(&b->gpu->device, err);
    double difference = 0, size = 0;
    for (size_t i = 0; i < b->n_checked; i++) {
        double expected = b->expected[i], error = b->found[i] - expected;
        difference += error * error, size += expected * expected;
    }
    return difference <= TOLERANCE * TOLERANCE * size
               ? mr_gpu_time(seconds, b->gpu, run, often, err)
               : MR_OK;
}

/* ---- Products -------------------------------------------------------------------------------- */

typedef struct product_runs {
    const mr_gemm_plan *plan;
    const mr_gemm_config *route;
    mr_gemm_operands operands;
    int count;
} product_runs;

/* Going through the layers keeps each one's weights out of the L2 cache, as a real step does. */
static mr_status run_products(mr_gpu *gpu, void *context, mr_error *err)
{
    const product_runs *runs = context;
    mr_gemm_operands operands = runs->operands;
    const mr_gemm *product = runs->plan->products;
    for (int i = 0; i < runs->count; i++) {
        const mr_gemm *next = product->next ? product->next : runs->plan->products;
        operands.next = next->matrix;
        MR_TRY(mr_gemm_run(gpu, runs->route, product, &operands, err));
        product = next;
    }
    return MR_OK;
}

static mr_status make_operands(mr_gemm_operands *operands, bench *b, const mr_gemm *product,
                               size_t tokens, mr_error *err)
{
    const mr_gemm_shape *shape = &product->plan->shape;
    const mr_prologue *input = &shape->input;
    bool nvfp4 = input->scheme == MR_INPUT_NVFP4;
    int type = !input->prequantized ? (int)input->type : nvfp4 ? MR_RANDOM_BYTES : MR_E4M3;
    MR_TRY(add_array(&operands->x, b, type, tokens * input->pitch, 1, err));
    if (input->prequantized)
        MR_TRY(add_array(&operands->x_scales, b, nvfp4 ? MR_E4M3 : MR_F32,
                         mr_tiled_scale_bytes(tokens, MR_DIVIDE_UP(input->columns, MR_NVFP4_BLOCK)),
                         1, err));
    MR_TRY(add_output(b, shape->output_type, tokens * shape->output_pitch,
                      MR_MIN(tokens, CHECKED_TOKENS) * shape->output_pitch, err));
    operands->output = b->output;
    operands->n_tokens = (int32_t)tokens;
    return MR_OK;
}

static mr_status try_routes(double *seconds, bench *b, const mr_gemm_plan *plan, int32_t n_tokens,
                            const mr_gemm_config *routes, int count,
                            const mr_gemm_config *reference, mr_error *err)
{
    product_runs once = {plan, reference, .count = 1};
    MR_TRY(make_operands(&once.operands, b, plan->products, n_tokens, err));
    once.operands.n_tokens = MR_MIN(n_tokens, CHECKED_TOKENS);
    MR_TRY(result_of(b->expected, b, run_products, &once, err));
    once.operands.n_tokens = n_tokens;

    size_t bytes = (size_t)plan->shape.matrix.rows * plan->shape.matrix.pitch;
    size_t cold_runs = MR_MIN(MR_DIVIDE_UP(COLD_BYTES, bytes), MOST_RUNS);
    for (int i = 0; i < count; i++) {
        once.route = &routes[i];
        product_runs often = once;
        bool slow = n_tokens > 256 || (routes[i].kind == MR_GEMM_PORTABLE && n_tokens > 8);
        often.count = slow ? 2 : (int)MR_MAX(cold_runs, 4);
        MR_TRY(judge(&seconds[i], b, run_products, &once, &often, err));
        seconds[i] /= often.count;
    }
    return MR_OK;
}

mr_status mr_trial_gemm_configs(double *seconds, mr_gpu *gpu, const mr_gemm_plan *plan,
                                int32_t n_tokens, const mr_gemm_config *routes, int count,
                                const mr_gemm_config *reference, mr_error *err)
{
    bench b = {.gpu = gpu};
    mr_status status = try_routes(seconds, &b, plan, n_tokens, routes, count, reference, err);
    release(&b);
    return status;
}

/* ---- Attention ------------------------------------------------------------------------------- */

typedef struct attention_runs {
    mr_attention attention; /* a copy, whose cache holds its layer alone */
    mr_operands operands;
    mr_batch batch;
    int count;
} attention_runs;

static mr_status run_attention(mr_gpu *gpu, void *context, mr_error *err)
{
    attention_runs *runs = context;
    mr_prepared *prepared = &runs->attention.base;
    for (int i = 0; i < runs->count; i++)
        MR_TRY(prepared->run(gpu, prepared, &runs->operands, &runs->batch, err));
    return MR_OK;
}

static mr_status make_sequence(attention_runs *runs, bench *b, int32_t context, mr_error *err)
{
    const mr_op *op = &runs->attention.op;
    mr_attention_op *a = &runs->attention.op.attention;
    size_t n_pages = MR_DIVIDE_UP(context, a->cache.block_size),
           width = (size_t)a->n_heads * a->head_size;
    size_t page = (size_t)2 * a->n_kv_heads * a->cache.block_size * a->head_size;
    a->cache.layer_offset = 0, a->group = 0;
    runs->attention.constants.page_bytes = page * mr_float_size(a->cache.type);
    MR_TRY(add_array(&runs->operands.cache, b, a->cache.type, n_pages * page, 1, err));
    MR_TRY(add_array(&runs->operands.input, b, op->input.type, op->input.width, 1, err));
    MR_TRY(add_output(b, op->output.type, width, width, err));
    runs->operands.keys = runs->operands.values = runs->operands.input;
    runs->operands.output = b->output;

    /* The position, and then the page table, whose leading zero serves as every offset too. */
    int32_t *numbers = mr_alloc(1 + n_pages, sizeof *numbers), *on_device;
    if (!numbers) return mr_fail_memory(err);
    numbers[0] = context - 1;
    for (size_t i = 0; i < n_pages; i++) numbers[1 + i] = (int32_t)i;
    mr_status status = mr_gpu_constant(&b->arrays[b->n_arrays], b->gpu, numbers,
                                       (1 + n_pages) * sizeof *numbers, err);
    mr_free(numbers);
    on_device = b->arrays[b->n_arrays++];
    runs->batch = (mr_batch){.n_tokens = 1,
                             .n_sequences = 1,
                             .n_single = 1,
                             .positions = on_device,
                             .first_page = {on_device + 1},
                             .pages = on_device + 1};
    return status;
}

static mr_status try_partitions(double *seconds, bench *b, const mr_attention *attention,
                                int32_t context, const int32_t *partitions, int count,
                                mr_error *err)
{
    mr_attention_plan plan = *attention->plan;
    attention_runs once = {*attention, .count = 1};
    once.attention.plan = &plan;
    MR_TRY(make_sequence(&once, b, context, err));
    plan.min_split_tokens = partitions[count - 1];
    MR_TRY(result_of(b->expected, b, run_attention, &once, err));
    attention_runs often = once;
    often.count = MOST_RUNS;
    for (int i = 0; i < count; i++) {
        plan.min_split_tokens = partitions[i];
        MR_TRY(judge(&seconds[i], b, run_attention, &once, &often, err));
        seconds[i] /= often.count;
    }
    return MR_OK;
}

mr_status mr_trial_partitions(double *seconds, mr_gpu *gpu, mr_attention *attention,
                              int32_t context, const int32_t *partitions, int count, mr_error *err)
{
    bench b = {.gpu = gpu};
    mr_status status = try_partitions(seconds, &b, attention, context, partitions, count, err);
    release(&b);
    return status;
}
