/* A rank's end of its control stream. */
#pragma once

#include <pthread.h>

typedef struct mr_rank_channel {
    int socket;
    pthread_mutex_t sending; /* keeps a heartbeat out of the middle of a message */
} mr_rank_channel;
