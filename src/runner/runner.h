/* The model runner: runs a program on a device, a step at a time. It owns the activation buffers
 * and the cache's memory; which sequence holds which page or state is the engine's business. One
 * thread uses it at a time.
 *
 * A step is mr_runner_forward() and then mr_runner_sample(). To keep a GPU busy, queue the forward
 * pass of step n + 1 before mr_runner_collect() of step n, and sample n + 1 after that. Its
 * penalties and token masks can then depend on the tokens of step n.
 *
 * Where a model has several ranks, each has a runner, and all run the same steps. Those of the last
 * pipeline stage also make the same calls to sample and to read drafts and logits. Only the one for
 * which mr_is_sampler() holds is given samples, and collects them. */
#pragma once

#include "runner/step.h"

typedef struct mr_runner mr_runner;

/* Uploads the weights and prepares every operator. `memory` caps weights, buffers and cache
 * together; 0 means most of what the device has free. The program outlives the runner. */
mr_status mr_runner_create(mr_runner **out, mr_device *device, const mr_program *program,
                           const mr_limits *limits, size_t memory, mr_error *err);
void mr_runner_free(mr_runner *runner);

/* The bytes that all pools of the cache together may grow to. */
size_t mr_runner_cache_budget(const mr_runner *runner);

/* A pool's share of the budget, in pages or states, the spare one included; 0 if it is not in use.
 */
int32_t mr_runner_cache_pages(const mr_runner *runner, int32_t pool);

/* Tries to make pages 0 to wanted - 1 of a pool usable, and returns how many are now, which may be
 * more. Fewer means that the budget or the device is full. */
int32_t mr_runner_grow_cache(mr_runner *runner, int32_t pool, int32_t wanted);

/* Captures the CUDA graph of every batch bucket now, instead of at its first use. */
mr_status mr_runner_warm(mr_runner *runner, mr_error *err);

/* Checks the step (limits, token ids, pages mapped, no slot or state written twice) and queues it.
 * Sequences of one token come first. Rows of logits are numbered in the order of the sequences.
 * The step is copied. The CPU, which has no queue, defers the work until its result is asked for,
 * so that collecting the step before is not delayed. */
mr_status mr_runner_forward(mr_runner *runner, const mr_step_sequence *sequences,
                            int32_t n_sequences, mr_error *err);

/* The same for a round (mr_round), which is an ordinary step if `n_drafts` is 0. Each sequence
 * gives only its anchor, and gets 1 + n_drafts rows of logits. */
mr_status mr_runner_forward_round(mr_runner *runner, const mr_step_sequence *sequences,
                                  int32_t n_sequences, int32_t n_drafts, mr_error *err);

/* Waits for the drafts, though not for their verification, of a round in which the program drafted.
 * They go to drafts[n_sequences][MR_MAX_DRAFTS]. */
mr_status mr_runner_read_drafts(int32_t *drafts, mr_runner *runner, mr_error *err);

/* Queues the sampling of rows, perhaps none, of the last forward pass. They are copied. A round
 * needs this call to end it. */
mr_status mr_runner_sample(mr_runner *runner, const mr_sample *samples, int32_t n_samples,
                           mr_error *err);

/* Waits for the last mr_runner_sample(), and gives a result for each sample. */
mr_status mr_runner_collect(mr_sample_result *results, mr_runner *runner, mr_error *err);

/* Waits for the last forward pass, and copies rows of its logits. */
mr_status mr_runner_read_logits(float *logits, mr_runner *runner, int32_t first_row, int32_t n_rows,
                                mr_error *err);

/* Times the operators of this step, those of one name together, as mr_engine_profile() describes.
 * Overwrites the step's pages and states with random values. Involves no other rank. */
mr_status mr_runner_profile(json_t **out, mr_runner *runner, const mr_step_sequence *sequences,
                            int32_t n_sequences, mr_error *err);

/* Runs a step of one sequence, and gives what mr_engine_measure_routing() describes. */
mr_status mr_runner_measure_routing(double *busiest, mr_runner *runner,
                                    const mr_step_sequence *sequence, mr_error *err);
