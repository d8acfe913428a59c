/* Keeps one client's bulk work from slowing the others' decoding.
 *
 * A client is *heavy* if it has prompts, or more choices than the lightest. A step's *base* is the
 * decoding of the light ones, and the rest is *extra*. Each heavy client may add somewhat less time
 * than the base takes. What a token costs depends on the model, the device and the context, so it
 * is learnt from the clock. The allowance is sized to fit in each step; where the smallest useful
 * one does not, later steps run without extra tokens until the excess is repaid, as in deficit
 * round robin. */
#pragma once

#include <stdbool.h>
#include <stdint.h>

typedef struct mr_step_load {
    int32_t n_base, n_extra; /* tokens */
    int32_t n_heavy;         /* clients that want extra tokens; 0 if no light one is decoding */
    int32_t n_exempt;        /* of the extra: those of short prompts, beyond the allowance */
} mr_step_load;

/* Set the first field, and zero the rest. */
typedef struct mr_throttle {
    int32_t min_chunk; /* a shorter run of a prompt would cost about as much */

    double base_seconds; /* of a step with `base_tokens` and no extra ones, */
    int32_t base_tokens;
    int32_t base_age; /* and the steps since one ran */
    int32_t n_stale; /* steps for which it has been out of date, and so has allowed no extra ones */
    double token_seconds; /* that an extra token adds */
    double debt;          /* seconds by which steps have overrun; a little credit is kept too */
} mr_throttle;

/* The extra tokens that the next step may have. */
int32_t mr_throttle_budget(const mr_throttle *throttle, int32_t n_heavy);

/* Learns from a step that took `seconds`. `next` is the load of the step that was queued behind it:
 * launching a prompt's kernels can outlast a decode step, which then only seems to be slow. */
void mr_throttle_observe(mr_throttle *throttle, const mr_step_load *load, const mr_step_load *next,
                         double seconds);
