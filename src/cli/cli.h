/* What the commands share: their command lines, opening a model, and reporting the outcome. */
#pragma once

#include <stdint.h>

#include "base/json.h"
#include "millrace.h"
#include "server/server.h"

/* ---- Commands -------------------------------------------------------------------------------- */

enum { CLI_SUCCESS, CLI_FAILURE, CLI_USAGE };

/* argv[0] is the command's name. Each returns the program's exit status. */
int cli_run(int argc, char **argv);
int cli_serve(int argc, char **argv);
int cli_batch(int argc, char **argv);
int cli_score(int argc, char **argv);
int cli_tokenize(int argc, char **argv);
int cli_inspect(int argc, char **argv);
int cli_bench(int argc, char **argv);
int cli_bench_op(int argc, char **argv);      /* takes the whole of a `bench` that has --op */
int cli_bench_batches(int argc, char **argv); /* likewise, with --batches or --prefills */
int cli_pull(int argc, char **argv);
int cli_tune(int argc, char **argv);
int cli_doctor(int argc, char **argv);

/* ---- Command lines --------------------------------------------------------------------------- */

enum { CLI_MAX_DRAFT_TOKENS = 15, CLI_MAX_RANKS = 64 };

/* Every use of an option that may be repeated. `items` is for mr_free(), and points into argv. */
typedef struct cli_list {
    const char **items;
    size_t count, capacity;
} cli_list;

/* One destination is set, and decides how the value is read. It keeps its default otherwise:
 *
 *   {"--json", NULL, "print one JSON object", .flag = &json},
 *   {"--port", "N", "the port to listen on", .integer = &port, .min = 0, .max = 65535},
 *   {"--op", "attention|linear", "what to measure", .choice = &op},
 *
 * An option with no destination is accepted and does nothing, unless it has a `refusal`. */
typedef struct cli_option {
    const char *name;
    const char *value; /* its name in the help; NULL if it takes none */
    const char *help;
    bool *flag;
    const char **text;
    cli_list *list;
    int32_t *integer; /* from min to max; a max of 0 is no limit */
    float *real;      /* likewise */
    uint64_t *seed;   /* any 64-bit integer */
    uint64_t *bytes;  /* such as 8G, 1.5GiB or 4096; units are powers of 1024 */
    int *choice;      /* the place of the word among those in `value` */
    json_t **json;    /* an object, into which each use is merged */
    double min, max;
    bool once;    /* a second `text`, which starts as NULL, is refused and does not replace it */
    bool several; /* a `list` takes all the words up to the next option */
    bool tokens;  /* an `integer` may be written as 4k (4,000) or 4K (4,096) */
    const char *alias;   /* another spelling of the name */
    bool *given;         /* optional: set if the option appears */
    const char *zero;    /* words for an `integer` of 0, such as "auto|-1" */
    const char *member;  /* the value is this one member of `json` */
    const char *refusal; /* why it is not supported, */
    const char *only;    /* unless its value is one of these, such as "auto|1" */
} cli_option;

typedef struct cli_operand {
    const char *name; /* such as "MODEL" */
    const char **text;
    bool optional;
} cli_operand;

typedef struct cli_source {
    const char *name;  /* a folder, a GGUF file or a hub name */
    const char *draft; /* likewise, of a drafter for it; or NULL */
    bool without_weights;
    const char *template_path;                       /* or NULL for the model's own */
    json_t *config_overrides, *generation_overrides; /* or NULL */
} cli_source;

typedef struct cli_syntax {
    const char *summary;       /* for the help */
    cli_operand operands[2];   /* unused ones are zero */
    const cli_option *options; /* up to one without a name; or NULL */
    mr_engine_options *engine; /* if given, the shared options are taken too, and change it */
    bool device_only;          /* of those, only the ones that need no model */
    bool starts_no_engine;     /* so several machines need no secret */
    cli_source *model;         /* if given, the model options are taken too, and change it */
    /* If given beside `model`, so are the options of a command that answers API requests. They set
     * the names and `defaults` here, and the model's template. */
    api_options *requests;
    const cli_option *compatible, *unlisted; /* more tables, the second left out of the help */
} cli_syntax;

/* Fills the destinations. Exits after --help, and with CLI_USAGE after a usage error. What
 * `model` and `requests` gain lives until the program exits, as argv does. */
void cli_parse(const cli_syntax *syntax, int argc, char **argv);

/* Reports a usage error that only the command can see, and exits with CLI_USAGE. */
_Noreturn void cli_usage_error(const char *command, const char *format, ...)
    __attribute__((format(printf, 2, 3)));

/* ---- Models and outcomes --------------------------------------------------------------------- */

/* mr_model_open(), with any download shown on standard error. */
mr_status cli_open_model(mr_model **out, cli_source source, mr_error *err);

/* The same, and the source's drafter, if any, as options->draft. Free both even after a failure. */
mr_status cli_open_with_draft(mr_model **out, mr_engine_options *options, cli_source source,
                              mr_error *err);

/* Names the engine's drafter on standard error, or says why the checkpoint's was left out. */
void cli_print_drafter(const mr_engine_stats *stats, const mr_engine_options *options);

/* mr_engine_create(), which says first on standard error if it waits for other machines. */
mr_status cli_create_engine(mr_engine **out, mr_model *model, const mr_engine_options *options,
                            mr_error *err);

/* The same, and the engine's first statistics. Tells a terminal why "auto" chose the CPU, and the
 * drafter. Free the engine even after a failure. */
mr_status cli_start_engine(mr_engine **out, mr_engine_stats *stats, mr_model *model,
                           const mr_engine_options *options, mr_error *err);

/* Fails if the model's chat template would refuse every chat because of `defaults`. */
mr_status cli_check_defaults(mr_model *model, const api_defaults *defaults, mr_error *err);

/* An on_progress that writes to standard error. Its `user` is a zeroed cli_progress. */
typedef struct cli_progress {
    double shown_at;
    uint64_t finished_file; /* a hash of the name of the last one reported as complete */
} cli_progress;
void cli_show_progress(void *user, const char *file, uint64_t done, uint64_t total);

/* Parses what the library gave, and releases it. */
mr_status cli_take_json(json_t **out, char *text, mr_error *err);

/* mr_system_describe(), parsed. */
mr_status cli_describe_system(json_t **out, const mr_engine_options *options, mr_error *err);

/* mr_model_describe(), parsed, from the model's config alone. */
mr_status cli_describe_config(json_t **out, mr_model *model, mr_error *err);

/* Prints `value` on a line of standard output, and releases it. NULL is out of memory. */
mr_status cli_print_json(json_t *value, mr_error *err);

/* The exit status for a command's outcome. Prints the message of a failure. */
int cli_finish(mr_status status, const mr_error *err);
