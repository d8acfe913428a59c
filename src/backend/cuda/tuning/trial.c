#include "backend/cuda/tuning/trial.h"

#include "backend/cuda/runtime/memory.h"
#include "backend/cuda/runtime/timing.h"

/* The relative L2 error allowed against the reference. Candidates round to 16 bits at different
 * points (weights, sums, x), with an error of 2^-9 each time. */
#define TOLERANCE 0.01

/* Only the first CHECKED_TOKENS tokens are compared. A timing aims to read COLD_BYTES of weights,
 * which is more than L2 holds. */
enum { CHECKED_TOKENS = 16, COLD_BYTES = 200 << 20, MAX_RUNS = 32, MAX_ARRAYS = 5 };

/* The device arrays of one trial, and the reference's and a candidate's results on the host. */
typedef struct trial {
    mr_gpu *gpu;
    void *arrays[MAX_ARRAYS];
    int n_arrays;
    void *output;
    mr_float_type type;
    size_t n_checked;
    float *expected, *found;
    void *stored;
} trial;

/* Allocates a device array of random values for the trial, and stores its address in `out`. */
static mr_status add_array(void *out, trial *t, int type, size_t count, float scale, mr_error *err)
{
    void **array = &t->arrays[t->n_arrays++];
    size_t size = count * (type == MR_RANDOM_BYTES ? 1 : mr_float_size(type));
    MR_TRY(mr_gpu_allocate(array, &t->gpu->device, size, err));
    memcpy(out, array, sizeof *array);
    return mr_gpu_fill(t->gpu, *array, type, count, scale, t->n_arrays, err);
}

static mr_status add_output(trial *t, mr_float_type type, size_t count, size_t n_checked,
                            mr_error *err)
{
    t->type = type, t->n_checked = n_checked;
    t->expected = mr_alloc(n_checked, sizeof(float));
    t->found = mr_alloc(n_checked, sizeof(float));
    t->stored = mr_alloc(n_checked, mr_float_size(type));
    if (!t->expected || !t->found || !t->stored) return mr_fail_memory(err);
    return add_array(&t->output, t, type, count, 1, err);
}

static void release(trial *t)
{
    for (int i = 0; i < t->n_arrays; i++) mr_gpu_release(&t->gpu->device, t->arrays[i]);
    mr_free(t->expected);
    mr_free(t->found);
    mr_free(t->stored);
}

typedef mr_status work(mr_gpu *gpu, void *context, mr_error *err);

static mr_status result_of(float *values, trial *t, work *run, void *context, mr_error *err)
{
    size_t size = t->n_checked * mr_float_size(t->type);
    MR_TRY(mr_gpu_clear(t->gpu, t->output, size, err));
    MR_TRY(run(t->gpu, context, err));
    MR_TRY(mr_gpu_copy_out(&t->gpu->device, t->stored, t->output, size, err));
    mr_widen(values, t->stored, t->type, t->n_checked);
    return MR_OK;
}

/* Checks the result of `run` on `once` against the reference, and if they agree, times `run` on
 * `often`. */
static mr_status check_and_time(double *seconds, trial *t, work *run, void *once, void *often,
                                mr_error *err)
{
    *seconds = INFINITY;
    /* A refused launch, such as cuBLASLt's of a shape, only rejects the candidate. A device fault
     * is an error, which the wait reports. */
    if (result_of(t->found, t, run, once, NULL) != MR_OK)
        return t->gpu->device.backend->wait(&t->gpu->device, err);
    double difference = 0, size = 0;
    for (size_t i = 0; i < t->n_checked; i++) {
        double expected = t->expected[i], error = t->found[i] - expected;
        difference += error * error, size += expected * expected;
    }
    return difference <= TOLERANCE * TOLERANCE * size
               ? mr_gpu_time(seconds, t->gpu, run, often, err)
               : MR_OK;
}

/* ---- GEMMs ----------------------------------------------------------------------------------- */

typedef struct gemm_runs {
    const mr_gemm_plan *plan;
    const mr_gemm_config *config;
    mr_gemm_operands operands;
    int count;
} gemm_runs;

/* Runs the plan's GEMMs in turn. Cycling through the layers keeps their weights out of L2, as in a
 * real step. */
static mr_status run_gemms(mr_gpu *gpu, void *context, mr_error *err)
{
    const gemm_runs *runs = context;
    mr_gemm_operands operands = runs->operands;
    const mr_gemm *gemm = runs->plan->gemms;
    for (int i = 0; i < runs->count; i++) {
        const mr_gemm *next = gemm->next ? gemm->next : runs->plan->gemms;
        operands.next = next->matrix, operands.in_step = true;
        MR_TRY(mr_gemm_run(gpu, runs->config, gemm, &operands, err));
        gemm = next;
    }
    return MR_OK;
}

static mr_status make_operands(mr_gemm_operands *operands, trial *t, const mr_gemm *gemm,
                               size_t tokens, mr_error *err)
{
    const mr_gemm_shape *shape = &gemm->plan->shape;
    const mr_prologue *prologue = &shape->prologue;
    bool nvfp4 = prologue->scheme == MR_INPUT_NVFP4;
    int type = !prologue->prequantized ? (int)prologue->type : nvfp4 ? MR_RANDOM_BYTES : MR_E4M3;
    MR_TRY(add_array(&operands->x, t, type, tokens * prologue->pitch, 1, err));
    if (prologue->prequantized)
        MR_TRY(add_array(
            &operands->x_scales, t, nvfp4 ? MR_E4M3 : MR_F32,
            mr_tiled_scale_bytes(tokens, MR_DIVIDE_UP(prologue->columns, MR_NVFP4_BLOCK)), 1, err));
    MR_TRY(add_output(t, shape->output_type, tokens * shape->output_pitch,
                      MR_MIN(tokens, CHECKED_TOKENS) * shape->output_pitch, err));
    operands->output = t->output;
    operands->n_tokens = (int32_t)tokens;
    return MR_OK;
}

static mr_status try_configs(double *seconds, trial *t, const mr_gemm_plan *plan, int32_t n_tokens,
                             const mr_gemm_config *configs, int count,
                             const mr_gemm_config *reference, mr_error *err)
{
    gemm_runs once = {plan, reference, .count = 1};
    MR_TRY(make_operands(&once.operands, t, plan->gemms, n_tokens, err));
    once.operands.n_tokens = MR_MIN(n_tokens, CHECKED_TOKENS);
    MR_TRY(result_of(t->expected, t, run_gemms, &once, err));
    once.operands.n_tokens = n_tokens;

    size_t bytes = (size_t)plan->shape.matrix.rows * plan->shape.matrix.pitch;
    size_t cold_runs = MR_MIN(MR_DIVIDE_UP(COLD_BYTES, bytes), MAX_RUNS);
    for (int i = 0; i < count; i++) {
        once.config = &configs[i];
        gemm_runs often = once;
        bool slow = n_tokens > 256 || (configs[i].kind == MR_GEMM_PORTABLE && n_tokens > 8);
        often.count = slow ? 2 : (int)MR_MAX(cold_runs, 4);
        MR_TRY(check_and_time(&seconds[i], t, run_gemms, &once, &often, err));
        seconds[i] /= often.count;
    }
    return MR_OK;
}

mr_status mr_trial_gemm_configs(double *seconds, mr_gpu *gpu, const mr_gemm_plan *plan,
                                int32_t n_tokens, const mr_gemm_config *configs, int count,
                                const mr_gemm_config *reference, mr_error *err)
{
    trial t = {.gpu = gpu};
    mr_status status = try_configs(seconds, &t, plan, n_tokens, configs, count, reference, err);
    release(&t);
    return status;
}

/* ---- Attention ------------------------------------------------------------------------------- */

typedef struct attention_runs {
    mr_attention attention; /* a copy, with a KV cache of just this layer */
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

/* Sets up one sequence of `context` tokens, with a random KV cache. */
static mr_status make_sequence(attention_runs *runs, trial *t, int32_t context, mr_error *err)
{
    const mr_op *op = &runs->attention.op;
    mr_attention_op *a = &runs->attention.op.attention;
    size_t n_pages = MR_DIVIDE_UP(context, a->cache.block_size),
           width = (size_t)a->n_heads * a->head_size;
    size_t page = (size_t)2 * a->n_kv_heads * a->cache.block_size * a->head_size;
    a->cache.layer_offset = 0, a->cache.pool = 0;
    runs->attention.constants.page_bytes = page * mr_float_size(a->cache.type);
    MR_TRY(add_array(&runs->operands.cache, t, a->cache.type, n_pages * page, 1, err));
    MR_TRY(add_array(&runs->operands.src[0], t, op->src[0].type, op->src[0].width, 1, err));
    MR_TRY(add_output(t, op->dst.type, width, width, err));
    runs->operands.src[1] = runs->operands.src[2] = runs->operands.src[0];
    runs->operands.dst = t->output;

    /* The token's position, followed by the page table. The table's leading zero doubles as the
     * sequence's offset into it. */
    int32_t *numbers = mr_alloc(1 + n_pages, sizeof *numbers), *on_device;
    if (!numbers) return mr_fail_memory(err);
    numbers[0] = context - 1;
    for (size_t i = 0; i < n_pages; i++) numbers[1 + i] = (int32_t)i;
    mr_status status = mr_gpu_constant(&t->arrays[t->n_arrays], t->gpu, numbers,
                                       (1 + n_pages) * sizeof *numbers, err);
    mr_free(numbers);
    on_device = t->arrays[t->n_arrays++];
    runs->batch = (mr_batch){.n_tokens = 1,
                             .n_sequences = 1,
                             .n_single = 1,
                             .positions = on_device,
                             .first_page = {on_device + 1},
                             .pages = on_device + 1};
    return status;
}

static mr_status try_partitions(double *seconds, trial *t, const mr_attention *attention,
                                int32_t context, const int32_t *partitions, int count,
                                mr_error *err)
{
    mr_attention_plan plan = *attention->plan;
    attention_runs once = {*attention, .count = 1};
    once.attention.plan = &plan;
    MR_TRY(make_sequence(&once, t, context, err));
    plan.min_split_tokens = partitions[count - 1];
    MR_TRY(result_of(t->expected, t, run_attention, &once, err));
    attention_runs often = once;
    often.count = MAX_RUNS;
    for (int i = 0; i < count; i++) {
        plan.min_split_tokens = partitions[i];
        MR_TRY(check_and_time(&seconds[i], t, run_attention, &once, &often, err));
        seconds[i] /= often.count;
    }
    return MR_OK;
}

mr_status mr_trial_partitions(double *seconds, mr_gpu *gpu, mr_attention *attention,
                              int32_t context, const int32_t *partitions, int count, mr_error *err)
{
    trial t = {.gpu = gpu};
    mr_status status = try_partitions(seconds, &t, attention, context, partitions, count, err);
    release(&t);
    return status;
}
