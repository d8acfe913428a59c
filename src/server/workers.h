/* Threads for what would stall the event loop: parsing, templates, tokenising and schemas. */
#pragma once

#include "millrace.h"

typedef struct api_workers api_workers;

/* The caller's, until `run` is called. */
typedef struct api_work {
    void (*run)(void *user);
    void *user;
    struct api_work *next;
} api_work;

mr_status api_workers_create(api_workers **out, mr_error *err);
void api_workers_add(api_workers *workers, api_work *work);

/* Waits for all work to be done. */
void api_workers_free(api_workers *workers);
