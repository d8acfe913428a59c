#include "executor/stages.h"

#include "base/error.h"

/* Adds up the matrices of the body, and of what follows it, by where they go. An embedding that a
 * tied head or a drafter reads is in the last stage too. */
typedef struct weight_bytes {
    double first_stage, layers, last_stage;
} weight_bytes;

static weight_bytes add_up(const mr_program *whole)
{
    weight_bytes sums = {.last_stage = (double)mr_program_matrix_bytes(whole)};
    mr_weight_field fields[MR_MAX_PARTS];
    int32_t head = whole->passes[MR_PASS_HEAD].first;
    for (const mr_op *op = whole->ops; op < whole->ops + head; op++) {
        bool embeds = op->kind == MR_OP_EMBED;
        for (int32_t i = 0, n = mr_op_weights(fields, op); i < n; i++) {
            const mr_weight *weights = *fields[i].weights;
            double bytes = (double)mr_weight_bytes(weights) * fields[i].count;
            *(embeds ? &sums.first_stage : &sums.layers) += bytes;
            if (!embeds || !mr_weights_are_used(weights, whole->ops + head, whole->n_ops - head))
                sums.last_stage -= bytes;
        }
    }
    return sums;
}

/* Gives out the layers one by one, each to the stage that is least full with it. */
static void balance(int32_t *counts, const mr_program *whole, int32_t n_stages,
                    const size_t *memory)
{
    const mr_cut_limits *limits = &whole->cut_limits;
    weight_bytes sums = add_up(whole);
    double layer = sums.layers / limits->n_layers, fixed[MR_MAX_RANKS] = {sums.first_stage};
    fixed[n_stages - 1] += sums.last_stage;

    for (int32_t s = 0; s < n_stages; s++) counts[s] = s < n_stages - 1 ? 1 : limits->last_layers;
    for (int32_t given = n_stages - 1 + limits->last_layers; given < limits->n_layers; given++) {
        int32_t best = 0;
        double fill[MR_MAX_RANKS];
        for (int32_t s = 0; s < n_stages; s++) {
            fill[s] = (fixed[s] + (counts[s] + 1) * layer) / (memory ? (double)memory[s] : 1);
            if (fill[s] < fill[best]) best = s;
        }
        counts[best]++;
    }
}

static mr_status check_counts(const int32_t *counts, int32_t n_stages, const mr_cut_limits *limits,
                              mr_error *err)
{
    int64_t total = 0;
    for (int32_t s = 0; s < n_stages; s++) {
        int32_t least = s < n_stages - 1 ? 1 : limits->last_layers;
        total += counts[s];
        if (counts[s] < least)
            return mr_fail(
                err, MR_ERR_ARGUMENT,
                "--stage-layers gives stage %d %d of the layers, but it needs %d or more%s", s,
                counts[s], least, least > 1 ? ", which share their KV cache" : "");
    }
    if (total == limits->n_layers) return MR_OK;
    return mr_fail(err, MR_ERR_ARGUMENT,
                   "--stage-layers adds up to %lld, but the model has %d layers", (long long)total,
                   limits->n_layers);
}

mr_status mr_divide_layers(int32_t *starts, const mr_program *whole,
                           const mr_engine_options *options, const size_t *memory, mr_error *err)
{
    int32_t n_stages = options->pipeline_parallel_size, balanced[MR_MAX_RANKS] = {0};
    const int32_t *counts = options->stage_layers ? options->stage_layers : balanced;
    if (!options->stage_layers) balance(balanced, whole, n_stages, memory);
    MR_TRY(check_counts(counts, n_stages, &whole->cut_limits, err));
    starts[0] = 0;
    for (int32_t s = 0; s < n_stages; s++) starts[s + 1] = starts[s] + counts[s];
    return MR_OK;
}
