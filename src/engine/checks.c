/* Checks that the engine's public functions share. */
#include "base/error.h"
#include "base/threads.h"
#include "engine/engine.h"

mr_status mr_engine_check_process(unsigned process, mr_error *err)
{
    if (process == mr_fork_depth()) return MR_OK;
    return mr_fail(err, MR_ERR_ARGUMENT,
                   "the engine was made before a fork(), and only the parent can use it; "
                   "make it in the child instead");
}

mr_status mr_engine_check_tokens(const mr_engine *engine, const int32_t *tokens, size_t n_tokens,
                                 size_t before, const char *what, mr_error *err)
{
    int32_t context = engine->limits.context, vocabulary = engine->facts.vocabulary;
    if (!tokens) return mr_fail(err, MR_ERR_ARGUMENT, "%s is NULL", what);
    if (n_tokens > context - before)
        return mr_fail(err, MR_ERR_TOO_LONG,
                       "%s has %zu tokens, but the context is %d; shorten it%s", what,
                       before + n_tokens, context,
                       context < engine->facts.max_context ? " or raise --context" : "");
    if (n_tokens > engine->longest - before)
        return mr_fail(err, MR_ERR_TOO_LONG,
                       "%s has %zu tokens, but the cache holds %d; shorten it or raise --memory",
                       what, before + n_tokens, engine->longest);
    for (size_t i = 0; i < n_tokens; i++)
        if (tokens[i] < 0 || tokens[i] >= vocabulary)
            return mr_fail(err, MR_ERR_ARGUMENT,
                           "%s has the id %d at position %zu, but the model's ids are 0 to %d",
                           what, tokens[i], before + i, vocabulary - 1);
    return MR_OK;
}
