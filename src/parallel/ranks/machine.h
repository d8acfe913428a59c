/* This machine's part of a group: its ranks' devices, streams and processes. */
#pragma once

#include "model/model.h"
#include "parallel/ranks/placement.h"
#include "parallel/ranks/process.h"
#include "parallel/ranks/streams.h"

/* A zeroed one is closed. */
typedef struct mr_machine {
    mr_placement placement;
    mr_streams streams;
    mr_process processes[MR_MAX_RANKS]; /* [placement.count] */
    mr_name names[MR_MAX_RANKS];        /* of all machines' ranks, for messages */
} mr_machine;

/* Chooses the devices and makes the streams. Closing is due even after a failure. */
mr_status mr_machine_open(mr_machine *machine, mr_error *no_gpu, const mr_engine_options *options,
                          mr_error *err);

mr_status mr_machine_start_ranks(mr_machine *machine, const mr_model *model,
                                 const mr_engine_options *options, mr_error *err);

/* Fails, saying how, if a rank's process has ended. `rank` may be NULL. */
mr_status mr_machine_check_ranks(int32_t *rank, mr_machine *machine, mr_error *err);

void mr_machine_kill_ranks(mr_machine *machine);
void mr_machine_close(mr_machine *machine); /* also kills them */
