/* A decode step or a round, of four operators, recorded once and replayed while its sequences'
 * lengths change. The cases are attention_specs, whose steps all have the same runs but for their
 * starts, and at most MAX_RUNS tokens. */
#pragma once

#include "attention_case.h"

void prepare_replay(trial *t);
void check_replay(trial *t);
