#include "parallel/ranks/frame.h"

#include <errno.h>
#include <sys/socket.h>

#include "base/error.h"
#include "base/file.h"
#include "parallel/group.h"

#define MAX_INBOX_BYTES (8 * MR_MAX_MESSAGE_BYTES)

mr_status mr_frame_check(mr_frame_header header, mr_error *err)
{
    const size_t limits[] = {[MR_FRAME_MESSAGE] = MR_MAX_MESSAGE_BYTES,
                             [MR_FRAME_HEARTBEAT] = 0,
                             [MR_FRAME_ERROR] = sizeof err->message};
    if (header.type < MR_COUNT(limits) && header.kind <= UINT8_MAX &&
        header.size <= limits[header.type])
        return MR_OK;
    return mr_fail(err, MR_ERR_IO, "a damaged frame came (type %u, kind %u, %u bytes)", header.type,
                   header.kind, header.size);
}

mr_status mr_frame_send(int socket, mr_frame_type type, int kind, const void *bytes, size_t size,
                        mr_error *err)
{
    if (size > MR_MAX_MESSAGE_BYTES)
        return mr_fail(err, MR_ERR_TOO_LONG, "a message has %zu bytes, but the limit is %zu", size,
                       MR_MAX_MESSAGE_BYTES);
    mr_frame_header header = {.size = size, .type = type, .kind = kind};
    struct iovec parts[] = {{&header, sizeof header}, {(void *)bytes, size}};
    while (parts[0].iov_len + parts[1].iov_len > 0) {
        ssize_t sent =
            sendmsg(socket, &(struct msghdr){.msg_iov = parts, .msg_iovlen = 2}, MSG_NOSIGNAL);
        if (sent < 0 && errno != EINTR) return mr_fail_system(err, "send", "a message");
        for (int i = 0; i < 2 && sent > 0; i++) {
            size_t used = MR_MIN((size_t)sent, parts[i].iov_len);
            parts[i] = (struct iovec){(char *)parts[i].iov_base + used, parts[i].iov_len - used};
            sent -= (ssize_t)used;
        }
    }
    return MR_OK;
}

mr_error mr_received_error(int status, const char *text, size_t length)
{
    mr_error error;
    mr_error_set(&error, status > MR_OK && status <= MR_ERR_NUMERIC ? status : MR_ERR_IO, "%.*s",
                 (int)MR_MIN(length, sizeof error.message), text);
    return error;
}

/* Moves the bytes from `end` on down to `start`. */
static void cut(mr_buffer *buffer, size_t start, size_t end)
{
    if (start == end) return;
    memmove(buffer->data + start, buffer->data + end, buffer->length - end);
    mr_buffer_truncate(buffer, buffer->length - (end - start));
}

mr_status mr_inbox_add(mr_inbox *inbox, const void *bytes, size_t size, mr_error *err)
{
    mr_buffer *held = &inbox->bytes;
    if (held->length + size > MAX_INBOX_BYTES)
        return mr_fail(err, MR_ERR_IO, "over %zu bytes came unasked", MAX_INBOX_BYTES);
    mr_buffer_append(held, bytes, size);
    if (held->failed) return mr_fail_memory(err);

    size_t at = inbox->n_whole;
    mr_frame_header header;
    while (held->length - at >= sizeof header) {
        memcpy(&header, held->data + at, sizeof header);
        MR_TRY(mr_frame_check(header, err));
        size_t length = sizeof header + header.size;
        if (held->length - at < length) break;
        if (header.type == MR_FRAME_ERROR && inbox->reported.status == MR_OK)
            inbox->reported =
                mr_received_error(header.kind, held->data + at + sizeof header, header.size);
        if (header.type == MR_FRAME_MESSAGE) {
            if (at != inbox->n_whole) memmove(held->data + inbox->n_whole, held->data + at, length);
            inbox->n_whole += length;
        }
        at += length;
    }
    cut(held, inbox->n_whole, at);
    return MR_OK;
}

bool mr_inbox_take(mr_buffer *message, mr_inbox *inbox, int kind)
{
    mr_frame_header header;
    for (size_t at = 0; at < inbox->n_whole; at += sizeof header + header.size) {
        memcpy(&header, inbox->bytes.data + at, sizeof header);
        if (header.kind != kind) continue;
        mr_buffer_truncate(message, 0);
        mr_buffer_append(message, inbox->bytes.data + at + sizeof header, header.size);
        cut(&inbox->bytes, at, at + sizeof header + header.size);
        inbox->n_whole -= sizeof header + header.size;
        return true;
    }
    return false;
}

void mr_inbox_release(mr_inbox *inbox)
{
    mr_buffer_release(&inbox->bytes);
    *inbox = (mr_inbox){0};
}
