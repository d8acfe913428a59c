/* What the parts of the server share. Workers read only the first group. */
#pragma once

#include "base/work_queue.h"
#include "server/alarms.h"
#include "server/http.h"
#include "server/metrics.h"
#include "server/server.h"

typedef struct api_service {
    api_options options;
    mr_model *model;
    mr_engine *engine;
    bool has_tokenizer; /* without one, prompts and replies are ids */
    int32_t context;    /* the longest sequence that the context and the cache allow */
    int32_t vocabulary;
    int64_t started; /* Unix time */

    http_listener listener;
    http_server *http;
    mr_work_queue workers;
    api_alarms *alarms;
    api_metrics metrics;
    size_t n_preparing; /* jobs with the workers */
    bool draining;
} api_service;

/* Whether a request may call the model `name`. From any thread. */
bool mr_service_has_model(const api_service *service, const char *name);

/* The callbacks of http_options, whose `user` is the service. */
void api_route_head(void *service, http_client *client);
void api_route_body(void *service, http_client *client);
