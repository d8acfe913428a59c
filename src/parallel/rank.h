/* The inside of a rank's process. mr_rank_run() sets this up, has a thread run mr_worker_run(), and
 * itself tells the engine's process that the rank is alive. */
#pragma once

#include "backend/backend.h"
#include "base/buffer.h"
#include "model/model.h"

typedef struct mr_rank {
    int32_t index;   /* among all ranks */
    mr_model *model; /* without its tokenizer */
    /* Its own machine's, as mr_read_engine_options() leaves them, with `draft` opened and `device`
     * naming one device. There are no stage_layers. */
    mr_engine_options options;
    int32_t n_sharing; /* the ranks that use its card, or its machine's CPU; at least 1 */
    mr_device *device; /* open and connected */
    struct mr_rank_channel *channel;
} mr_rank;

/* Messages from and to the engine's process, as in group.h. Receiving waits as long as it takes. */
mr_status mr_rank_receive(mr_buffer *message, int *kind, mr_rank *rank, mr_error *err);
mr_status mr_rank_send(mr_rank *rank, int kind, const void *bytes, size_t size, mr_error *err);
