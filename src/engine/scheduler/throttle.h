/* The throttle: an adaptive token budget that keeps one client's prefill, or its many choices, from
 * raising the other clients' inter-token latency by much.
 *
 * A client is *heavy* if it has prompts to prefill, or decodes more sequences than the lightest
 * client that has none; otherwise it is *light*. A step's *base* is the light clients' decoding,
 * and its other tokens are *extra*. Each heavy client may add somewhat less time to a step than the
 * base takes.
 *
 * What a token costs depends on the model, the device and the context, so it is learnt from the
 * times of steps. The budget is sized to fit in each step. If even the smallest useful chunk does
 * not fit, later steps get no extra tokens until the debt is repaid (deficit round robin). */
#pragma once

#include <stdbool.h>
#include <stdint.h>

/* What a step contains, as the throttle sees it. */
typedef struct mr_step_load {
    int32_t n_base, n_extra; /* tokens */
    int32_t n_heavy;         /* heavy clients; 0 if no light client is decoding */
    int32_t n_exempt;        /* the extra tokens that short prompts got beyond the budget */
} mr_step_load;

/* To initialise a throttle, set the first field and zero the rest. */
typedef struct mr_throttle {
    int32_t min_chunk; /* the smallest useful prefill chunk: a shorter one costs about as much */

    double base_seconds; /* the time of a step with `base_tokens` and no extra tokens */
    int32_t base_tokens;
    int32_t base_age; /* steps since base_seconds was measured */
    /* Consecutive steps for which base_seconds has been out of date. Meanwhile the budget is 0, so
     * that the base can be measured again. */
    int32_t n_stale;
    double token_seconds; /* the time that an extra token adds; 0 until measured */
    double debt;          /* seconds by which steps have overrun; negative for a little credit */
} mr_throttle;

/* The extra tokens that the next step may have. */
int32_t mr_throttle_budget(const mr_throttle *throttle, int32_t n_heavy);

/* Learns from a step that took `seconds`. `next` is the load of the step queued behind it, which
 * matters because launching a prefill's kernels can take longer than a decode step runs. The decode
 * step then only seems slow. */
void mr_throttle_observe(mr_throttle *throttle, const mr_step_load *load, const mr_step_load *next,
                         double seconds);
