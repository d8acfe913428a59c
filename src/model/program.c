/* From an opened model to its program: opens the source of its weights, and builds the decoder. */
#include "model/decoder.h"
#include "model/handle.h"

/* A page holds a slice for each layer of its pool, so its size is known only at the end. */
static void set_page_sizes(mr_builder *b)
{
    const mr_program *program = b->program;
    for (mr_op *op = b->ops; op < b->ops + program->n_ops; op++) {
        mr_cache_layout *cache = (mr_cache_layout *)mr_op_cache(op);
        if (!cache) continue;
        cache->page_bytes = cache->pool == MR_STATE_POOL ? program->state_bytes
                                                         : program->groups[cache->pool].page_bytes;
    }
}

static mr_status build(mr_program *program, const mr_architecture *architecture, mr_source *source,
                       const mr_program_options *options)
{
    int32_t n_layers = architecture->n_layers;
    mr_builder b = {architecture,
                    options,
                    source,
                    program,
                    .ops = mr_source_alloc(source, MR_DECODER_OPS(n_layers), sizeof(mr_op)),
                    .layer_caches = mr_source_alloc(source, n_layers, sizeof(mr_cache_layout))};
    if (!b.ops || !b.layer_caches) return MR_ERR_MEMORY;
    program->ops = b.ops;
    program->vocabulary = architecture->vocabulary;
    program->block_size = options->block_size ? options->block_size : MR_DEFAULT_BLOCK_SIZE;
    MR_TRY(mr_build_decoder(&b));
    if (source->type->finish) MR_TRY(source->type->finish(source));
    set_page_sizes(&b);
    program->parameters = source->parameters, program->stored_bytes = source->bytes;
    for (int32_t i = 0; options->check_op && i < program->n_ops; i++)
        MR_TRY(options->check_op(&program->ops[i], source->err));
    return MR_OK;
}

mr_status mr_program_build_from(mr_program **out, const mr_model *model,
                                const mr_checkpoint *checkpoint, bool sizes_only,
                                const mr_program_options *options, mr_error *err)
{
    *out = NULL;
    MR_TRY(mr_dialect_check_activations(model->dialect, options->activations, err));
    mr_program *program = mr_alloc(1, sizeof *program);
    if (!program) return mr_fail_memory(err);

    const mr_architecture *architecture = &model->architecture;
    mr_buffer scratch = {0};
    mr_source source = {
        .context = {.dialect = model->dialect,
                    .tensors = checkpoint ? mr_checkpoint_tensors(checkpoint) : NULL,
                    .plain_type = architecture->declared_type,
                    .arena = &program->arena,
                    .scratch = &scratch,
                    .sizes_only = sizes_only},
        .quantize = options->quantize,
        .err = err,
        .family = architecture->family,
        .n_layers = architecture->n_layers,
        .width = architecture->width,
        .top_k = mr_top_k_experts(architecture),
        .offset_norms = architecture->offset_norms};
    bool on_host = !model->folder && !sizes_only;
    mr_status status = checkpoint ? mr_source_open_folder(&source)
                                  : mr_source_open_random(&source, model->config, on_host);
    if (status == MR_OK && !sizes_only) status = mr_pool_create(&source.context.pool, 0, err);
    if (status == MR_OK) status = build(program, architecture, &source, options);
    mr_pool_free(source.context.pool);
    mr_buffer_release(&scratch);
    if (status == MR_OK)
        *out = program;
    else
        mr_program_free(program);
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
    const mr_checkpoint *checkpoint = options->random_weights ? NULL : model->checkpoint;
    /* Quantising is slow, so the device gets the chance to refuse before it. */
    if (options->check_op && options->quantize != MR_QUANTIZE_NONE) {
        MR_TRY(mr_program_build_from(out, model, checkpoint, true, options, err));
        mr_program_free(*out);
    }
    return mr_program_build_from(out, model, checkpoint, false, options, err);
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
