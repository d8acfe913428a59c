/* The one model that every family so far maps to. */
#pragma once

#include "model/builder.h"

/* The most operators that a decoder of so many layers has. */
#define MR_DECODER_OPS(n_layers) (16 * (size_t)(n_layers) + 4)

mr_status mr_build_decoder(mr_builder *b);
