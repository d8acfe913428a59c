/* From a config to the description of each layer. */
#pragma once

#include "model/families/families.h"

/* Far beyond any model, yet small enough that no row's width overflows 32 bits. */
enum { MR_MAX_LAYERS = 4096, MR_MAX_HEADS = 4096, MR_MAX_HEAD_SIZE = 4096, MR_MAX_WIDTH = 1 << 24 };

/* Gives an architecture that has its sizes its layers, in `arena`. Faults go to the config. */
void mr_layers_read(mr_architecture *architecture, mr_config config, const mr_family *family,
                    mr_arena *arena);
