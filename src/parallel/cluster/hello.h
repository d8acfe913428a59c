/* What a machine says of itself when it joins: a JSON object with its node_rank, and with all that
 * must be the same on every machine. It holds no path. */
#pragma once

#include "model/model.h"

mr_status mr_hello_create(json_t **out, const mr_model *model, const mr_engine_options *options,
                          bool on_gpu, mr_error *err);

/* On machine 0, whose own is `ours`: gives the other machine's node_rank, or else tells it all that
 * differs. */
mr_status mr_hello_check(int32_t *node, json_t *ours, const char *text, size_t length,
                         mr_error *err);
