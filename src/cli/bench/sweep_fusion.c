/* Times RMSNorm or a GLU followed by a quantiser, as two operators and fused into one. */
#include "cli/bench/sweep.h"

enum { MOST_ROWS = 2, MOST_COLUMNS = 4096 };
enum { ROWS_BYTES = sizeof(uint16_t) * MOST_ROWS * MOST_COLUMNS };

static const int32_t widths[] = {2816, MOST_COLUMNS};

static const struct {
    const char *name;
    mr_gating gating;
} steps[] = {{"norm", MR_GATING_NONE}, {"silu", MR_GATING_SILU}, {"gelu", MR_GATING_GELU_TANH}};

static const struct {
    const char *name;
    mr_quantizer quantizer;
} quantizers[] = {{"nvfp4", MR_QUANTIZER_NVFP4}, {"fp8", MR_QUANTIZER_FP8_TOKEN}};

enum { N_FUSIONS = MR_COUNT(steps) * MR_COUNT(quantizers) * MR_COUNT(widths) };

typedef struct fusion {
    const char *step_name, *quantizer_name;
    int32_t columns;
    mr_operator *step, *quantizer, *fused;
} fusion;

typedef struct fusion_sweep {
    cli_sweep *sweep;
    fusion fusions[N_FUSIONS];
    void *inputs; /* each copy is a gate's rows and then an up's */
    void *between, *codes, *scales;
    const fusion *current;
    int32_t n_rows;
} fusion_sweep;

static mr_status prepare(fusion *f, mr_context *context, size_t index, mr_error *err)
{
    size_t width = index % MR_COUNT(widths), step = index / MR_COUNT(widths) % MR_COUNT(steps);
    size_t quantizer = index / MR_COUNT(widths) / MR_COUNT(steps);
    *f = (fusion){steps[step].name, quantizers[quantizer].name, .columns = widths[width]};
    float weight[MOST_COLUMNS];
    for (int i = 0; i < MOST_COLUMNS; i++) weight[i] = 0.5f + (float)(mr_mix(i) >> 56) / 256;

    mr_rows_options first = {.size = sizeof first, .columns = f->columns, .max_tokens = MOST_ROWS};
    mr_rows_options second = first;
    first.gating = steps[step].gating;
    if (!first.gating) first.norm = (mr_rms_norm){weight, 1e-6f};
    mr_rows_options both = first;
    second.quantizer = both.quantizer = quantizers[quantizer].quantizer;
    second.scale = both.scale = 0.25f;
    MR_TRY(mr_rows_prepare(&f->step, context, &first, err));
    MR_TRY(mr_rows_prepare(&f->quantizer, context, &second, err));
    return mr_rows_prepare(&f->fused, context, &both, err);
}

static mr_operator_arguments fused_arguments(const fusion_sweep *s, int32_t copy)
{
    const char *input = (const char *)s->inputs + (size_t)copy * 2 * ROWS_BYTES;
    return (mr_operator_arguments){.size = sizeof(mr_operator_arguments),
                                   .n_tokens = s->n_rows,
                                   .input = input,
                                   .up = input + ROWS_BYTES,
                                   .output = s->codes,
                                   .output_scales = s->scales};
}

static mr_status run_fused(void *user, int32_t copy, mr_error *err)
{
    const fusion_sweep *s = user;
    mr_operator_arguments arguments = fused_arguments(s, copy);
    return mr_operator_run(s->current->fused, &arguments, err);
}

static mr_status run_separate(void *user, int32_t copy, mr_error *err)
{
    const fusion_sweep *s = user;
    mr_operator_arguments first = fused_arguments(s, copy), second = first;
    second.input = first.output = s->between;
    MR_TRY(mr_operator_run(s->current->step, &first, err));
    return mr_operator_run(s->current->quantizer, &second, err);
}

static mr_status measure(fusion_sweep *s, int32_t n_copies, mr_error *err)
{
    const fusion *f = s->current;
    double separate, fused;
    MR_TRY(cli_sweep_time(&separate, s->sweep, s->sweep->context, n_copies, run_separate, s, err));
    MR_TRY(cli_sweep_time(&fused, s->sweep, s->sweep->context, n_copies, run_fused, s, err));
    return cli_sweep_add(s->sweep,
                         json_pack("{s:s, s:s, s:i, s:i, s:f, s:f, s:f}", "step", f->step_name,
                                   "quantizer", f->quantizer_name, "rows", s->n_rows, "columns",
                                   f->columns, "separate_us", separate, "fused_us", fused,
                                   "speedup", separate / fused),
                         err);
}

static mr_status run_fusions(fusion_sweep *s, mr_error *err)
{
    mr_context *context = s->sweep->context;
    int32_t n_copies = cli_sweep_copies(s->sweep, (size_t)2 * ROWS_BYTES);
    size_t scale_bytes = mr_quantizer_scale_bytes(MR_QUANTIZER_NVFP4, MOST_ROWS, MOST_COLUMNS);
    for (size_t i = 0; i < N_FUSIONS; i++) MR_TRY(prepare(&s->fusions[i], context, i, err));
    MR_TRY(cli_sweep_random(&s->inputs, s->sweep, (size_t)n_copies * 2 * ROWS_BYTES, err));
    MR_TRY(mr_context_allocate(&s->between, context, ROWS_BYTES, err));
    MR_TRY(mr_context_allocate(&s->codes, context, ROWS_BYTES, err));
    MR_TRY(mr_context_allocate(&s->scales, context, scale_bytes, err));

    for (s->current = s->fusions; s->current < s->fusions + N_FUSIONS; s->current++)
        for (s->n_rows = 1; s->n_rows <= MR_MIN(MOST_ROWS, s->sweep->max_tokens); s->n_rows++)
            MR_TRY(measure(s, n_copies, err));
    return MR_OK;
}

mr_status cli_sweep_fusion(cli_sweep *sweep, mr_error *err)
{
    fusion_sweep s = {.sweep = sweep};
    mr_status status = run_fusions(&s, err);
    for (size_t i = 0; i < N_FUSIONS; i++) {
        mr_operator_free(s.fusions[i].step);
        mr_operator_free(s.fusions[i].quantizer);
        mr_operator_free(s.fusions[i].fused);
    }
    void *memory[] = {s.inputs, s.between, s.codes, s.scales};
    for (size_t i = 0; i < MR_COUNT(memory); i++) mr_context_release(sweep->context, memory[i]);
    return status;
}
