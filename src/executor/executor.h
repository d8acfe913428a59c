/* An executor runs a model for an engine: on one device in this process (local.c), or on several
 * ranks (parallel/group_executor.c). One thread uses it at a time. */
#pragma once

#include "model/model.h"
#include "runner/runner.h"

typedef struct mr_executor mr_executor;

typedef struct mr_executor_type {
    /* Sets `program`. Then load() puts the model on its devices, and sets the sizes. unload()
     * undoes both, even after a failure, so that other options can be tried. */
    mr_status (*build)(mr_executor *executor, const mr_engine_options *options, mr_error *err);
    mr_status (*load)(mr_executor *executor, const mr_engine_options *options,
                      const mr_limits *limits, mr_error *err);
    void (*unload)(mr_executor *executor);
    void (*free)(mr_executor *executor); /* whether or not it is loaded */
    /* Optional: tells other machines that the engine has failed, before it is freed. */
    void (*fail)(mr_executor *executor, const mr_error *why);

    /* These are as in runner.h. But with several pipeline stages, n_stages steps may be sampled and
     * not yet collected, and every token of a step must be known to the host. */
    int32_t (*grow_cache)(mr_executor *executor, int32_t pool, int32_t wanted);
    mr_status (*forward)(mr_executor *executor, const mr_step_sequence *sequences,
                         int32_t n_sequences, int32_t n_drafts, mr_error *err);
    mr_status (*read_drafts)(int32_t *drafts, mr_executor *executor, mr_error *err);
    mr_status (*sample)(mr_executor *executor, const mr_sample *samples, int32_t n_samples,
                        mr_error *err);
    mr_status (*collect)(mr_sample_result *results, mr_executor *executor, mr_error *err);
    mr_status (*read_logits)(float *logits, mr_executor *executor, int32_t first_row,
                             int32_t n_rows, mr_error *err);

    mr_status (*profile)(json_t **out, mr_executor *executor, const mr_step_sequence *sequences,
                         int32_t n_sequences, mr_error *err);
    mr_status (*measure_routing)(double *busiest, mr_executor *executor,
                                 const mr_step_sequence *sequence, mr_error *err);
    /* Of the devices that work on a step at the same time: those of one stage. */
    mr_status (*measure_bandwidth)(double *bytes_per_second, mr_executor *executor, mr_error *err);
    void (*mark_profiler)(mr_executor *executor, bool collect);
} mr_executor_type;

/* What a runner has made of its memory. */
typedef struct mr_loaded_sizes {
    uint64_t weight_bytes;
    uint64_t page_bytes[MR_MAX_POOLS];
    int32_t n_pages[MR_MAX_POOLS]; /* as mr_runner_cache_pages() */
} mr_loaded_sizes;

struct mr_executor {
    const mr_executor_type *type;
    const mr_model *model;
    int32_t n_stages;

    /* About the devices, as in mr_device. */
    char name[192];
    bool is_gpu, has_fp8;
    mr_error no_gpu, fallback;
    size_t memory; /* that the smallest of them may use */

    /* What steps are planned for. For several ranks it is the whole model, with only its sizes. */
    mr_program *program;
    mr_loaded_sizes sizes; /* bytes over all ranks, and pages that each of them has */

    mr_device *device; /* these two are NULL unless the model runs in this process */
    mr_runner *runner;
};

/* Its build() opens the device that the options name. */
mr_status mr_local_executor_create(mr_executor **out, const mr_model *model, mr_error *err);
