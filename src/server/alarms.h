/* How other threads ask for something to be run on the event loop. An alarm that is already
 * ringing is not queued twice, and one system call serves all that a step of the engine rings. */
#pragma once

#include <event2/event.h>
#include <sys/queue.h>

#include "millrace.h"

typedef struct api_alarms api_alarms;

/* Set the first three fields, and zero the rest. */
typedef struct api_alarm {
    api_alarms *alarms;
    void (*run)(void *user);
    void *user;
    bool ringing;
    TAILQ_ENTRY(api_alarm) link;
} api_alarm;

mr_status api_alarms_create(api_alarms **out, struct event_base *loop, mr_error *err);
void api_alarms_free(api_alarms *alarms);

/* Runs those that are ringing now; the loop does this by itself. */
void api_alarms_run(api_alarms *alarms);

/* From any thread. `user` is an api_alarm, so that this suits mr_request_options.on_ready. */
void api_alarm_ring(void *user);

/* On the loop's thread, once no other will ring it again. */
void api_alarm_cancel(api_alarm *alarm);
