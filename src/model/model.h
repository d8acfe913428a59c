/* What the rest of the library needs from an mr_model. */
#pragma once

#include "checkpoint/checkpoint.h"
#include "program/program.h"
#include "text/chat.h"
#include "text/tokenizer.h"

/* A model with no files, and so no tokenizer. Its random weights are made on the host, so that they
 * are the same on every device. */
mr_status mr_model_from_config(mr_model **out, json_t *config, mr_error *err);

/* For a rank: the model that another process has opened, by its `config`, which has any overrides.
 * It has no tokenizer and no generation settings, and the hub is not asked. `folder` may be NULL.
 */
mr_status mr_model_reopen(mr_model **out, const char *folder, json_t *config, bool with_weights,
                          mr_error *err);

/* These wait for the files to be parsed, which mr_model_open() starts on a thread of its own.
 * What they give lives as long as the model. */
mr_status mr_model_tokenizer(const mr_tokenizer **out, mr_model *model, mr_error *err);
mr_status mr_model_chat_template(const mr_chat_template **out, mr_model *model, mr_error *err);

typedef struct mr_model_facts {
    int32_t vocabulary;  /* logits in a row */
    int32_t max_context; /* positions that the model was made for */
    /* A longer context than this changes how the model treats even its early positions. */
    int32_t default_context;
    const int32_t *end_tokens; /* all that its config files name, and its tokenizer's */
    int32_t n_end_tokens;
} mr_model_facts;

/* Fails, with the reason, for a model that we do not run. Waits for the tokenizer. */
mr_status mr_model_read_facts(mr_model_facts *facts, mr_model *model, mr_error *err);

/* The same without the end tokens, so that weights can load while the tokenizer is parsed. */
mr_status mr_model_read_sizes(mr_model_facts *facts, const mr_model *model, mr_error *err);

/* Whether MR_SPECULATE_AUTO finds an MTP head, usable or not. */
bool mr_model_has_mtp(const mr_model *model, bool random_weights);

typedef struct mr_program_options {
    bool for_gpu; /* values and cache in the checkpoint's 16-bit type, rather than f32 */
    bool has_fp8; /* decides MR_ACTIVATIONS_AUTO */
    bool random_weights;
    bool sizes_only; /* the weights are checked, but the program can only be measured */
    mr_place place;  /* zeros for the whole model; with one stage, its layers may be left out */
    int32_t context, block_size; /* 0 for the default */
    mr_kv_dtype kv_dtype;
    mr_quantize quantize;
    mr_activations activations;
    /* Speculation. MR_SPECULATE_AUTO takes the checkpoint's MTP head if it has one, and without a
     * drafter leaves the program with no rounds. `draft` is NULL or outlives the program. */
    mr_speculate speculate;
    const mr_model *draft;
    int32_t draft_tokens; /* 0 for the drafter's default */
    /* Refuses an operator that the device does not run. NULL accepts all. */
    mr_status (*check_op)(const mr_op *op, mr_error *err);
} mr_program_options;

/* Finds and checks every weight, and lays the model out as operators. A weight of a layer that is
 * left over is an error too. The model must outlive the program. */
mr_status mr_program_build(mr_program **out, const mr_model *model,
                           const mr_program_options *options, mr_error *err);

/* Where a program's weights are. NULL stands for random ones. */
typedef struct mr_checkpoints {
    const mr_checkpoint *target, *draft;
} mr_checkpoints;

/* Those that mr_program_build() reads. */
mr_checkpoints mr_checkpoints_of(const mr_model *model, const mr_program_options *options);

/* The same as that for a model that can run, from any checkpoints. */
mr_status mr_program_build_from(mr_program **out, const mr_model *model, mr_checkpoints checkpoints,
                                const mr_program_options *options, mr_error *err);
