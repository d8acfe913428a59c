/* Single steps of a recurrent operator from random states: its outputs, the new states, and that
 * nothing else is read or written. */
#pragma once

#include "recurrence_case.h"
#include "step.h"

typedef struct recurrent_spec {
    const char *name;
    recurrent_shape shape;
    const step_spec *steps; /* ends at one without a name */
    int32_t first_draft;
    bool in_rounds; /* the steps' tokens may yet be rejected */
    bool recorded;  /* the first step is recorded, and replayed for all */
} recurrent_spec;

void prepare_recurrent_steps(trial *t);
void check_recurrent_steps(trial *t);

extern const step_spec every_length[], mixed_runs[], many_runs[], many_sequences[], long_prompt[],
    decode_steps[], short_rounds[], long_rounds[], replayed_rounds[], draft_pass[], wide_round[];
