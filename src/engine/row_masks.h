/* The token masks for the rows of a constrained job's next run. Row 0 follows the job's last token,
 * and row i follows i drafts as well. One thread uses them at a time. */
#pragma once

#include "program/op.h"
#include "text/constraint.h"

typedef struct mr_row_masks {
    /* Row 0's is NULL if the job is unconstrained. The others are copies, made when first needed.
     */
    mr_matcher *matchers[1 + MR_MAX_DRAFTS];

    /* For mr_row_masks_compute(): the new tokens, which it uses up, and the drafts after them. */
    int32_t tokens[1 + MR_MAX_DRAFTS], n_tokens;
    int32_t drafts[MR_MAX_DRAFTS], n_drafts;

    /* Its result. The rows end at a draft that the constraint does not allow. */
    const uint32_t *masks[1 + MR_MAX_DRAFTS];
    int32_t n_rows;
} mr_row_masks;

/* Computes row 0, and begins no other after `deadline`, by mr_now(). Only row 0 can fail. */
mr_status mr_row_masks_compute(mr_row_masks *rows, double deadline, mr_error *err);

/* How many of these drafts are followed by a row with a mask. */
int32_t mr_row_masks_cover(const mr_row_masks *rows, const int32_t *drafts, int32_t n_drafts);

void mr_row_masks_release(mr_row_masks *rows);
