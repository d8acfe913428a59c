/* Results go to standard output; progress and failures go to standard error. */
#include <stdio.h>
#include <string.h>
#include <unistd.h>

#include "base/error.h"
#include "base/memory.h"
#include "base/numbers.h"
#include "base/threads.h"
#include "cli/cli.h"

void cli_show_progress(void *user, const char *file, uint64_t done, uint64_t total)
{
    cli_progress *progress = user;
    /* A terminal gets one line that is rewritten; a log gets a new line now and then. */
    bool terminal = isatty(STDERR_FILENO), finished = total > 0 && done >= total;
    uint64_t name = mr_hash(0, file, strlen(file));
    double now = mr_now();
    if (finished ? name == progress->finished_file
                 : now - progress->shown_at < (terminal ? 0.1 : 5))
        return;
    progress->shown_at = now;
    if (finished) progress->finished_file = name;

    fprintf(stderr, "%sdownloading %s: %.1f", terminal ? "\r\033[K" : "", file, done / 1e6);
    if (total > 0)
        fprintf(stderr, " of %.1f MB (%d%%)", total / 1e6, (int)(100.0 * done / total));
    else
        fputs(" MB", stderr);
    if (finished || !terminal) fputc('\n', stderr);
}

mr_status cli_open_model(mr_model **out, const char *name, const mr_model_options *options,
                         mr_error *err)
{
    cli_progress progress = {0};
    mr_model_options shown = options ? *options : (mr_model_options){0};
    shown.size = sizeof shown;
    shown.on_progress = cli_show_progress;
    shown.user = &progress;
    return mr_model_open(out, name, &shown, err);
}

mr_status cli_print_json(json_t *value, mr_error *err)
{
    char *text;
    MR_TRY(mr_json_finish(&text, value, err));
    puts(text);
    mr_free(text);
    return MR_OK;
}

int cli_finish(mr_status status, const mr_error *err)
{
    if (status == MR_OK) return CLI_SUCCESS;
    fflush(stdout);
    fprintf(stderr, "millrace: %s\n", err->message);
    return CLI_FAILURE;
}

mr_status cli_describe_system(json_t **out, const mr_engine_options *options, mr_error *err)
{
    *out = NULL;
    char *text;
    MR_TRY(mr_system_describe(&text, options, err));
    mr_status status = mr_json_parse(out, text, strlen(text), "the machine's description", 0, err);
    mr_free(text);
    return status;
}
