/* stepped_logits JOB
 *
 * Runs the same tokens through a model several times, in steps of a different size each time, and
 * writes all the logits as f32 [step sizes][tokens][vocabulary]. One engine serves every size,
 * which on a GPU saves most of the time. JOB is a JSON object; see main(). */
#include <stdio.h>

#include "base/error.h"
#include "base/file.h"
#include "base/json.h"
#include "base/memory.h"
#include "base/numbers.h"

static mr_status run(float *logits, mr_session *session, size_t vocabulary, const int32_t *tokens,
                     size_t n_tokens, size_t step, mr_error *err)
{
    for (size_t at = 0; at < n_tokens; at += step) {
        size_t count = MR_MIN(step, n_tokens - at);
        MR_TRY(
            mr_session_append(logits + at * vocabulary, count, session, tokens + at, count, err));
    }
    return mr_session_rewind(session, 0, err);
}

static mr_status run_all(mr_session *session, size_t vocabulary, const json_t *ids,
                         const json_t *steps, const char *path, mr_arena *arena, mr_error *err)
{
    size_t n_tokens = json_array_size(ids), n_steps = json_array_size(steps);
    int32_t *tokens = mr_arena_alloc(arena, n_tokens, sizeof *tokens);
    float *logits = mr_arena_alloc(arena, n_steps * n_tokens * vocabulary, sizeof *logits);
    if (!tokens || !logits) return mr_fail_memory(err);
    for (size_t i = 0; i < n_tokens; i++) tokens[i] = json_integer_value(json_array_get(ids, i));
    for (size_t i = 0; i < n_steps; i++)
        MR_TRY(run(logits + i * n_tokens * vocabulary, session, vocabulary, tokens, n_tokens,
                   json_integer_value(json_array_get(steps, i)), err));
    return mr_file_replace(path, logits, n_steps * n_tokens * vocabulary * sizeof *logits, err);
}

int main(int argc, char **argv)
{
    mr_engine_options options = {.size = sizeof options, .tuning = MR_TUNING_OFF};
    const char *folder, *path;
    json_t *ids, *steps, *job = argc == 2 ? json_loads(argv[1], 0, NULL) : NULL;
    int activations, kv_dtype;
    if (json_unpack(job, "{s:s, s:s, s:o, s:o, s:s, s:s, s:i, s:i, s:i}", "model", &folder, "out",
                    &path, "ids", &ids, "steps", &steps, "device", &options.device, "cache_dir",
                    &options.cache_dir, "cuda_arch", &options.cuda_arch, "activations",
                    &activations, "kv_dtype", &kv_dtype) != 0)
        return 2;
    options.activations = activations;
    options.kv_dtype = kv_dtype;

    mr_error err = {0};
    mr_arena arena = {0};
    mr_model *model = NULL;
    mr_engine *engine = NULL;
    mr_session *session = NULL;
    mr_engine_stats stats = {.size = sizeof stats};
    bool failed = mr_model_open(&model, folder, NULL, &err) ||
                  mr_engine_create(&engine, model, &options, &err) ||
                  mr_engine_read_stats(&stats, engine, &err) ||
                  mr_session_create(&session, engine, &err) ||
                  run_all(session, stats.vocabulary, ids, steps, path, &arena, &err);
    if (failed) fprintf(stderr, "%s\n", err.message);

    mr_session_free(session);
    mr_engine_free(engine);
    mr_model_free(model);
    mr_arena_release(&arena);
    json_decref(job);
    return failed;
}
