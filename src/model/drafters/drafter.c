/* The kinds of drafter that are published as checkpoints of their own. */
#include "model/drafters/drafter.h"

static const mr_drafter_kind *const KINDS[] = {
    NULL,
};

mr_status mr_drafter_read(mr_drafter *drafter, const json_t *config, mr_arena *arena, mr_error *err)
{
    const mr_drafter_kind *const *kind = KINDS;
    while (*kind && !(*kind)->recognizes(config)) kind++;
    *drafter = (mr_drafter){.kind = *kind};
    return *kind ? (*kind)->read(drafter, config, arena, err) : MR_OK;
}
