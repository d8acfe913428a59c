/* From a config's RoPE settings, in their old or new spelling, to a list of frequencies. */
#pragma once

#include "model/architecture.h"
#include "model/config.h"

/* Fills `rope`, with its frequencies in `arena`, and sets the architecture's `rope_kind`. A kind
 * that stretches the positions also raises its `max_context`. Faults go to the config. */
void mr_rope_read(mr_rope *rope, mr_architecture *architecture, mr_config config, int32_t head_size,
                  mr_arena *arena);
