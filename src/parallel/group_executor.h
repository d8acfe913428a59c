/* The executor for several ranks. */
#pragma once

#include "executor/executor.h"
#include "parallel/group.h"

/* Starts the ranks, as mr_group_start() does, and waits until each has opened its device. */
mr_status mr_group_executor_create(mr_executor **out, const mr_model *model,
                                   const mr_engine_options *options, mr_group_listener *listener,
                                   void *user, mr_error *err);
