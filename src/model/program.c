/* From an opened model to its program: opens the sources of the weights, and builds the decoder and
 * any drafter. */
#include "model/decoder.h"
#include "model/handle.h"
#include "model/speculation.h"
#include "model/stages.h"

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

/* Opens a source that has what the target and its drafter share: the memory and the threads. */
static mr_status open_source(mr_source *source, const mr_model *model,
                             const mr_architecture *architecture, const mr_checkpoint *checkpoint)
{
    source->context.dialect = model->dialect;
    source->context.tensors = mr_checkpoint_tensors(checkpoint);
    source->context.plain_type = architecture->declared_type;
    source->family = architecture->family, source->spellings = architecture->spellings;
    source->n_layers = architecture->n_layers, source->width = architecture->width;
    source->top_k = mr_top_k_experts(architecture);
    for (const mr_layer *layer = architecture->layers;
         layer < architecture->layers + architecture->n_layers; layer++)
        if (layer->mixer == MR_MIXER_GATED_DELTA)
            source->delta_heads =
                (mr_delta_heads){layer->delta.n_key_heads, layer->delta.n_value_heads,
                                 layer->delta.key_size, layer->delta.value_size};
    source->offset_norms = architecture->offset_norms;
    bool on_host = !model->folder && !source->context.sizes_only;
    /* Measuring random weights is how a config alone is described, which a GGUF file's may be. */
    if (model->gguf && !checkpoint && !source->context.sizes_only)
        return mr_fail(source->err, MR_ERR_UNSUPPORTED,
                       "random weights take their format from a config.json, and %s is a GGUF "
                       "file; run it with its own weights",
                       model->folder);
    if (model->gguf && checkpoint) return mr_source_open_gguf(source, model->gguf);
    return checkpoint ? mr_source_open_folder(source)
                      : mr_source_open_random(source, model->config, on_host);
}

static mr_status start(mr_builder *b, const mr_model *model, const mr_checkpoint *checkpoint)
{
    mr_source *source = b->source;
    MR_TRY(mr_dialect_check_activations(model->dialect, b->options->activations, source->err));
    MR_TRY(open_source(source, model, b->architecture, checkpoint));
    b->attention = mr_source_alloc(source, b->architecture->n_layers, sizeof(mr_op *));
    b->pass_start = b->program->n_ops;
    return b->attention ? MR_OK : MR_ERR_MEMORY;
}

static mr_status finish(const mr_builder *b)
{
    return b->source->type->finish ? b->source->type->finish(b->source) : MR_OK;
}

static mr_status check_ops(const mr_builder *b, int32_t first, int32_t end)
{
    for (int32_t i = first; b->options->check_op && i < end; i++)
        MR_TRY(b->options->check_op(&b->ops[i], b->source->err));
    return MR_OK;
}

static mr_status build_target(mr_builder *b, const mr_model *model, const mr_checkpoint *checkpoint)
{
    mr_program *program = b->program;
    MR_TRY(start(b, model, checkpoint));
    MR_TRY(mr_build_decoder(b));
    MR_TRY(finish(b));
    program->parameters = b->source->parameters, program->stored_bytes = b->source->bytes;
    program->tied_head = b->head->linear.parts[0] == b->embedding.weight;
    program->idle_bytes = b->idle_bytes;
    return check_ops(b, 0, program->n_ops);
}

static mr_status build_drafter(const mr_builder *target, mr_source source,
                               const mr_speculation *chosen, const mr_checkpoint *checkpoint)
{
    const mr_drafter *drafter = &chosen->drafter;
    mr_program *program = target->program;
    mr_builder b = {&drafter->architecture,
                    target->options,
                    &source,
                    program,
                    target->ops,
                    .target = target,
                    .n_ranks = 1,
                    .whole_arena = target->whole_arena};
    if (target->n_ranks <= mr_most_ranks(b.architecture))
        b.rank = target->rank, b.n_ranks = target->n_ranks;
    source.part = drafter->kind->part;
    program->drafter = drafter->traits;
    MR_TRY(start(&b, chosen->owner, checkpoint));
    /* --quantize is about the target, and a drafter may be quantised already. */
    if (source.is_quantized || mr_dialect_quantizes(chosen->owner->dialect))
        source.quantize = MR_QUANTIZE_NONE;
    mr_build_elsewhere(&b, target->elsewhere);
    MR_TRY(drafter->kind->build(&b, drafter));
    MR_TRY(finish(&b));
    program->drafter.parameters = source.parameters, program->drafter.stored_bytes = source.bytes;
    return check_ops(&b, program->passes[MR_PASS_HEAD].end, program->n_ops);
}

static mr_status set_place(mr_program *program, mr_place place, mr_error *err)
{
    place.n_ranks = MR_MAX(place.n_ranks, 1), place.n_stages = MR_MAX(place.n_stages, 1);
    if (place.n_stages == 1) place.end_layer = program->cut_limits.n_layers;
    program->place = place;
    return mr_check_place(&place, &program->cut_limits, err);
}

/* Each source starts as a copy of `blank`. */
static mr_status build(mr_program *program, const mr_model *model, mr_checkpoints checkpoints,
                       const mr_source *blank, mr_arena *whole_arena,
                       const mr_program_options *options)
{
    mr_speculation chosen;
    MR_TRY(mr_choose_speculation(&chosen, model, mr_checkpoint_tensors(checkpoints.target), options,
                                 &program->arena, blank->err));
    program->cut_limits =
        mr_find_cut_limits(&model->architecture, &chosen.drafter.architecture, &chosen.features);
    MR_TRY(set_place(program, options->place, blank->err));
    size_t n_ops = MR_DECODER_OPS(model->architecture.n_layers) +
                   MR_DRAFTER_OPS(chosen.drafter.architecture.n_layers);
    mr_source source = *blank;
    mr_builder b = {&model->architecture,
                    options,
                    &source,
                    program,
                    mr_source_alloc(&source, n_ops, sizeof(mr_op)),
                    .features = chosen.features,
                    .rank = program->place.rank,
                    .n_ranks = program->place.n_ranks,
                    .whole_arena = whole_arena};
    if (!b.ops) return MR_ERR_MEMORY;
    program->ops = b.ops;
    program->vocabulary = model->architecture.vocabulary;
    program->block_size = options->block_size ? options->block_size : MR_DEFAULT_BLOCK_SIZE;
    program->max_drafts = chosen.max_drafts;

    MR_TRY(build_target(&b, model, checkpoints.target));
    if (chosen.drafter.kind) {
        mr_status status = build_drafter(&b, *blank, &chosen,
                                         options->draft ? checkpoints.draft : checkpoints.target);
        if (status != MR_OK)
            mr_error_prefix(blank->err, options->draft ? "the drafter" : "the MTP head");
        MR_TRY(status);
    }
    set_page_sizes(&b);
    MR_TRY(mr_program_list_weights(program, blank->err));
    return mr_keep_stage(&b);
}

mr_status mr_program_build_from(mr_program **out, const mr_model *model, mr_checkpoints checkpoints,
                                const mr_program_options *options, mr_error *err)
{
    *out = NULL;
    mr_program *program = mr_alloc(1, sizeof *program);
    if (!program) return mr_fail_memory(err);

    bool sizes_only = options->sizes_only;
    mr_buffer scratch = {0};
    mr_arena whole_arena = {0};
    mr_source blank = {
        .context = {.arena = &program->arena, .scratch = &scratch, .sizes_only = sizes_only},
        .quantize = options->quantize,
        .err = err};
    mr_status status = sizes_only ? MR_OK : mr_pool_create(&blank.context.pool, 0, err);
    if (status == MR_OK) status = build(program, model, checkpoints, &blank, &whole_arena, options);
    mr_pool_free(blank.context.pool);
    mr_buffer_release(&scratch);
    mr_arena_release(&whole_arena);
    if (status == MR_OK)
        *out = program;
    else
        mr_program_free(program);
    return status;
}

mr_checkpoints mr_checkpoints_of(const mr_model *model, const mr_program_options *options)
{
    if (options->random_weights) return (mr_checkpoints){0};
    return (mr_checkpoints){model->checkpoint, options->draft ? options->draft->checkpoint : NULL};
}

/* A model with a load error has no checkpoint either, but that error says more. */
static mr_status check_has_weights(const mr_model *model, const char *role, mr_error *err)
{
    if (model->checkpoint || model->load_error.status != MR_OK) return MR_OK;
    return mr_fail(err, MR_ERR_ARGUMENT,
                   "the %s was opened without its weights, so it can only run random ones", role);
}

mr_status mr_program_build(mr_program **out, const mr_model *model,
                           const mr_program_options *options, mr_error *err)
{
    *out = NULL;
    MR_TRY(mr_model_check_runs(model, err));
    mr_checkpoints checkpoints = mr_checkpoints_of(model, options);
    if (!options->random_weights) MR_TRY(check_has_weights(model, "model", err));
    if (!options->random_weights && options->draft)
        MR_TRY(check_has_weights(options->draft, "drafter", err));
    /* Quantising is slow, so the device gets the chance to refuse before it. */
    if (options->check_op && options->quantize != MR_QUANTIZE_NONE && !options->sizes_only) {
        mr_program_options dry = *options;
        dry.sizes_only = true;
        MR_TRY(mr_program_build_from(out, model, checkpoints, &dry, err));
        mr_program_free(*out);
    }
    return mr_program_build_from(out, model, checkpoints, options, err);
}
