#include "engine/row_masks.h"

#include "base/error.h"
#include "base/threads.h"

/* Adds the row after the next draft. A failure is no fault of the reply, which may go another way.
 */
static bool add_row(mr_row_masks *rows)
{
    int32_t row = rows->n_rows, draft = rows->drafts[row - 1];
    mr_matcher **matcher = &rows->matchers[row];
    return rows->masks[row - 1][draft / 32] >> draft % 32 & 1 &&
           mr_matcher_copy(matcher, rows->matchers[row - 1], NULL) == MR_OK &&
           mr_matcher_accept(*matcher, draft, NULL) == MR_OK &&
           mr_matcher_mask(&rows->masks[row], *matcher, NULL) == MR_OK;
}

mr_status mr_row_masks_compute(mr_row_masks *rows, double deadline, mr_error *err)
{
    int32_t n_tokens = rows->n_tokens;
    rows->n_tokens = rows->n_rows = 0;
    for (int32_t i = 0; i < n_tokens; i++)
        MR_TRY(mr_matcher_accept(rows->matchers[0], rows->tokens[i], err));
    MR_TRY(mr_matcher_mask(&rows->masks[0], rows->matchers[0], err));
    do {
        rows->n_rows++;
    } while (rows->n_rows <= rows->n_drafts && mr_now() < deadline && add_row(rows));
    return MR_OK;
}

int32_t mr_row_masks_cover(const mr_row_masks *rows, const int32_t *drafts, int32_t n_drafts)
{
    int32_t count = 0;
    while (count < MR_MIN(n_drafts, rows->n_rows - 1) && drafts[count] == rows->drafts[count])
        count++;
    return count;
}

void mr_row_masks_release(mr_row_masks *rows)
{
    for (size_t i = 0; i < MR_COUNT(rows->matchers); i++) mr_matcher_free(rows->matchers[i]);
}
