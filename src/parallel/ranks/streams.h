/* The byte streams that join an engine's processes. Each is a socket pair on every machine that it
 * touches. One between two machines passes through machine 0, by the tunnels of cluster/. */
#pragma once

#include "backend/backend.h"

/* Each rank is at end 0 of up to three streams. These are at end 1. */
typedef enum mr_stream_kind {
    MR_STREAM_CONTROL,  /* the engine's process */
    MR_STREAM_PEER,     /* rank 0 of its stage */
    MR_STREAM_PREVIOUS, /* the same rank of the previous stage */
    MR_STREAM_KINDS,
} mr_stream_kind;

enum { MR_MAX_STREAMS = MR_STREAM_KINDS * MR_MAX_RANKS };

/* A machine holds the ranks' ends of their links open too. So a rank whose peer dies just waits to
 * be killed, and has no error to report that would hide the cause. */
typedef struct mr_streams {
    int32_t n_ranks, stage_size, machine_size, node;
    int ends[MR_MAX_STREAMS][2]; /* by MR_STREAM_KINDS * rank + kind; -1 if not on this machine */
} mr_streams;

/* Closing is due even after a failure. */
mr_status mr_streams_open(mr_streams *streams, const mr_engine_options *options, mr_error *err);
void mr_streams_close(mr_streams *streams);

/* The two ends of a rank's control stream. */
static inline int *mr_control_ends(mr_streams *streams, int32_t rank)
{
    return streams->ends[MR_STREAM_KINDS * rank + MR_STREAM_CONTROL];
}

mr_links mr_streams_links(const mr_streams *streams, int32_t rank);

/* Gives the end of each stream that the tunnel to machine `node` carries, and -1 for the rest. */
void mr_streams_toward(int sockets[MR_MAX_STREAMS], const mr_streams *streams, int32_t node);
