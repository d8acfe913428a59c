#include "model/speculation.h"

#include "model/handle.h"

/* Gives NULL for a model without a usable tokenizer, which still runs on token ids. */
static mr_status find_tokenizer(const mr_tokenizer **out, const mr_model *model, mr_error *err)
{
    *out = NULL;
    if (model->text.folder && mr_model_tokenizer(out, (mr_model *)model, NULL) == MR_ERR_MEMORY)
        return mr_fail_memory(err);
    return MR_OK;
}

/* The releases of one family add special tokens at the end, and give reserved ones names. */
static mr_status match_tokenizers(const mr_model *draft, const mr_model *target, mr_error *err)
{
    const mr_tokenizer *own, *other = NULL;
    MR_TRY(find_tokenizer(&own, draft, err));
    if (own) MR_TRY(find_tokenizer(&other, target, err));
    int32_t common = other ? MR_MIN(mr_tokenizer_size(own), mr_tokenizer_size(other)) : 0;
    for (int32_t id = 0; id < common; id++) {
        size_t length, other_length;
        const char *bytes = mr_tokenizer_bytes(&length, own, id);
        const char *other_bytes = mr_tokenizer_bytes(&other_length, other, id);
        if (length == other_length && mr_same_bytes(bytes, other_bytes, length)) continue;
        if (!mr_tokenizer_is_added(own, id) || !mr_tokenizer_is_added(other, id))
            return mr_fail(err, MR_ERR_ARGUMENT,
                           "its tokenizer differs from the model's, first at token %d; choose a "
                           "drafter with the same tokenizer",
                           id);
    }
    return MR_OK;
}

static mr_status match_draft(mr_speculation *out, const mr_model *draft, const mr_model *target,
                             mr_error *err)
{
    if (draft->load_error.status != MR_OK) return mr_fail_again(err, &draft->load_error);
    const mr_drafter *drafter = &out->drafter;
    out->drafter = draft->drafter.kind ? draft->drafter : mr_draft_model(&draft->architecture);
    if (drafter->kind->match)
        MR_TRY(drafter->kind->match(&out->features, drafter, &target->architecture, err));
    if (out->features.count && target->architecture.residual_multiplier != 1)
        return mr_fail(err, MR_ERR_UNSUPPORTED,
                       "it reads hidden states, which a model with a residual_multiplier does not "
                       "give; use a draft model or --speculate ngram");
    if (out->features.count && target->architecture.n_streams)
        return mr_fail(err, MR_ERR_UNSUPPORTED,
                       "it reads hidden states, which a model with hyper-connections does not "
                       "give; use a draft model or --speculate ngram");
    return match_tokenizers(draft, target, err);
}

static mr_status count_drafts(mr_speculation *out, const mr_program_options *options, mr_error *err)
{
    const mr_program_drafter *traits = &out->drafter.traits;
    if (!out->drafter.kind && options->speculate != MR_SPECULATE_NGRAM) return MR_OK;
    int32_t usual = traits->block_tokens ? traits->block_tokens - 1 : MR_DEFAULT_DRAFTS;
    out->max_drafts = options->draft_tokens ? options->draft_tokens : usual;
    if (!traits->block_tokens || out->max_drafts <= usual) return MR_OK;
    return mr_fail(err, MR_ERR_ARGUMENT,
                   "--draft-tokens is %d, but this %s drafter makes at most %d drafts; ask for no "
                   "more",
                   out->max_drafts, traits->name, usual);
}

mr_status mr_choose_speculation(mr_speculation *out, const mr_model *target,
                                const mr_tensor_table *tensors, const mr_program_options *options,
                                mr_arena *arena, mr_error *err)
{
    const mr_architecture *architecture = &target->architecture;
    *out = (mr_speculation){.owner = options->draft ? options->draft : target};
    if (options->draft) {
        mr_status status = match_draft(out, options->draft, target, err);
        if (status != MR_OK) mr_error_prefix(err, "the drafter");
        MR_TRY(status);
    } else if (options->speculate == MR_SPECULATE_MTP && architecture->n_streams) {
        return mr_fail(err, MR_ERR_UNSUPPORTED,
                       "the MTP head of a model with hyper-connections is not supported; use a "
                       "draft model or --speculate ngram");
    } else if (options->speculate == MR_SPECULATE_MTP ||
               (options->speculate == MR_SPECULATE_AUTO &&
                mr_mtp_exists(architecture, target->config, tensors))) {
        MR_TRY(mr_mtp_read(&out->drafter, architecture, target->config, tensors, arena, err));
    }
    return count_drafts(out, options, err);
}
