/* What the rest of the library needs from an mr_model. */
#pragma once

#include "program/op.h"
#include "text/chat.h"
#include "text/tokenizer.h"

/* A model with no files, and so no text. Its random weights are made on the host, so that they are
 * the same on every device. */
mr_status mr_model_from_config(mr_model **out, json_t *config, mr_error *err);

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

typedef struct mr_program_options {
    bool for_gpu; /* values and cache in the checkpoint's 16-bit type, rather than f32 */
    bool has_fp8; /* decides MR_ACTIVATIONS_AUTO */
    bool random_weights;
    int32_t context, block_size; /* 0 for the default */
    mr_kv_dtype kv_dtype;
    mr_quantize quantize;
    mr_activations activations;
} mr_program_options;

/* Finds and checks every weight, and lays the model out as operators; with `for_gpu`, only as those
 * that a GPU runs. The model must outlive the program. */
mr_status mr_program_build(mr_program **out, const mr_model *model,
                           const mr_program_options *options, mr_error *err);
void mr_program_free(mr_program *program);

/* Refuses the options that cannot be honoured for this program. */
mr_status mr_program_check_options(const mr_program *program, const mr_engine_options *options,
                                   mr_error *err);

/* The bytes of all weights as their device holds them, and the stored bytes of those that decoding
 * one token reads. */
void mr_program_weight_bytes(uint64_t *held, uint64_t *per_step, const mr_program *program);
