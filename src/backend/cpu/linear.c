/* The linear operator. One pass is the prologue; a second runs the GEMM and the epilogue in tiles.
 */
#include "backend/cpu/cpu.h"
#include "backend/cpu/quantize.h"
#include "backend/cpu/values.h"

enum {
    /* A tile's rows of x stay in the L2 cache while the weights pass by. */
    TILE_TOKENS = 96,
    TILE_ROWS = 48,
    /* Quantised rows are dequantised so many at a time, to stay in the L1 cache. */
    DEQUANTIZED_ROWS = 4,
    /* For so few tokens it is quicker to dequantise anew for each, in registers. */
    GEMV_TOKENS = 2,
};

typedef struct linear_job {
    mr_cpu *cpu;
    const mr_op *op;
    const mr_operands *operands;
    const mr_batch *batch;
    int32_t n_tokens, n_columns, n_outputs;
    float *x;                    /* [n_tokens][n_columns] */
    float *part_x[MR_MAX_PARTS]; /* x, or a copy that is quantised or permuted for the part */
} linear_job;

typedef struct tile {
    int32_t first_token, n_tokens;
    int32_t first_row, n_rows;
} tile;

typedef struct tile_scratch {
    float y[TILE_TOKENS][TILE_ROWS], up[TILE_TOKENS][TILE_ROWS];
    float rows[]; /* [DEQUANTIZED_ROWS][n_columns] */
} tile_scratch;

/* ---- Prologue -------------------------------------------------------------------------------- */

static bool needs_own_x(const mr_linear_op *linear, const mr_weight *part)
{
    return part->permutation || (linear->quantize_input && part->input.scheme != MR_INPUT_16BIT);
}

static void make_x(void *context, size_t token, int worker)
{
    const linear_job *job = context;
    const mr_linear_op *linear = &job->op->linear;
    int32_t n = job->n_columns;
    float *x = job->x + token * n;
    if (linear->prequantized) {
        mr_cpu_read_quantized_row(x, job->operands, token, n, &linear->parts[0]->input);
    } else {
        size_t row = linear->logit_rows ? (size_t)job->batch->logit_rows[token] : token;
        mr_read_values(x, job->operands->src[0], &job->op->src[0], row, 0, n);
        mr_apply_norm(x, n, &linear->norm);
        mr_round_values(x, n, job->op->activation_type);
    }

    for (int32_t p = 0; p < linear->n_parts; p++) {
        const mr_weight *part = linear->parts[p];
        if (!needs_own_x(linear, part)) continue;
        float *rounded = mr_cpu_worker_scratch(job->cpu, worker), *own = job->part_x[p] + token * n;
        memcpy(rounded, x, n * sizeof *x);
        if (linear->quantize_input) mr_round_input(rounded, n, &part->input);
        for (int32_t c = 0; c < n; c++)
            own[c] = rounded[part->permutation ? part->permutation[c] : c];
    }
}

/* ---- GEMM ------------------------------------------------------------------------------------ */

/* Whether a weight's elements are its values, in a type that the GEMM reads in place. Widening
 * 16-bit rows ahead would push them out of the L1 cache, which costs more than it saves. */
static bool is_plain(const mr_weight *weight)
{
    return !mr_code_is_quantized(weight->code) && !weight->scales.data && !weight->offsets.data &&
           !weight->row_factors;
}

/* `at` counts the rows of this part alone. */
static void multiply_part(float *y, float *dequantized, const linear_job *job, int32_t part,
                          tile at)
{
    const mr_cpu_kernels *kernels = job->cpu->kernels;
    const mr_weight *weight = job->op->linear.parts[part];
    size_t width = job->n_columns;
    mr_cpu_gemm gemm = {.y = y,
                        .y_stride = TILE_ROWS,
                        .w = dequantized,
                        .type = MR_F32,
                        .x = job->part_x[part] + at.first_token * width,
                        .n_tokens = at.n_tokens,
                        .n_rows = at.n_rows,
                        .n_columns = job->n_columns};
    if (is_plain(weight)) {
        gemm.w = (const char *)weight->elements.data + at.first_row * mr_weight_row_bytes(weight);
        gemm.type = mr_codes[weight->code].float_type;
        kernels->multiply(&gemm);
        return;
    }
    bool multiplied = at.n_tokens <= GEMV_TOKENS;
    for (size_t t = 0; multiplied && t < (size_t)at.n_tokens; t++)
        multiplied =
            kernels->gemv(y + t * TILE_ROWS, weight, at.first_row, at.n_rows, gemm.x + t * width);
    for (int32_t done = 0; !multiplied && done < at.n_rows; done += DEQUANTIZED_ROWS) {
        gemm.y = y + done;
        gemm.n_rows = MR_MIN(at.n_rows - done, DEQUANTIZED_ROWS);
        kernels->read_stored_rows(dequantized, weight, at.first_row + done, gemm.n_rows);
        kernels->multiply(&gemm);
    }
}

/* y = W x + bias, for a tile that may cross from one part into the next. */
static void multiply(float y[][TILE_ROWS], float *dequantized, const linear_job *job, tile at)
{
    const mr_linear_op *linear = &job->op->linear;
    for (int32_t p = 0, part_start = 0; p < linear->n_parts;
         part_start += linear->parts[p++]->rows) {
        int32_t first = MR_MAX(at.first_row, part_start);
        int32_t end = MR_MIN(at.first_row + at.n_rows, part_start + linear->parts[p]->rows);
        tile within = {at.first_token, at.n_tokens, first - part_start, end - first};
        if (first < end) multiply_part(&y[0][first - at.first_row], dequantized, job, p, within);
    }
    if (!linear->bias) return;
    for (int32_t t = 0; t < at.n_tokens; t++)
        for (int32_t r = 0; r < at.n_rows; r++) y[t][r] += linear->bias[at.first_row + r];
}

/* ---- Epilogue -------------------------------------------------------------------------------- */

static void compute_tile(void *context, size_t index, int worker)
{
    const linear_job *job = context;
    const mr_linear_op *linear = &job->op->linear;
    size_t tiles_across = MR_DIVIDE_UP(job->n_outputs, TILE_ROWS);
    tile at = {.first_token = index / tiles_across * TILE_TOKENS,
               .first_row = index % tiles_across * TILE_ROWS};
    at.n_tokens = MR_MIN(job->n_tokens - at.first_token, TILE_TOKENS);
    at.n_rows = MR_MIN(job->n_outputs - at.first_row, TILE_ROWS);

    tile_scratch *scratch = (tile_scratch *)mr_cpu_worker_scratch(job->cpu, worker);
    multiply(scratch->y, scratch->rows, job, at);
    if (linear->epilogue == MR_EPILOGUE_GLU) {
        tile second = at;
        second.first_row += job->n_outputs;
        multiply(scratch->up, scratch->rows, job, second);
    }

    for (int32_t t = 0; t < at.n_tokens; t++) {
        float *y = scratch->y[t];
        size_t token = at.first_token + t;
        if (linear->epilogue == MR_EPILOGUE_GLU && linear->glu == MR_GLU_SILU) {
            job->cpu->kernels->swiglu(y, scratch->up[t], at.n_rows);
        } else if (linear->epilogue == MR_EPILOGUE_GLU) {
            for (int32_t r = 0; r < at.n_rows; r++)
                y[r] = mr_apply_glu(linear->glu, y[r], scratch->up[t][r]);
        } else if (linear->epilogue == MR_EPILOGUE_RELU2) {
            for (int32_t r = 0; r < at.n_rows; r++) y[r] = y[r] < 0 ? 0 : y[r] * y[r];
        } else if (linear->epilogue == MR_EPILOGUE_ADD) {
            float before[TILE_ROWS];
            mr_read_values(before, job->operands->dst, &job->op->dst, token, at.first_row,
                           at.n_rows);
            for (int32_t r = 0; r < at.n_rows; r++) y[r] += before[r];
        } else {
            mr_apply_cap(y, at.n_rows, linear->cap);
        }
        mr_write_values(job->operands->dst, &job->op->dst, token, at.first_row, y, at.n_rows);
    }
}

mr_cpu_scratch_size mr_cpu_gemm_scratch(size_t n_tokens, size_t width, size_t n_own_copies)
{
    return (mr_cpu_scratch_size){.shared = (1 + n_own_copies) * n_tokens * width,
                                 .per_worker = sizeof(tile_scratch) / sizeof(float) +
                                               DEQUANTIZED_ROWS * width};
}

static mr_cpu_scratch_size scratch_size(const mr_op *op, const mr_limits *limits)
{
    const mr_linear_op *linear = &op->linear;
    size_t n_copies = 0;
    for (int32_t p = 0; p < linear->n_parts; p++) n_copies += needs_own_x(linear, linear->parts[p]);
    return mr_cpu_gemm_scratch(linear->logit_rows ? limits->logit_rows : limits->tokens,
                               linear->parts[0]->columns, n_copies);
}

static void run_linear(mr_cpu *cpu, const mr_op *op, const mr_operands *operands,
                       const mr_batch *batch)
{
    const mr_linear_op *linear = &op->linear;
    linear_job job = {.cpu = cpu,
                      .op = op,
                      .operands = operands,
                      .batch = batch,
                      .n_tokens = linear->logit_rows ? batch->n_logit_rows : batch->n_tokens,
                      .n_columns = linear->parts[0]->columns,
                      .x = cpu->scratch};
    size_t n_copies = 1, x_size = (size_t)job.n_tokens * job.n_columns;
    for (int32_t p = 0; p < linear->n_parts; p++) {
        job.part_x[p] = needs_own_x(linear, linear->parts[p]) ? job.x + n_copies++ * x_size : job.x;
        job.n_outputs += linear->parts[p]->rows;
    }
    if (linear->epilogue == MR_EPILOGUE_GLU) job.n_outputs /= 2;

    size_t n_tiles =
        (size_t)MR_DIVIDE_UP(job.n_tokens, TILE_TOKENS) * MR_DIVIDE_UP(job.n_outputs, TILE_ROWS);
    mr_pool_run_guided(cpu->pool, job.n_tokens, make_x, &job);
    mr_pool_run_guided(cpu->pool, n_tiles, compute_tile, &job);
}

const mr_cpu_operator mr_cpu_linear_operator = {scratch_size, run_linear};
