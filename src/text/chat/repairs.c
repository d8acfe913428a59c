#include "text/chat/repairs/passes.h"

json_t *mr_messages_repair(json_t *messages, unsigned repairs, const mr_call_syntax *syntax,
                           const json_t *trusted)
{
    static const struct {
        unsigned repairs;
        mr_repair_pass *run;
    } PASSES[] = {
        {~0u, mr_repair_fields},
        {MR_REPAIR_LATE_SYSTEM | MR_REPAIR_STRAY_RESULTS, mr_repair_roles},
        {MR_REPAIR_USER_FIRST | MR_REPAIR_MERGE_SYSTEM | MR_REPAIR_FOLD_SYSTEM, mr_repair_opening},
        {MR_REPAIR_ALTERNATE, mr_repair_runs},
        {MR_REPAIR_SHORT_IDS, mr_repair_ids},
        {MR_REPAIR_SINGLE_CALLS, mr_repair_single_calls},
        {MR_REPAIR_PAIR_RESULTS, mr_repair_pairs},
        {MR_REPAIR_SPLIT_CURRENT | MR_REPAIR_SPLIT_EARLIER, mr_repair_split_content},
        {MR_REPAIR_ALTERNATE, mr_repair_alternation},
        {MR_REPAIR_CALLS_AS_TEXT, mr_repair_calls_as_text},
    };
    mr_repairer r = {.repairs = repairs, .syntax = syntax, .trusted = trusted};
    json_incref(messages);
    for (size_t i = 0; i < MR_COUNT(PASSES) && !r.failed; i++) {
        if (!(repairs & PASSES[i].repairs)) continue;
        json_t *out = json_array();
        PASSES[i].run(&r, out, messages);
        json_decref(messages);
        messages = out;
    }
    if (!r.failed) return messages;
    json_decref(messages);
    return NULL;
}
