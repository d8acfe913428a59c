#include "model/blocks/blocks.h"

mr_status mr_block_mamba(mr_builder *b, const mr_layer *layer, const mr_branch *x)
{
    return (void)layer, (void)x, mr_fail(b->source->err, MR_ERR_UNSUPPORTED, "mamba is not built");
}
