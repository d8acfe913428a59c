/* Uses of the public interface, and the server, to be tried under faults. */
#pragma once

#include <jansson.h>

#include "millrace_ops.h"

enum { MOST_REQUESTS = 1024 };

/* One run. A scenario leaves here all that it makes, so that it can return at the first error. */
typedef struct trial {
    const json_t *settings;
    uint64_t digest; /* of all results */

    mr_model *model, *draft;
    mr_engine *engine;

    char *text;
    int32_t *ids;
    mr_constraint *constraint;
    mr_reply_parser *parser;
    mr_request *requests[MOST_REQUESTS];
    mr_session *session;

    mr_context *context;
    mr_matrix *matrix;
    mr_plan *plan;
    mr_operator *operators[3];
    void *arrays[3];
} trial;

static inline const char *text_of(const trial *t, const char *key)
{
    return json_string_value(json_object_get(t->settings, key));
}

static inline int32_t number_of(const trial *t, const char *key)
{
    return (int32_t)json_integer_value(json_object_get(t->settings, key));
}

/* What is made before the faults begin, and must still work after them. */
typedef enum ground { ON_NOTHING, ON_MODEL, ON_ENGINE } ground;

typedef struct scenario {
    const char *name;
    ground ground;
    mr_status (*run)(trial *t, mr_error *err);
} scenario;

mr_status serve(trial *t, mr_error *err); /* in serve.c */

const scenario *find_scenario(const json_t *settings); /* by its "scenario"; or NULL */
mr_status lay_ground(trial *t, ground wanted, mr_error *err);

/* Releases all but that ground. */
void clear_trial(trial *t, ground kept);
