/* Cases of what a round asks of the sampler and of the sample operator. Each side is held to the
 * headers' own rules, so they test the CPU too. */
#pragma once

#include "trial.h"

typedef struct round_spec {
    const char *name;
    int32_t vocabulary, n_sequences;
    int32_t rows_each;   /* of logits, for a sequence */
    int32_t first_draft; /* of the sample operator */
    int32_t padding;     /* after each row of the sample operator's logits */
} round_spec;

void prepare_round(trial *t);
void check_round(trial *t);
