#include "parallel/cluster/rendezvous.h"

#include <stdio.h>

#include "base/error.h"
#include "parallel/cluster/hello.h"

enum { DEFAULT_PORT = 29501 };

static mr_status find_addresses(mr_rendezvous *rendezvous, const mr_engine_options *options,
                                mr_error *err)
{
    const char *host = options->master_addr ? options->master_addr : "127.0.0.1";
    mr_name port = mr_make_name("%d", options->master_port ? options->master_port : DEFAULT_PORT);
    snprintf(rendezvous->place, sizeof rendezvous->place, "%.255s port %.5s", host, port.text);
    const struct addrinfo hints = {.ai_socktype = SOCK_STREAM, .ai_flags = AI_NUMERICSERV};
    int failure = getaddrinfo(host, port.text, &hints, &rendezvous->addresses);
    if (!failure) return MR_OK;
    rendezvous->addresses = NULL;
    return mr_fail(
        err, MR_ERR_IO,
        "cannot find --master-addr \"%s\": %s; give machine 0's name or address, with no "
        "port",
        host, gai_strerror(failure));
}

mr_status mr_rendezvous_open(mr_rendezvous *rendezvous, const mr_machine *machine,
                             const mr_model *model, const mr_engine_options *options, mr_error *err)
{
    *rendezvous = (mr_rendezvous){
        .streams = &machine->streams, .n_nodes = options->n_nodes, .seconds = MR_JOIN_SECONDS};
    MR_TRY(mr_cluster_key_create(&rendezvous->key, options->cluster_secret, err));
    MR_TRY(find_addresses(rendezvous, options, err));
    return mr_hello_create(&rendezvous->hello, model, options, machine->placement.on_gpu, err);
}

void mr_rendezvous_close(mr_rendezvous *rendezvous)
{
    mr_cluster_key_free(rendezvous->key);
    json_decref(rendezvous->hello);
    if (rendezvous->addresses) freeaddrinfo(rendezvous->addresses);
    *rendezvous = (mr_rendezvous){0};
}

mr_status mr_check_machines(mr_tunnel *const *tunnels, int32_t count, mr_error *err)
{
    mr_error cause;
    for (int32_t node = 0; node < count; node++) {
        if (!tunnels[node] || !mr_tunnel_has_ended(&cause, tunnels[node])) continue;
        if (cause.status != MR_OK) return mr_fail_again(err, &cause);
        return mr_fail(err, MR_ERR_IO, "machine %d has left", node);
    }
    return MR_OK;
}
