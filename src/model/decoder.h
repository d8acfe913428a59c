/* The one model that every family so far maps to. */
#pragma once

#include "model/builder.h"

/* The most operators that a decoder of so many layers has. */
#define MR_DECODER_OPS(n_layers) (24 * (size_t)(n_layers) + 16 + MR_MAX_FEATURES)

/* Emits the embedding and the layers, which leave their result in x. */
mr_status mr_build_body(mr_builder *b, mr_view x);

/* Makes the passes of the body and the LM head. */
mr_status mr_build_decoder(mr_builder *b);
