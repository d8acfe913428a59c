#include "text/tokenizer/stages/post_processor.h"

#include "base/error.h"
#include "text/tokenizer/stages/stage.h"

enum { MAX_IDS = 1024 }; /* on either side of a text */

static mr_status push_id(mr_id_list *list, const json_t *id, const char *name, mr_error *err)
{
    json_int_t value = json_is_integer(id) ? json_integer_value(id) : -1;
    if (value < 0 || value >= MR_ID_LIMIT)
        return mr_fail(err, MR_ERR_FORMAT, "\"%s\" has no valid id", name);
    if (list->count == MAX_IDS)
        return mr_fail(err, MR_ERR_UNSUPPORTED, "it adds more than the limit of %d tokens",
                       MAX_IDS);
    mr_id_list_push(list, value);
    return list->failed ? mr_fail_memory(err) : MR_OK;
}

static mr_status push_special(mr_id_list *list, const json_t *step, const char *name, mr_error *err)
{
    const json_t *token = json_object_get(json_object_get(step, "special_tokens"), name);
    const json_t *ids = json_object_get(token, "ids");
    if (!json_is_array(ids))
        return mr_fail(err, MR_ERR_FORMAT, "\"%s\" is not among its special_tokens", name);
    for (size_t i = 0; i < json_array_size(ids); i++)
        MR_TRY(push_id(list, json_array_get(ids, i), name, err));
    return MR_OK;
}

static mr_status read_template(mr_post_processor *post, const json_t *step, mr_error *err)
{
    const json_t *parts = json_object_get(step, "single");
    int n_texts = 0;
    for (size_t i = 0; i < json_array_size(parts); i++) {
        const json_t *part = json_array_get(parts, i);
        if (json_object_get(part, "Sequence")) {
            n_texts++;
        } else {
            const char *name = mr_stage_text(json_object_get(part, "SpecialToken"), "id").data;
            MR_TRY(push_special(n_texts ? &post->after : &post->before, step, name, err));
        }
    }
    if (n_texts == 1) return MR_OK;
    return mr_fail(err, MR_ERR_UNSUPPORTED, "\"single\" holds the text %d times, not once",
                   n_texts);
}

static mr_status read_step(void *stage, const json_t *step, mr_error *err)
{
    mr_post_processor *post = stage;
    if (mr_stage_is(step, "ByteLevel")) return MR_OK; /* it only moves offsets */
    if (post->before.count || post->after.count)
        return mr_fail(err, MR_ERR_UNSUPPORTED, "only one step may add tokens");
    if (mr_stage_is(step, "TemplateProcessing")) return read_template(post, step, err);
    if (!mr_stage_is(step, "RobertaProcessing") && !mr_stage_is(step, "BertProcessing"))
        return mr_stage_refuse(err);
    MR_TRY(push_id(&post->before, json_array_get(json_object_get(step, "cls"), 1), "cls", err));
    return push_id(&post->after, json_array_get(json_object_get(step, "sep"), 1), "sep", err);
}

mr_status mr_post_processor_load(mr_post_processor *post, const json_t *settings, mr_error *err)
{
    return mr_stage_read(post, read_step, settings, "processors", err);
}

void mr_post_processor_release(mr_post_processor *post)
{
    mr_free(post->before.ids);
    mr_free(post->after.ids);
}
