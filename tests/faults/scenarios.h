/* Uses of the public interface, to be tried under faults. */
#pragma once

#include <jansson.h>

#include "millrace_ops.h"

enum { MOST_REQUESTS = 1024 };

/* One run. A scenario leaves here all that it makes, so that it can return at the first error. */
typedef struct trial {
    const json_t *settings;
    uint64_t digest; /* of all results */

    mr_model *model;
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

/* What is made before the faults begin, and must still work after them. */
typedef enum ground { ON_NOTHING, ON_MODEL, ON_ENGINE } ground;

typedef struct scenario {
    const char *name;
    ground ground;
    mr_status (*run)(trial *t, mr_error *err);
} scenario;

const scenario *find_scenario(const json_t *settings); /* by its "scenario"; or NULL */
mr_status lay_ground(trial *t, ground wanted, mr_error *err);

/* Releases all but that ground. */
void clear_trial(trial *t, ground kept);
