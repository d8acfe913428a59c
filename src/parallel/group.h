/* The ranks of an engine, as the engine's process sees them: it starts them, exchanges messages
 * with them and watches them. Rank r is rank r % tensor_parallel_size of pipeline stage
 * r / tensor_parallel_size, and each machine has an equal run of consecutive ranks.
 *
 * Every rank is a process of its own, rank 0 too. So the engine's process never waits inside the
 * driver or NCCL, and ends a group that has failed by killing it. A group never heals. */
#pragma once

#include "base/buffer.h"
#include "model/model.h"

typedef struct mr_group mr_group;

/* A message has a kind, from 0 to 255, and bytes. Neither means anything here. */
#define MR_MAX_MESSAGE_BYTES ((size_t)1 << 28)

/* Called once, on the group's own thread, when the group has failed and its processes have ended.
 * The message names the rank. */
typedef void mr_group_listener(void *user, const mr_error *fault);

/* Starts this machine's ranks, and waits for the other machines to join. `options` have passed
 * mr_read_engine_options(). The device "auto" becomes a card for each rank, or else the CPU, and
 * `no_gpu` then says why. */
mr_status mr_group_start(mr_group **out, mr_error *no_gpu, const mr_model *model,
                         const mr_engine_options *options, mr_group_listener *listener, void *user,
                         mr_error *err);

/* Ends every rank, and waits for those of this machine. The listener is not called after that. */
void mr_group_free(mr_group *group);

/* One thread at a time calls the next three. Once the group has failed they all give its fault, at
 * once, even if they were waiting. */

mr_status mr_group_send(mr_group *group, int32_t rank, int kind, const void *bytes, size_t size,
                        mr_error *err);

/* Replaces `message` with the oldest of this kind from the rank; those of other kinds are kept. If
 * none comes within `seconds`, which may be INFINITY, the group fails. */
mr_status mr_group_receive(mr_buffer *message, mr_group *group, int32_t rank, int kind,
                           double seconds, mr_error *err);

/* Fails the group, because of something that a rank has sent. With rank -1 the failure is the
 * engine's own: without this, the other machines would take mr_group_free() for a clean end. */
mr_status mr_group_fail(mr_group *group, int32_t rank, const mr_error *why, mr_error *err);

/* "rank 1 (cuda:1)", "rank 3 (on machine 1)" and so on, for messages. */
const char *mr_group_rank_name(const mr_group *group, int32_t rank);
