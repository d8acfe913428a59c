/* An engine's numbers and switches as a JSON object, keyed by their names in mr_engine_options. */
#pragma once

#include "base/json.h"

/* With `shared_only`, just those that all machines must agree on. NULL if memory runs out. */
json_t *mr_options_to_json(const mr_engine_options *options, bool shared_only);

/* Sets all of them, and leaves the pointers alone. Ranges are for mr_read_engine_options(). */
mr_status mr_options_from_json(mr_engine_options *options, const json_t *object, mr_error *err);
