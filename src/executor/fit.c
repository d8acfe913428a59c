#include "executor/fit.h"

#include "backend/backend.h"
#include "base/error.h"

/* A suggestion leaves room for the context that was asked for, or else for this. */
enum { MODEST_CONTEXT = 4096 };

/* A window may straddle one more page. */
uint64_t mr_sequence_cache_bytes(const mr_program *program, int32_t tokens)
{
    uint64_t bytes = 0, pages = MR_DIVIDE_UP((uint64_t)tokens, program->block_size);
    for (int32_t i = 0; i < program->n_groups; i++) {
        const mr_cache_group *group = &program->groups[i];
        uint64_t seen = MR_DIVIDE_UP((uint64_t)group->window, program->block_size) + 1;
        bytes += (group->window ? MR_MIN(seen, pages) : pages) * group->page_bytes;
    }
    return bytes;
}

uint64_t mr_needed_bytes(const mr_program *program, bool on_gpu, int32_t tokens)
{
    return mr_held_weight_bytes(program, on_gpu) +
           (on_gpu ? 0 : mr_program_host_bytes(program).stored) + program->state_bytes +
           mr_sequence_cache_bytes(program, tokens);
}

/* What rank 0 needs, whose share is the largest; or 0 if the model cannot be cut so. */
static uint64_t needed_by_rank(const mr_model *model, mr_checkpoints checkpoints,
                               mr_program_options options, int32_t n_ranks)
{
    mr_program *program;
    mr_error ignored;
    options.sizes_only = true, options.place.n_ranks = n_ranks;
    if (mr_program_build_from(&program, model, checkpoints, &options, &ignored) != MR_OK) return 0;
    uint64_t bytes = mr_needed_bytes(program, options.for_gpu,
                                     options.context ? options.context : MODEST_CONTEXT);
    mr_program_free(program);
    return bytes;
}

void mr_suggest_ranks(mr_error *err, const mr_model *model, mr_checkpoints checkpoints,
                      mr_program_options options, int32_t n_ranks, size_t memory)
{
    /* The rest is for buffers, CUDA graphs and NCCL. */
    uint64_t room = MR_MAX(memory - memory / 8, 1);
    uint64_t least = MR_DIVIDE_UP(needed_by_rank(model, checkpoints, options, 1), room);
    for (uint64_t n = least; err && n > 0 && n <= MR_MAX_RANKS; n++) {
        uint64_t needed = needed_by_rank(model, checkpoints, options, (int32_t)n);
        if (needed > room) continue;
        if (needed == 0 || n <= (uint64_t)n_ranks) return;
        mr_error why = *err;
        mr_error_set(err, why.status,
                     "%s. It would fit %d such GPUs, with --tensor-parallel-size %d", why.message,
                     (int)n, (int)n);
        return;
    }
}
