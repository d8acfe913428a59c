/* Opening a model and starting its engine, with what the user should know on standard error. */
#include <stdio.h>
#include <string.h>
#include <unistd.h>

#include "base/error.h"
#include "base/numbers.h"
#include "base/threads.h"
#include "cli/cli.h"
#include "cli/input.h"
#include "cli/terminal.h"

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

    if (terminal) fputs("\r\033[K", cli_unguarded_stderr());
    fprintf(stderr, "downloading %s: %.1f", file, done / 1e6);
    if (total > 0)
        fprintf(stderr, " of %.1f MB (%d%%)", total / 1e6, (int)(100.0 * done / total));
    else
        fputs(" MB", stderr);
    if (finished || !terminal) fputc('\n', stderr);
}

/* Gives NULL if there are none. */
static mr_status print_overrides(char **text, json_t *overrides, mr_error *err)
{
    return json_object_size(overrides) ? mr_json_finish(text, json_incref(overrides), err) : MR_OK;
}

mr_status cli_open_model(mr_model **out, cli_source source, mr_error *err)
{
    *out = NULL;
    char *chat_template = NULL, *config = NULL, *generation = NULL;
    size_t length;
    if (source.template_path)
        MR_TRY(cli_read_text(&chat_template, &length, source.template_path, CLI_TIDY, err));
    mr_status status = print_overrides(&config, source.config_overrides, err);
    if (status == MR_OK) status = print_overrides(&generation, source.generation_overrides, err);
    const mr_model_options options = {.size = sizeof options,
                                      .without_weights = source.without_weights,
                                      .chat_template = chat_template,
                                      .on_progress = cli_show_progress,
                                      .user = &(cli_progress){0},
                                      .config_overrides = config,
                                      .generation_overrides = generation};
    if (status == MR_OK) status = mr_model_open(out, source.name, &options, err);
    mr_free(chat_template);
    mr_free(config);
    mr_free(generation);
    return status;
}

mr_status cli_open_with_draft(mr_model **out, mr_engine_options *options, cli_source source,
                              mr_error *err)
{
    MR_TRY(cli_open_model(out, source, err));
    if (!source.draft) return MR_OK;
    const cli_source draft = {source.draft, .without_weights = source.without_weights};
    mr_status status = cli_open_model(&options->draft, draft, err);
    if (status != MR_OK) mr_error_prefix(err, "the drafter");
    return status;
}

/* `kwargs` may be NULL. */
static mr_status try_chat(mr_model *model, json_t *kwargs, mr_error *err)
{
    char *text;
    mr_chat *chat;
    json_t *sample = json_pack("{s[{ssss}]sO*}", "messages", "role", "user", "content", "Hello",
                               "chat_template_kwargs", kwargs);
    MR_TRY(mr_json_finish(&text, sample, err));
    mr_status status = mr_chat_create(&chat, model, text, err);
    mr_chat_free(chat);
    mr_free(text);
    return status;
}

mr_status cli_check_defaults(mr_model *model, const api_defaults *defaults, mr_error *err)
{
    if (!defaults->template_kwargs || try_chat(model, NULL, NULL) != MR_OK) return MR_OK;
    mr_status status = try_chat(model, defaults->template_kwargs, err);
    if (status != MR_OK) mr_error_prefix(err, "--default-chat-template-kwargs");
    return status;
}

void cli_print_drafter(const mr_engine_stats *stats, const mr_engine_options *options)
{
    if (stats->drafter)
        fprintf(stderr, "Drafter: %s, %s%d %s a round\n", stats->drafter,
                options->fixed_drafts ? "" : "up to ", (int)stats->draft_tokens,
                stats->draft_tokens == 1 ? "token" : "tokens");
    else if (stats->drafter_reason)
        fprintf(stderr, "Drafter: none (%s)\n", stats->drafter_reason);
}

mr_status cli_create_engine(mr_engine **out, mr_model *model, const mr_engine_options *options,
                            mr_error *err)
{
    if (options->n_nodes > 1)
        fprintf(stderr, "Machine 0 waits for %d more at %s, port %d.\n", options->n_nodes - 1,
                options->master_addr, options->master_port);
    return mr_engine_create(out, model, options, err);
}

mr_status cli_start_engine(mr_engine **out, mr_engine_stats *stats, mr_model *model,
                           const mr_engine_options *options, mr_error *err)
{
    *stats = (mr_engine_stats){.size = sizeof *stats};
    MR_TRY(cli_create_engine(out, model, options, err));
    MR_TRY(mr_engine_read_stats(stats, *out, err));
    if (!isatty(STDERR_FILENO)) return MR_OK;
    if (stats->cpu_reason) fprintf(stderr, "millrace: running on the CPU: %s\n", stats->cpu_reason);
    cli_print_drafter(stats, options);
    return MR_OK;
}
