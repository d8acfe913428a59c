/* The CPU's table of functions. Nothing is queued: each call returns with its work done. */
#include <stdio.h>
#include <unistd.h>

#include "backend/cpu/cpu.h"
#include "backend/host_memory.h"
#include "base/error.h"
#include "base/memory.h"

/* ---- Copies ---------------------------------------------------------------------------------- */

static mr_status copy(mr_device *device, void *to, const void *from, size_t size, mr_error *err)
{
    (void)device, (void)err;
    if (size) memcpy(to, from, size);
    return MR_OK;
}

static mr_status upload(mr_device *device, void *to, const mr_span *from, mr_error *err)
{
    return mr_span_read(to, *from, mr_as_cpu(device)->pool, err);
}

static mr_status fill_random(mr_device *device, void *to, mr_float_type type, size_t count,
                             uint64_t seed, mr_error *err)
{
    (void)err;
    mr_cpu_fill_random(mr_as_cpu(device), to, type, count, 1, seed);
    return MR_OK;
}

static mr_status already_done(mr_device *device, mr_error *err)
{
    (void)device, (void)err;
    return MR_OK;
}

/* ---- Operators ------------------------------------------------------------------------------- */

typedef struct cpu_prepared {
    mr_op op; /* with held weights in place of the caller's */
    mr_limits limits;
    int32_t n_held;
    void *table; /* the memory of its mr_host_table, if it has one */
} cpu_prepared;

static const mr_cpu_operator *const OPERATORS[] = {
    [MR_OP_EMBED] = &mr_cpu_embed_operator,
    [MR_OP_LINEAR] = &mr_cpu_linear_operator,
    [MR_OP_ATTENTION] = &mr_cpu_attention_operator,
    [MR_OP_ROWS] = &mr_cpu_rows_operator,
    [MR_OP_MERGE] = &mr_cpu_merge_operator,
    [MR_OP_MOE] = &mr_cpu_moe_operator,
    [MR_OP_DELTA] = &mr_cpu_delta_operator,
    [MR_OP_LATENT_ATTENTION] = &mr_cpu_latent_attention_operator,
    [MR_OP_MAMBA] = &mr_cpu_mamba_operator,
    [MR_OP_SHORT_CONVOLUTION] = &mr_cpu_short_convolution_operator,
    [MR_OP_HYPER_CONNECTION] = &mr_cpu_hyper_connection_operator,
    [MR_OP_INDEXER] = &mr_cpu_indexer_operator,
    [MR_OP_NGRAM_EMBED] = &mr_cpu_ngram_embed_operator,
    [MR_OP_NGRAM_GATE] = &mr_cpu_ngram_gate_operator,
    [MR_OP_CONCAT] = &mr_cpu_concat_operator,
    [MR_OP_SHIFT] = &mr_cpu_shift_operator,
    [MR_OP_SAMPLE] = &mr_cpu_sample_operator,
    [MR_OP_SCATTER] = &mr_cpu_scatter_operator,
    [MR_OP_CENTROID_HEAD] = &mr_cpu_centroid_head_operator,
    [MR_OP_CONVOLUTION] = &mr_cpu_convolution_operator,
    [MR_OP_SELECTOR] = &mr_cpu_selector_operator,
};

static void free_prepared(mr_device *device, mr_prepared *prepared)
{
    cpu_prepared *self = (cpu_prepared *)prepared;
    if (!self) return;
    mr_weight_field fields[MR_MAX_PARTS];
    int32_t n_fields = mr_op_weights(fields, &self->op);
    for (int32_t i = 0; i < MR_MIN(n_fields, self->n_held); i++)
        mr_cpu_drop_weights(mr_as_cpu(device), *fields[i].weights);
    mr_cpu_release(device, self->table);
    mr_free(self);
}

static mr_status hold_arrays(cpu_prepared *self, mr_cpu *cpu, mr_error *err)
{
    mr_weight_field fields[MR_MAX_PARTS];
    for (int32_t n_fields = mr_op_weights(fields, &self->op); self->n_held < n_fields;
         self->n_held++) {
        mr_weight_field field = fields[self->n_held];
        MR_TRY(mr_cpu_hold_weights((const mr_weight **)field.weights, field.count, cpu, err));
    }
    mr_host_table *table = (mr_host_table *)mr_op_host_table(&self->op);
    if (!table) return MR_OK;
    MR_TRY(mr_cpu_allocate(&self->table, &cpu->device, mr_host_table_held_bytes(table), err));
    table->held = self->table;
    return mr_host_table_read(self->table, table, 0, mr_host_table_held_rows(table), cpu->pool,
                              err);
}

static mr_status prepare(mr_prepared **out, mr_device *device, const mr_op *op,
                         const mr_limits *limits, mr_error *err)
{
    *out = NULL;
    mr_cpu *cpu = mr_as_cpu(device);
    MR_TRY(op->kind == MR_OP_COLLECTIVE
               ? mr_cpu_prepare_collective(cpu, op, err)
               : mr_cpu_need_scratch(cpu, OPERATORS[op->kind]->scratch(op, limits), err));
    cpu_prepared *self = mr_alloc(1, sizeof *self);
    if (!self) return mr_fail_memory(err);
    *self = (cpu_prepared){.op = *op, .limits = *limits};
    mr_status status = hold_arrays(self, cpu, err);
    if (status == MR_OK)
        *out = (mr_prepared *)self;
    else
        free_prepared(device, (mr_prepared *)self);
    return status;
}

static mr_status run(mr_device *device, mr_prepared *prepared, const mr_operands *operands,
                     const mr_batch *batch, mr_error *err)
{
    const cpu_prepared *self = (cpu_prepared *)prepared;
    bool too_many_tokens = batch->n_tokens > self->limits.tokens;
    if (too_many_tokens || batch->n_logit_rows > self->limits.logit_rows)
        return mr_fail(err, MR_ERR_ARGUMENT, "an operator that was prepared for %d rows got %d",
                       too_many_tokens ? self->limits.tokens : self->limits.logit_rows,
                       too_many_tokens ? batch->n_tokens : batch->n_logit_rows);
    if (self->op.kind == MR_OP_COLLECTIVE)
        return mr_cpu_run_collective(mr_as_cpu(device), &self->op, operands, batch, err);
    OPERATORS[self->op.kind]->run(mr_as_cpu(device), &self->op, operands, batch);
    return MR_OK;
}

/* ---- Measuring ------------------------------------------------------------------------------- */

static mr_status start_timer(mr_device *device, mr_error *err)
{
    (void)err;
    mr_as_cpu(device)->timer_start = mr_now();
    return MR_OK;
}

static mr_status stop_timer(double *seconds, mr_device *device, mr_error *err)
{
    (void)err;
    *seconds = mr_now() - mr_as_cpu(device)->timer_start;
    return MR_OK;
}

/* The quickest way that we have to read memory is the f32 GEMV. */
enum { SWEEP_COLUMNS = 512, SWEEP_ROWS = 128, SWEEP_BLOCK = SWEEP_ROWS * SWEEP_COLUMNS };

typedef struct sweep {
    const mr_cpu_kernels *kernels;
    const float *values;
} sweep;

static void repeat_first_block(void *values, size_t index, int worker)
{
    (void)worker;
    memcpy((float *)values + (index + 1) * SWEEP_BLOCK, values, SWEEP_BLOCK * sizeof(float));
}

static void read_block(void *context, size_t index, int worker)
{
    (void)worker;
    const sweep *job = context;
    float y[SWEEP_ROWS];
    job->kernels->multiply(&(mr_cpu_gemm){.y = y,
                                          .w = job->values + index * SWEEP_BLOCK,
                                          .type = MR_F32,
                                          .x = job->values,
                                          .n_tokens = 1,
                                          .n_rows = SWEEP_ROWS,
                                          .n_columns = SWEEP_COLUMNS});
}

static mr_status measure_bandwidth(double *bytes_per_second, mr_device *device, mr_error *err)
{
    mr_cpu *cpu = mr_as_cpu(device);
    size_t block_bytes = SWEEP_BLOCK * sizeof(float), available, held;
    MR_TRY(mr_cpu_memory_use(&available, &held, device, err));
    /* Far more than a processor's caches, if there is room. */
    size_t n_blocks = MR_MIN((size_t)512 << 20, available / 4) / block_bytes + 1;
    void *values;
    MR_TRY(mr_cpu_allocate(&values, device, n_blocks * block_bytes, err));
    mr_cpu_fill_random(cpu, values, MR_F32, SWEEP_BLOCK, 1, 0);
    mr_pool_run(cpu->pool, n_blocks - 1, repeat_first_block, values);

    double best = INFINITY;
    for (int round = 0; round < 5; round++) {
        double start = mr_now();
        mr_pool_run(cpu->pool, n_blocks, read_block, &(sweep){cpu->kernels, values});
        best = fmin(best, mr_now() - start);
    }
    *bytes_per_second = (double)(n_blocks * block_bytes) / best;
    mr_cpu_release(device, values);
    return MR_OK;
}

/* ---- The device ------------------------------------------------------------------------------ */

static void close_cpu(mr_device *device)
{
    mr_cpu *cpu = mr_as_cpu(device);
    mr_cpu_release(device, cpu->scratch);
    mr_pool_free(cpu->pool);
    mr_free(cpu);
}

static const mr_backend BACKEND = {
    .close = close_cpu,
    .allocate = mr_cpu_allocate,
    .release = mr_cpu_release,
    .reserve_region = mr_cpu_reserve_region,
    .grow_region = mr_cpu_grow_region,
    .release_region = mr_cpu_release_region,
    .memory_use = mr_cpu_memory_use,
    .copy_in = copy,
    .copy_out = copy,
    .upload = upload,
    .fill_random = fill_random,
    .prepare = prepare,
    .finish_preparing = already_done,
    .run = run,
    .free_prepared = free_prepared,
    .prepare_sampler = mr_cpu_prepare_sampler,
    .sample = mr_cpu_sample,
    .collect = mr_cpu_collect,
    .free_sampler = mr_cpu_free_sampler,
    .post_drafts = mr_cpu_post_drafts,
    .collect_drafts = mr_cpu_collect_drafts,
    .advance_positions = mr_cpu_advance_positions,
    .connect = mr_cpu_connect,
    .broadcast = mr_cpu_broadcast,
    .wait = already_done,
    .start_timer = start_timer,
    .stop_timer = stop_timer,
    .measure_bandwidth = measure_bandwidth,
};

static const mr_cpu_kernels *widest_kernels(void)
{
    if (mr_cpu_avx512_kernels()) return mr_cpu_avx512_kernels();
    return mr_cpu_avx2_kernels() ? mr_cpu_avx2_kernels() : mr_cpu_portable_kernels();
}

/* The C library counts too, since expf() and the like are not correctly rounded. */
static uint64_t hash_arithmetic(const mr_cpu_kernels *kernels)
{
    char library[64] = "", text[256];
    confstr(_CS_GNU_LIBC_VERSION, library, sizeof library);
    snprintf(text, sizeof text, "%s, %s, %s", kernels->name, library, __VERSION__);
    return mr_hash(0, text, strlen(text));
}

mr_status mr_cpu_open(mr_device **out, const mr_device_config *config, mr_error *err)
{
    *out = NULL;
    mr_cpu *cpu = mr_alloc(1, sizeof *cpu);
    if (!cpu) return mr_fail_memory(err);
    mr_status status = mr_pool_create(&cpu->pool, config->threads, err);
    if (status != MR_OK) {
        mr_free(cpu);
        return status;
    }
    cpu->kernels = widest_kernels();
    cpu->device = (mr_device){.backend = &BACKEND,
                              .total_memory = mr_host_total_memory(),
                              .arithmetic = hash_arithmetic(cpu->kernels)};
    int n_threads = mr_pool_size(cpu->pool);
    snprintf(cpu->device.name, sizeof cpu->device.name, "CPU (%s, %d thread%s)", cpu->kernels->name,
             n_threads, n_threads == 1 ? "" : "s");
    *out = &cpu->device;
    return MR_OK;
}
