/* The kinds of drafter that are published as checkpoints of their own. */
#include "model/drafters/drafter.h"

static const mr_drafter_kind *const KINDS[] = {
    &mr_assistant_kind,
    &mr_dflash_kind,
    &mr_eagle_kind,
};

mr_status mr_drafter_read(mr_drafter *drafter, const json_t *config, mr_arena *arena, mr_error *err)
{
    *drafter = (mr_drafter){0};
    for (size_t i = 0; i < MR_COUNT(KINDS) && !drafter->kind; i++)
        if (KINDS[i]->recognizes(config)) drafter->kind = KINDS[i];
    return drafter->kind ? drafter->kind->read(drafter, config, arena, err) : MR_OK;
}
