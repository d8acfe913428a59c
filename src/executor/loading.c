#include "executor/loading.h"

mr_program_options mr_program_options_from(const mr_engine_options *options, bool for_gpu,
                                           bool has_fp8)
{
    return (mr_program_options){
        .for_gpu = for_gpu,
        .has_fp8 = has_fp8,
        .random_weights = options->random_weights,
        .place = {.n_ranks = options->one_rank ? options->tensor_parallel_size : 1,
                  .whole_experts = options->expert_parallel,
                  .alone = options->one_rank},
        .context = options->context,
        .block_size = options->block_size,
        .kv_dtype = options->kv_dtype,
        .quantize = options->quantize,
        .activations = options->activations,
        .speculate = options->speculate,
        .draft = options->draft,
        .draft_tokens = options->draft_tokens,
        .check_op = for_gpu ? mr_cuda_check_op : NULL,
    };
}

bool mr_head_is_optional(const mr_model *model, const mr_engine_options *options)
{
    return options->speculate == MR_SPECULATE_AUTO && !options->draft &&
           mr_model_has_mtp(model, options->random_weights);
}

size_t mr_memory_cap(const mr_device *device, const mr_engine_options *options, int32_t n_sharing)
{
    if (options->memory_share == 0) return options->memory;
    double all = (double)options->memory_share * (double)device->total_memory;
    size_t share = (size_t)MR_MAX(1, all / n_sharing);
    return options->memory ? MR_MIN(options->memory, share) : share;
}

mr_loaded_sizes mr_loaded_sizes_of(const mr_runner *runner, const mr_program *program, bool on_gpu)
{
    mr_loaded_sizes sizes = {.weight_bytes = mr_held_weight_bytes(program, on_gpu)};
    for (int32_t g = 0; g < program->n_groups; g++)
        sizes.page_bytes[g] = program->groups[g].page_bytes;
    sizes.page_bytes[MR_STATE_POOL] = program->state_bytes;
    for (int32_t p = 0; p < MR_MAX_POOLS; p++) sizes.n_pages[p] = mr_runner_cache_pages(runner, p);
    return sizes;
}
