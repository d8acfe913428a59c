/* Builds a program: loads the weights, chooses the types and has the operators laid out. */
#include "model/program.h"

#include "backend/backend.h"
#include "base/error.h"
#include "model/handle.h"
#include "program/cost.h"

/* The stored matrices know better than the config, which conversions often leave as it was. */
static mr_float_type sixteen_bit_type(const mr_weight *embedding, mr_float_type declared)
{
    bool quantized = mr_code_is_quantized(embedding->code);
    return (quantized ? declared == MR_F16 : embedding->code == MR_CODE_F16) ? MR_F16 : MR_BF16;
}

static mr_status load_weights(mr_model_program *built, const mr_model *model,
                              const mr_tensor_table *tensors, bool sizes_only,
                              const mr_program_options *options, mr_error *err)
{
    struct mr_random_weight *made = NULL;
    mr_buffer scratch = {0};
    mr_weights_request request = {
        .source = {.dialect = model->dialect,
                   .tensors = tensors,
                   .plain_type = model->architecture.declared_type,
                   .arena = &built->arena,
                   .scratch = &scratch,
                   .sizes_only = sizes_only,
                   .made = &made},
        .quantize = options->quantize,
        .kv_scales = options->kv_dtype == MR_KV_FP8,
        .random_on_host = !model->folder && !sizes_only,
    };
    if (!sizes_only) MR_TRY(mr_pool_create(&request.source.pool, 0, err));
    mr_status status = mr_model_weights_load(&built->weights, &model->architecture, &request, err);
    mr_pool_free(request.source.pool);
    mr_buffer_release(&scratch);
    return status;
}

static mr_status lay_out(mr_model_program *built, const mr_architecture *architecture,
                         const mr_program_options *options, mr_error *err)
{
    built->activation_type =
        options->for_gpu ? sixteen_bit_type(built->weights.embedding, architecture->declared_type)
                         : MR_F32;
    built->cache_type = options->kv_dtype == MR_KV_FP8 ? MR_E4M3 : built->activation_type;
    built->program = (mr_program){
        .vocabulary = architecture->vocabulary,
        .block_size = options->block_size ? options->block_size : MR_DEFAULT_BLOCK_SIZE,
    };
    return mr_lay_out_operators(built, architecture, options, err);
}

static mr_status check_for_gpu(const mr_program *program, mr_error *err)
{
    for (int32_t i = 0; i < program->n_ops; i++) MR_TRY(mr_cuda_check_op(&program->ops[i], err));
    return MR_OK;
}

mr_status mr_model_program_build(mr_model_program **out, const mr_model *model,
                                 const mr_tensor_table *tensors, bool sizes_only,
                                 const mr_program_options *options, mr_error *err)
{
    *out = NULL;
    if (model->load_error.status != MR_OK) return mr_fail_again(err, &model->load_error);
    MR_TRY(mr_dialect_check_activations(model->dialect, options->activations, err));
    mr_model_program *built = mr_alloc(1, sizeof *built);
    if (!built) return mr_fail_memory(err);

    mr_status status = load_weights(built, model, tensors, sizes_only, options, err);
    if (status == MR_OK) status = lay_out(built, &model->architecture, options, err);
    if (status == MR_OK && options->for_gpu) status = check_for_gpu(&built->program, err);
    if (status == MR_OK)
        *out = built;
    else
        mr_program_free(&built->program);
    return status;
}

mr_status mr_program_build(mr_program **out, const mr_model *model,
                           const mr_program_options *options, mr_error *err)
{
    *out = NULL;
    if (model->load_error.status != MR_OK) return mr_fail_again(err, &model->load_error);
    if (!options->random_weights && !model->checkpoint)
        return mr_fail(err, MR_ERR_ARGUMENT,
                       "the model was opened without its weights, so it can only run random ones");
    const mr_tensor_table *tensors =
        options->random_weights ? NULL : mr_checkpoint_tensors(model->checkpoint);
    mr_model_program *built;
    /* Quantising is slow, so a GPU gets the chance to refuse before it. */
    if (options->for_gpu && options->quantize != MR_QUANTIZE_NONE) {
        MR_TRY(mr_model_program_build(&built, model, tensors, true, options, err));
        mr_program_free(&built->program);
    }
    MR_TRY(mr_model_program_build(&built, model, tensors, false, options, err));
    *out = &built->program;
    return MR_OK;
}

void mr_program_free(mr_program *program)
{
    mr_model_program *built = (mr_model_program *)program;
    if (!built) return;
    mr_arena_release(&built->arena);
    mr_free(built);
}

mr_status mr_program_check_options(const mr_program *program, const mr_engine_options *options,
                                   mr_error *err)
{
    if (program->state_bytes && options->speculate != MR_SPECULATE_OFF)
        return mr_fail(err, MR_ERR_UNSUPPORTED,
                       "this model has recurrent state, which cannot take back a rejected draft; "
                       "leave --speculate off");
    if (program->state_bytes && options->deterministic)
        return mr_fail(err, MR_ERR_UNSUPPORTED,
                       "this model has gated-delta layers, which round differently in prefill and "
                       "in decode; leave --deterministic off");
    if (options->deterministic && options->attention == MR_ATTENTION_SPLIT)
        return mr_fail(err, MR_ERR_ARGUMENT,
                       "--deterministic never splits a context; leave --attention at auto");
    return MR_OK;
}

void mr_program_weight_bytes(uint64_t *held, uint64_t *per_step, const mr_program *program)
{
    const mr_model_program *built = (const mr_model_program *)program;
    bool on_gpu = built->activation_type != MR_F32;
    *held = built->weights.bytes + mr_program_matrix_bytes(program, on_gpu) -
            mr_program_matrix_bytes(program, false);
    *per_step = built->weights.bytes - built->weights.idle_bytes;
}
