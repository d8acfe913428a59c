/* The frames on the control stream between the engine's process and a rank. */
#pragma once

#include "base/buffer.h"
#include "millrace.h"

typedef enum mr_frame_type {
    MR_FRAME_MESSAGE,   /* of group.h and rank.h; `kind` is theirs */
    MR_FRAME_HEARTBEAT, /* from a rank, each second */
    MR_FRAME_ERROR,     /* from a rank: `kind` is the status, and the bytes are the message */
} mr_frame_type;

/* In the host's byte order, which all machines share. `size` bytes follow it. */
typedef struct mr_frame_header {
    uint32_t size;
    uint16_t type, kind;
} mr_frame_header;

/* A rank or a machine that is silent for this long has failed. */
enum { MR_SILENCE_SECONDS = 10 };

mr_status mr_frame_check(mr_frame_header header, mr_error *err);

/* Blocks until all is sent, in one system call if the socket has room. */
mr_status mr_frame_send(int socket, mr_frame_type type, int kind, const void *bytes, size_t size,
                        mr_error *err);

/* Makes an error of another process's status and text. An unknown status becomes MR_ERR_IO. */
mr_error mr_received_error(int status, const char *text, size_t length);

/* What has come from one rank, and has not been taken. A zeroed inbox is empty. */
typedef struct mr_inbox {
    mr_buffer bytes;
    size_t n_whole;    /* the first bytes are whole MR_FRAME_MESSAGEs; the rest start a frame */
    mr_error reported; /* the rank's first MR_FRAME_ERROR */
} mr_inbox;

/* Takes any piece of the stream. After a failure the inbox is good only for releasing. */
mr_status mr_inbox_add(mr_inbox *inbox, const void *bytes, size_t size, mr_error *err);

/* Moves the oldest message of this kind, if any, to `message`, whose `failed` is to be checked. */
bool mr_inbox_take(mr_buffer *message, mr_inbox *inbox, int kind);

void mr_inbox_release(mr_inbox *inbox);
