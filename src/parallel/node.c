/* A machine other than machine 0. It starts its ranks and carries their streams. Machine 0 watches
 * them through those, and is told from here only how a process has ended. */
#include "base/error.h"
#include "model/handle.h"
#include "model/options.h"
#include "parallel/cluster/rendezvous.h"

enum { CHECK_MILLISECONDS = 100 };

static mr_status join(mr_tunnel **tunnel, const mr_machine *machine, const mr_model *model,
                      const mr_engine_options *options, mr_error *err)
{
    mr_rendezvous rendezvous;
    mr_status status = mr_rendezvous_open(&rendezvous, machine, model, options, err);
    if (status == MR_OK) status = mr_rendezvous_join(tunnel, &rendezvous, err);
    mr_rendezvous_close(&rendezvous);
    return status;
}

static mr_status run(mr_tunnel **tunnel, mr_machine *machine, const mr_model *model,
                     const mr_engine_options *options, mr_error *err)
{
    MR_TRY(mr_machine_open(machine, NULL, options, err));
    MR_TRY(join(tunnel, machine, model, options, err));
    mr_status status = mr_machine_start_ranks(machine, model, options, err);
    if (status != MR_OK) mr_error_prefix(err, "machine %d", options->node_rank);
    MR_TRY(status);
    while (!mr_tunnel_has_ended(err, *tunnel)) {
        MR_TRY(mr_machine_check_ranks(NULL, machine, err));
        poll(NULL, 0, CHECK_MILLISECONDS);
    }
    return err->status;
}

mr_status mr_node_run(mr_model *model, const mr_engine_options *given, mr_error *err)
{
    mr_engine_options options;
    if (!model) return mr_fail(err, MR_ERR_ARGUMENT, "the model is NULL");
    MR_TRY(mr_read_engine_options(&options, given, err));
    if (options.node_rank == 0)
        return mr_fail(err, MR_ERR_ARGUMENT,
                       "node_rank is 0, which is the machine with the engine; call "
                       "mr_engine_create() there");
    MR_TRY(mr_model_check_runs(model, err));
    if (options.draft && options.draft->load_error.status != MR_OK)
        return mr_fail(err, options.draft->load_error.status, "the drafter: %s",
                       options.draft->load_error.message);
    mr_machine *machine = mr_alloc(1, sizeof *machine);
    if (!machine) return mr_fail_memory(err);

    mr_tunnel *tunnel = NULL;
    mr_error cause = {0};
    mr_status status = run(&tunnel, machine, model, &options, &cause);
    mr_tunnels_end(&tunnel, 1, &cause);
    mr_machine_close(machine);
    mr_free(machine);
    return status == MR_OK ? MR_OK : mr_fail_again(err, &cause);
}
