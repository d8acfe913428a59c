/* A rank's messages from and to the engine's process. */
#include "parallel/rank.h"

#include "base/error.h"
#include "base/socket.h"
#include "parallel/ranks/channel.h"
#include "parallel/ranks/frame.h"

mr_status mr_rank_receive(mr_buffer *message, int *kind, mr_rank *rank, mr_error *err)
{
    mr_frame_header header;
    MR_TRY(mr_socket_read(&header, rank->channel->socket, sizeof header, err));
    MR_TRY(mr_frame_check(header, err));
    if (header.type != MR_FRAME_MESSAGE)
        return mr_fail(err, MR_ERR_IO, "a frame of type %u came from the engine", header.type);
    if (!mr_reserve(&message->data, &message->capacity, (size_t)header.size + 1))
        return mr_fail_memory(err);
    message->length = header.size;
    message->data[header.size] = '\0';
    *kind = header.kind;
    return mr_socket_read(message->data, rank->channel->socket, header.size, err);
}

mr_status mr_rank_send(mr_rank *rank, int kind, const void *bytes, size_t size, mr_error *err)
{
    pthread_mutex_lock(&rank->channel->sending);
    mr_status status =
        mr_frame_send(rank->channel->socket, MR_FRAME_MESSAGE, kind, bytes, size, err);
    pthread_mutex_unlock(&rank->channel->sending);
    return status;
}
