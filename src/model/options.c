#include "model/options.h"

#include "base/error.h"
#include "base/memory.h"
#include "base/sized.h"
#include "program/op.h"

enum { LARGEST_BLOCK_SIZE = 4096, LARGEST_BATCH = 1024, LARGEST_QUEUE = 1 << 30 };

static mr_status read_parallel_sizes(mr_engine_options *options, mr_error *err)
{
    options->tensor_parallel_size = MR_MAX(options->tensor_parallel_size, 1);
    options->pipeline_parallel_size = MR_MAX(options->pipeline_parallel_size, 1);
    options->n_nodes = MR_MAX(options->n_nodes, 1);
    int32_t n_ranks = mr_count_ranks(options);
    if (n_ranks > MR_MAX_RANKS)
        return mr_fail(err, MR_ERR_ARGUMENT,
                       "the parallel sizes make %d ranks, but the limit is %d", n_ranks,
                       MR_MAX_RANKS);
    if (n_ranks % options->n_nodes != 0)
        return mr_fail(err, MR_ERR_ARGUMENT,
                       "--nnodes is %d, which does not divide the number of ranks, %d; that is "
                       "--tensor-parallel-size times --pipeline-parallel-size",
                       options->n_nodes, n_ranks);
    if (options->one_rank &&
        (!options->random_weights || options->pipeline_parallel_size > 1 || options->n_nodes > 1))
        return mr_fail(err, MR_ERR_ARGUMENT,
                       "--one-rank needs --random-weights, one pipeline stage and one machine");
    return MR_OK;
}

mr_status mr_read_engine_options(mr_engine_options *options, const mr_engine_options *given,
                                 mr_error *err)
{
    MR_TRY(mr_read_options(options, sizeof *options, given, err));
    const struct {
        const char *name;
        double value, high;
    } numbers[] = {
        {"memory_share", options->memory_share, 1},
        {"context", options->context, INT32_MAX},
        {"block_size", options->block_size, LARGEST_BLOCK_SIZE},
        {"prefill_chunk", options->prefill_chunk, INT32_MAX},
        {"max_batch", options->max_batch, LARGEST_BATCH},
        {"max_queue", options->max_queue, LARGEST_QUEUE},
        {"threads", options->threads, 4096},
        {"cuda_arch", options->cuda_arch, 999},
        {"attention", options->attention, MR_ATTENTION_SPLIT},
        {"attention_partition", options->attention_partition, INT32_MAX - 1},
        {"attention_threshold", options->attention_threshold, INT32_MAX},
        {"kv_dtype", options->kv_dtype, MR_KV_FP8},
        {"quantize", options->quantize, MR_QUANTIZE_NF4},
        {"activations", options->activations, MR_ACTIVATIONS_CHECKPOINT},
        {"tuning", options->tuning, MR_TUNING_FULL},
        {"speculate", options->speculate, MR_SPECULATE_MTP},
        {"draft_tokens", options->draft_tokens, MR_MAX_DRAFTS},
        {"tensor_parallel_size", options->tensor_parallel_size, MR_MAX_RANKS},
        {"pipeline_parallel_size", options->pipeline_parallel_size, MR_MAX_RANKS},
        {"n_nodes", options->n_nodes, MR_MAX_RANKS},
        {"master_port", options->master_port, UINT16_MAX},
        {"node_rank", options->node_rank, MR_MAX(options->n_nodes - 1, 0)},
    };
    for (size_t i = 0; i < MR_COUNT(numbers); i++)
        if (!(numbers[i].value >= 0 && numbers[i].value <= numbers[i].high))
            return mr_fail(err, MR_ERR_ARGUMENT, "%s is %.10g, but must be from 0 to %.10g",
                           numbers[i].name, numbers[i].value, numbers[i].high);
    if (options->deterministic && options->attention == MR_ATTENTION_SPLIT)
        return mr_fail(err, MR_ERR_ARGUMENT,
                       "--deterministic never splits a context; leave --attention at auto");
    if (options->draft &&
        (options->speculate == MR_SPECULATE_NGRAM || options->speculate == MR_SPECULATE_MTP))
        return mr_fail(err, MR_ERR_ARGUMENT,
                       "--draft and --speculate each name a drafter; give only one of them");
    return read_parallel_sizes(options, err);
}
