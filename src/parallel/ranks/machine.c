#include "parallel/ranks/machine.h"

#include <stdio.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <unistd.h>

#include "base/error.h"
#include "model/handle.h"
#include "model/options.h"
#include "parallel/ranks/identity.h"
#include "parallel/ranks/setup.h"

enum { MAX_DESCRIPTORS = MR_MAX_RANKS + 4, MAX_VARIABLES = 9 };

mr_status mr_machine_open(mr_machine *machine, mr_error *no_gpu, const mr_engine_options *options,
                          mr_error *err)
{
    const mr_placement *placement = &machine->placement;
    MR_TRY(mr_place_ranks(&machine->placement, no_gpu, options, err));
    for (int32_t rank = 0; rank < mr_count_ranks(options); rank++) {
        int32_t node = rank / placement->count;
        mr_name *name = &machine->names[rank];
        if (node != options->node_rank)
            *name = mr_make_name("rank %d (on machine %d)", rank, node);
        else if (node != 0)
            *name = mr_make_name("rank %d (%s on machine %d)", rank,
                                 mr_placement_device(placement, rank).text, node);
        else
            *name = mr_make_name("rank %d (%s)", rank, mr_placement_device(placement, rank).text);
    }
    return mr_streams_open(&machine->streams, options, err);
}

/* NCCL refuses two ranks on a card unless they seem to be on different hosts. Its own ports are not
 * secure, so on one machine they stay on the loopback interface, and that of its diagnostic service
 * is not opened. */
static void choose_variables(const char **variables, const char *host_id, const mr_machine *machine,
                             const mr_engine_options *options)
{
    if (options->n_nodes == 1 && !getenv("NCCL_SOCKET_IFNAME"))
        *variables++ = "NCCL_SOCKET_IFNAME=lo";
    if (!getenv("NCCL_RAS_ENABLE")) *variables++ = "NCCL_RAS_ENABLE=0";
    if (!mr_placement_shares_a_card(&machine->placement)) return;
    const char *sharing[] = {host_id, "NCCL_NET=Socket", "NCCL_IB_DISABLE=1", "NCCL_P2P_DISABLE=1",
                             "NCCL_SHM_DISABLE=1"};
    memcpy(variables, sharing, sizeof sharing);
}

/* Adds a link to `descriptors`, and gives it the number that it will have in the rank. */
static void hand_over(int *link, int *descriptors, int *count)
{
    if (*link < 0) return;
    descriptors[*count] = *link;
    *link = MR_CONTROL_DESCRIPTOR + (*count)++;
}

static mr_status store_setup(int *file, const mr_setup *setup, mr_error *err)
{
    mr_buffer text = {0};
    mr_status status = mr_setup_write(&text, setup, err);
    *file = status == MR_OK ? memfd_create("millrace-setup", MFD_CLOEXEC) : -1;
    if (status == MR_OK &&
        (*file < 0 || write(*file, text.data, text.length) != (ssize_t)text.length))
        status = mr_fail_system(err, "write", "a rank's setup");
    mr_buffer_release(&text);
    return status;
}

/* `setup` has what all ranks share. */
static mr_status start_rank(mr_machine *machine, int32_t rank, mr_setup setup, mr_error *err)
{
    const mr_placement *placement = &machine->placement;
    mr_name device = mr_placement_device(placement, rank);
    setup.index = rank;
    setup.n_sharing = mr_placement_sharing(placement, rank);
    setup.options.device = device.text;
    if (!placement->on_gpu && !setup.options.threads)
        setup.options.threads = MR_MAX(mr_core_count() / placement->count, 1);

    int *control = mr_control_ends(&machine->streams, rank);
    int descriptors[MAX_DESCRIPTORS] = {control[0]};
    int count = MR_FIRST_LINK_DESCRIPTOR - MR_CONTROL_DESCRIPTOR;
    setup.links = mr_streams_links(&machine->streams, rank);
    hand_over(&setup.links.previous, descriptors, &count);
    hand_over(&setup.links.next, descriptors, &count);
    for (int32_t i = 0; i < setup.links.n_ranks; i++)
        hand_over(&setup.links.peers[i], descriptors, &count);

    const char *variables[MAX_VARIABLES] = {0}, *program = setup.options.rank_program;
    mr_name host_id = mr_make_name("NCCL_HOSTID=millrace-rank%d", rank);
    choose_variables(variables, host_id.text, machine, &setup.options);

    int *file = &descriptors[MR_SETUP_DESCRIPTOR - MR_CONTROL_DESCRIPTOR];
    mr_status status = store_setup(file, &setup, err);
    if (status == MR_OK)
        status =
            mr_process_start(&machine->processes[rank - placement->first],
                             program ? program : "millrace", descriptors, count, variables, err);
    if (*file >= 0) close(*file);
    close(control[0]);
    control[0] = -1;
    return status;
}

/* For free(). A GGUF file keeps its own name, by which its other parts are found: in the hub's
 * cache it is a link to a blob. */
static char *absolute_path(const mr_model *model)
{
    if (!model->gguf) return realpath(model->folder, NULL);
    char *here = *model->folder == '/' ? strdup("") : getcwd(NULL, 0), *path = NULL;
    if (here && asprintf(&path, "%s%s%s", here, *here ? "/" : "", model->folder) < 0) path = NULL;
    free(here);
    return path;
}

/* The caller frees setup->folder. */
static mr_status describe_model(mr_model_setup *setup, mr_digest *files, const mr_model *model,
                                mr_error *err)
{
    if (!model) return MR_OK;
    if (model->load_error.status != MR_OK) return mr_fail_again(err, &model->load_error);
    *setup = (mr_model_setup){
        .config = model->config, .has_weights = model->checkpoint != NULL, .files = files->hex};
    setup->folder = model->folder ? absolute_path(model) : NULL;
    if (model->folder && !setup->folder) return mr_fail_system(err, "open", model->folder);
    return mr_digest_files(files, model, err);
}

mr_status mr_machine_start_ranks(mr_machine *machine, const mr_model *model,
                                 const mr_engine_options *options, mr_error *err)
{
    mr_setup setup = {.parent = getpid(), .options = *options};
    mr_digest files, draft_files;
    mr_status status = describe_model(&setup.model, &files, model, err);
    if (status == MR_OK) status = describe_model(&setup.draft, &draft_files, options->draft, err);
    for (int32_t i = 0; status == MR_OK && i < machine->placement.count; i++)
        status = start_rank(machine, machine->placement.first + i, setup, err);
    free((char *)setup.model.folder);
    free((char *)setup.draft.folder);
    return status;
}

mr_status mr_machine_check_ranks(int32_t *rank, mr_machine *machine, mr_error *err)
{
    for (int32_t i = 0; i < machine->placement.count; i++) {
        if (!mr_process_has_ended(&machine->processes[i])) continue;
        int32_t ended = machine->placement.first + i;
        if (rank) *rank = ended;
        return mr_fail(err, MR_ERR_DEVICE, "%s %s", machine->names[ended].text,
                       machine->processes[i].end.text);
    }
    return MR_OK;
}

void mr_machine_kill_ranks(mr_machine *machine)
{
    mr_processes_kill(machine->processes, machine->placement.count);
}

void mr_machine_close(mr_machine *machine)
{
    mr_machine_kill_ranks(machine);
    mr_streams_close(&machine->streams);
}
