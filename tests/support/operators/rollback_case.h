/* Takes a few sequences through a recurrent operator by a seeded mix of rounds of speculation, a
 * draft model's passes, decode steps and prefill chunks, in place and copy-on-write. Whatever is
 * rejected on the way, the results must be those of decoding token by token with no room for
 * rounds. */
#pragma once

#include "recurrence_case.h"

typedef struct rollback_spec {
    const char *name;
    recurrent_shape shape;
    /* Asks for equal bits, on a deterministic device. Otherwise there is no prefill, whose rounding
     * would hide small errors. */
    bool exact;
} rollback_spec;

void prepare_rollback(trial *t);
void check_rollback(trial *t);
