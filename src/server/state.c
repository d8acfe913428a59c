#include "server/state.h"

#include <signal.h>
#include <time.h>

#include "base/error.h"

enum { MAX_PARSING_BYTES = 64 << 20 }; /* of the bodies that worker threads parse at once */

static mr_status create_loop(struct event_base **out, mr_error *err)
{
    struct event_config *config = event_config_new();
    if (!config) return mr_fail_memory(err);
    event_config_require_features(config, EV_FEATURE_ET);
    *out = event_base_new_with_config(config);
    event_config_free(config);
    return *out ? MR_OK
                : mr_fail(err, MR_ERR_MEMORY, "out of memory or descriptors for an event loop");
}

mr_status api_server_init(api_server *server, mr_model *model, mr_engine *engine,
                          const api_options *options, event_callback_fn on_signal, void *user,
                          mr_error *err)
{
    static const int SIGNALS[] = {SIGTERM, SIGINT};
    *server = (api_server){*options, model, engine, .started = time(NULL)};
    mr_work_queue_init(&server->workers, MR_MAX_WORKERS, MAX_PARSING_BYTES);
    MR_TRY(create_loop(&server->loop, err));
    for (int i = 0; i < 2; i++) {
        server->signals[i] = evsignal_new(server->loop, SIGNALS[i], on_signal, user);
        if (!server->signals[i] || event_add(server->signals[i], NULL) != 0)
            return mr_fail_memory(err);
    }

    mr_engine_stats stats = {.size = sizeof stats};
    bool has_template;
    MR_TRY(mr_engine_read_stats(&stats, engine, err));
    MR_TRY(mr_model_check_text(&server->has_tokenizer, &has_template, model, err));
    server->context = stats.longest_sequence;
    server->vocabulary = stats.vocabulary;
    return http_wakeup_queue_init(&server->wakeups, server->loop, err);
}

void api_server_release(api_server *server)
{
    for (int i = 0; i < 2; i++) /* first, so that a signal can end the wait for the workers */
        if (server->signals[i]) event_free(server->signals[i]);
    if (server->check_timer) event_free(server->check_timer);
    if (server->drain_timer) event_free(server->drain_timer);
    mr_work_queue_release(&server->workers); /* they hand their generations back by a wakeup */
    http_wakeup_queue_release(&server->wakeups);
    if (server->loop) event_base_free(server->loop);
}
