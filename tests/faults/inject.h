/* Makes a chosen host allocation, CUDA call or write fail. */
#pragma once

#include <stdbool.h>
#include <stddef.h>

typedef enum fault_kind {
    FAULT_NONE,
    /* Blocks that we, jansson, PCRE2 or utf8proc ask for; and our mappings, threads and pieces of
     * arenas. */
    FAULT_MEMORY,
    FAULT_CUDA, /* calls on the mock driver, NVRTC and cuBLASLt, but for those that only release */
    FAULT_DISK, /* whatever of ours needs room on a disk */
} fault_kind;

void faults_init(void);

/* From now on nothing fails, and occasions are only surveyed. */
void faults_survey(fault_kind kind);

/* Whether, in the survey, no earlier occasion came through the same few innermost calls. */
bool faults_is_novel(size_t occasion);

/* From now on, occasions `first` to `last` fail. They count from 1, over all threads. */
void faults_arm(fault_kind kind, size_t first, size_t last);

/* Gives the number of occasions since arming. */
size_t faults_disarm(void);

/* Prints the calls that led to the first failure. */
void faults_print_stack(void);

/* The sum of the sizes of all blocks asked for since arming, even with FAULT_NONE. */
size_t faults_bytes_asked(void);

typedef struct holdings {
    size_t heap_bytes, mappings, descriptors;
} holdings;

/* The mocks' handles are on the heap too. This is exact only under the settings of glibc that
 * tests/faults/test_faults.py makes, or under AddressSanitizer. */
holdings count_holdings(void);
