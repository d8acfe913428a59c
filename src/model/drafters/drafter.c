/* What the kinds of drafter share in reading a config and matching a target. */
#include "model/drafters/drafter.h"

mr_status mr_drafter_read_layers(mr_architecture *out, const json_t *config, json_t *changes,
                                 mr_arena *arena, mr_error *err)
{
    json_t *changed = json_deep_copy(config);
    mr_status status = json_object_update_new(changed, changes) == 0
                           ? mr_architecture_read(out, changed, arena, err)
                           : mr_fail_memory(err);
    json_decref(changed);
    return status;
}

mr_status mr_drafter_match_size(const char *key, int32_t wanted, int32_t found, mr_error *err)
{
    if (wanted == found) return MR_OK;
    return mr_fail(err, MR_ERR_ARGUMENT,
                   "it was made for a model whose %s is %d, but this model's is %d", key, wanted,
                   found);
}
