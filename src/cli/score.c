/* millrace score: the perplexity of a text, and its logits. */
#include <math.h>
#include <stdio.h>

#include "base/error.h"
#include "base/memory.h"
#include "base/numbers.h"
#include "cli/cli.h"
#include "cli/input.h"
#include "cli/node.h"
#include "cli/output.h"

/* Rows of logits in a step, and in our memory at once. */
enum { ROWS = 256 };

typedef struct scoring {
    cli_source source;
    const char *text_path, *ids_path, *logits_path;
    int32_t prefill;
    bool json;
    mr_engine_options options;

    mr_model *model;
    mr_engine *engine;
    mr_session *session;
    mr_engine_stats stats;
    int32_t *ids;
    size_t n_ids;
    float *rows;
    cli_output logits;
    double total_loss; /* in nats */
} scoring;

static double log_probability(const float *logits, int32_t vocabulary, int32_t token)
{
    float largest = -INFINITY;
    for (int32_t i = 0; i < vocabulary; i++) largest = MR_MAX(largest, logits[i]);
    double sum = 0;
    for (int32_t i = 0; i < vocabulary; i++) sum += expf(logits[i] - largest);
    return (double)logits[token] - largest - log(sum);
}

static mr_status encode_text(scoring *job, int32_t context, mr_error *err)
{
    char *text;
    size_t length;
    MR_TRY(cli_read_text(&text, &length, job->text_path, CLI_RAW, err));
    mr_status status = mr_model_encode_within(&job->ids, &job->n_ids, job->model, text, length,
                                              true, context, err);
    mr_free(text);
    if (status != MR_ERR_TOO_LONG) return status;
    return mr_fail(err, status, "%s is longer than the context of %d tokens; score it in parts",
                   cli_input_name(job->text_path), context);
}

/* All at once, so that a long run does not fail near its end. */
static mr_status check_ids(const scoring *job, const char *path, mr_error *err)
{
    const mr_engine_stats *stats = &job->stats;
    if (job->n_ids > (size_t)stats->context)
        return mr_fail(err, MR_ERR_TOO_LONG,
                       "%s has %zu tokens, but the context is %d; score it in shorter parts", path,
                       job->n_ids, stats->context);
    if (job->n_ids > (size_t)stats->longest_sequence)
        return mr_fail(err, MR_ERR_TOO_LONG,
                       "%s has %zu tokens, but the cache holds %d; shorten it or raise --memory",
                       path, job->n_ids, stats->longest_sequence);
    for (size_t i = 0; i < job->n_ids; i++)
        if (job->ids[i] >= stats->vocabulary)
            return mr_fail(err, MR_ERR_ARGUMENT,
                           "%s has the id %d at position %zu, but the model's ids are 0 to %d",
                           path, job->ids[i], i, stats->vocabulary - 1);
    return MR_OK;
}

/* The two differ for a model with LongRoPE, which picks its factors by the engine's context. So a
 * text gets the longer context only if it needs it; on several machines, only by --context. */
typedef struct context_range {
    int32_t usual, longest;
} context_range;

static mr_status read_context_range(context_range *out, const scoring *job, mr_error *err)
{
    json_t *facts;
    MR_TRY(cli_describe_config(&facts, job->model, err));
    int32_t usual = (int32_t)json_integer_value(json_object_get(facts, "default_context"));
    int32_t most = (int32_t)json_integer_value(json_object_get(facts, "max_context"));
    json_decref(facts);

    out->longest = job->options.context ? job->options.context : most;
    out->usual = out->longest <= most ? usual : out->longest; /* which the engine will refuse */
    return MR_OK;
}

static mr_status prepare(scoring *job, mr_error *err)
{
    const char *input = job->text_path ? job->text_path : job->ids_path;
    const char *path = cli_input_name(input);
    if (job->logits_path) MR_TRY(cli_output_open(&job->logits, job->logits_path, input, err));
    if (job->ids_path) MR_TRY(cli_read_ids(&job->ids, &job->n_ids, job->ids_path, err));
    MR_TRY(cli_open_with_draft(&job->model, &job->options, job->source, err));
    context_range context;
    MR_TRY(read_context_range(&context, job, err));
    if (job->text_path) MR_TRY(encode_text(job, context.longest, err));
    if (job->n_ids < (job->logits_path ? 1 : 2))
        return mr_fail(err, MR_ERR_ARGUMENT, "%s has %zu token%s, but a perplexity needs two", path,
                       job->n_ids, job->n_ids == 1 ? "" : "s");

    /* An engine has a row of logits for each sequence of a batch, and a text needs many. */
    if (!job->options.max_batch && !job->options.memory)
        job->options.max_batch = (int32_t)MR_MIN(job->n_ids, ROWS);
    if (context.usual < context.longest && job->options.n_nodes <= 1)
        job->options.context =
            job->n_ids <= (size_t)context.usual ? context.usual : context.longest;
    MR_TRY(cli_start_engine(&job->engine, &job->stats, job->model, &job->options, err));
    MR_TRY(check_ids(job, path, err));
    MR_TRY(mr_session_create(&job->session, job->engine, err));
    job->rows = mr_alloc(MR_MIN(job->n_ids, ROWS), job->stats.vocabulary * sizeof *job->rows);
    return job->rows ? MR_OK : mr_fail_memory(err);
}

/* NumPy's magic string, version 1.0, and a description of 118 bytes: the values begin at 128. */
static mr_status write_npy_header(cli_output *output, size_t rows, int32_t columns, mr_error *err)
{
    char description[118], header[129] = "\x93NUMPY\x01\x00\x76\x00";
    snprintf(description, sizeof description,
             "{'descr': '<f4', 'fortran_order': False, 'shape': (%zu, %d), }", rows, columns);
    snprintf(header + 10, sizeof header - 10, "%-117s\n", description);
    return cli_output_write(output, header, 128, err);
}

static mr_status score_ids(scoring *job, mr_error *err)
{
    int32_t vocabulary = job->stats.vocabulary;
    size_t prefill = MR_MIN((size_t)job->prefill, job->n_ids);
    if (job->logits_path) MR_TRY(write_npy_header(&job->logits, job->n_ids, vocabulary, err));
    for (size_t done = 0, count; done < job->n_ids; done += count) {
        count = done < prefill ? MR_MIN(prefill - done, ROWS) : 1;
        MR_TRY(mr_session_append(job->rows, count, job->session, job->ids + done, count, err));
        for (size_t i = 0; i < count && done + i + 1 < job->n_ids; i++)
            job->total_loss -=
                log_probability(job->rows + i * vocabulary, vocabulary, job->ids[done + i + 1]);
        if (job->logits_path)
            MR_TRY(cli_output_write(&job->logits, job->rows, count * vocabulary * sizeof *job->rows,
                                    err));
    }
    return job->logits_path ? cli_output_finish(&job->logits, err) : MR_OK;
}

static json_t *number_or_null(double value)
{
    return isfinite(value) ? json_real(value) : json_null();
}

static mr_status report(const scoring *job, mr_error *err)
{
    double loss = job->n_ids > 1 ? job->total_loss / (double)(job->n_ids - 1) : NAN;
    if (job->json)
        return cli_print_json(json_pack("{s:o, s:o, s:I}", "perplexity", number_or_null(exp(loss)),
                                        "loss", number_or_null(loss), "tokens",
                                        (json_int_t)job->n_ids),
                              err);
    if (job->n_ids > 1)
        printf("perplexity %.7g over %zu tokens\n", exp(loss), job->n_ids);
    else
        puts("one token has no perplexity");
    return MR_OK;
}

int cli_score(int argc, char **argv)
{
    scoring job = {.prefill = INT32_MAX};
    const cli_option options[] = {
        {"--text", "FILE", "the text to score; - is standard input", .text = &job.text_path,
         .once = true},
        {"--ids", "FILE", "or a JSON array of token ids, taken as they are", .text = &job.ids_path,
         .once = true},
        {"--logits", "OUT.npy", "write f32 [tokens, vocabulary]; row i follows token i",
         .text = &job.logits_path, .once = true},
        {"--prefill", "N", "prefill N tokens, and decode the rest one at a time",
         .integer = &job.prefill},
        {"--json", NULL, "print one JSON object", .flag = &job.json},
        {0},
    };
    cli_parse(&(cli_syntax){"Measures the perplexity of a text: of each token after the first.",
                            {{"MODEL", .text = &job.source.name}},
                            options,
                            .engine = &job.options,
                            .model = &job.source},
              argc, argv);
    /* All machines must have the same options, and only the first reads the text. */
    if (job.options.n_nodes > 1 && !job.options.max_batch && !job.options.memory)
        job.options.max_batch = ROWS;
    if (job.options.node_rank) return cli_run_node(job.source, job.options, NULL);
    if (!job.text_path == !job.ids_path)
        cli_usage_error(argv[0], "give either --text FILE or --ids FILE");

    mr_error err;
    mr_status status = prepare(&job, &err);
    if (status == MR_OK) status = score_ids(&job, &err);
    if (status == MR_OK) status = report(&job, &err);
    cli_output_release(&job.logits);
    mr_free(job.rows);
    mr_free(job.ids);
    mr_session_free(job.session);
    mr_engine_free(job.engine);
    mr_model_free(job.options.draft);
    mr_model_free(job.model);
    return cli_finish(status, &err);
}
