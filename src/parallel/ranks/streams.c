#include "parallel/ranks/streams.h"

#include <sys/socket.h>
#include <unistd.h>

#include "base/error.h"
#include "base/file.h"
#include "model/options.h"

/* Gives the machines at a stream's two ends, or false if there is no such stream. */
static bool find_machines(int32_t nodes[2], const mr_streams *streams, int32_t stream)
{
    int32_t rank = stream / MR_STREAM_KINDS, kind = stream % MR_STREAM_KINDS;
    int32_t other = kind == MR_STREAM_CONTROL ? 0
                    : kind == MR_STREAM_PEER  ? rank - rank % streams->stage_size
                                              : rank - streams->stage_size;
    nodes[0] = rank / streams->machine_size;
    nodes[1] = other / streams->machine_size;
    return rank < streams->n_ranks && other >= 0 && (kind == MR_STREAM_CONTROL || other != rank);
}

mr_status mr_streams_open(mr_streams *streams, const mr_engine_options *options, mr_error *err)
{
    *streams = (mr_streams){.n_ranks = mr_count_ranks(options),
                            .stage_size = options->tensor_parallel_size,
                            .machine_size = mr_count_ranks(options) / options->n_nodes,
                            .node = options->node_rank};
    memset(streams->ends, -1, sizeof streams->ends);
    for (int32_t i = 0, nodes[2]; i < MR_MAX_STREAMS; i++) {
        if (!find_machines(nodes, streams, i)) continue;
        bool relayed = streams->node == 0 && nodes[0] != nodes[1];
        if (!relayed && nodes[0] != streams->node && nodes[1] != streams->node) continue;
        int pair[2];
        if (socketpair(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0, pair) != 0)
            return mr_fail_system(err, "make", "the ranks' sockets");
        memcpy(streams->ends[i], pair, sizeof pair);
    }
    return MR_OK;
}

void mr_streams_close(mr_streams *streams)
{
    for (int32_t i = 0; i < MR_STREAM_KINDS * streams->n_ranks; i++)
        for (int end = 0; end < 2; end++)
            if (streams->ends[i][end] >= 0) close(streams->ends[i][end]);
    memset(streams->ends, -1, sizeof streams->ends);
}

static int find_end(const mr_streams *streams, int32_t rank, mr_stream_kind kind, int end)
{
    return rank < streams->n_ranks ? streams->ends[MR_STREAM_KINDS * rank + kind][end] : -1;
}

mr_links mr_streams_links(const mr_streams *streams, int32_t rank)
{
    int32_t size = streams->stage_size;
    mr_links links = {.rank = rank % size,
                      .n_ranks = size,
                      .previous = find_end(streams, rank, MR_STREAM_PREVIOUS, 0),
                      .next = find_end(streams, rank + size, MR_STREAM_PREVIOUS, 1)};
    memset(links.peers, -1, sizeof links.peers);
    links.peers[0] = find_end(streams, rank, MR_STREAM_PEER, 0);
    for (int32_t i = 1; links.rank == 0 && i < size; i++)
        links.peers[i] = find_end(streams, rank + i, MR_STREAM_PEER, 1);
    return links;
}

void mr_streams_toward(int sockets[MR_MAX_STREAMS], const mr_streams *streams, int32_t node)
{
    for (int32_t i = 0, nodes[2]; i < MR_MAX_STREAMS; i++) {
        sockets[i] = -1;
        if (!find_machines(nodes, streams, i)) continue;
        for (int end = 0; end < 2; end++)
            if (streams->node == 0 ? nodes[end] == node : nodes[end] != streams->node)
                sockets[i] = streams->ends[i][end];
    }
}
