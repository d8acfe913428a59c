/* Checked reading of a config's values. The first fault sticks and later reads still give harmless
 * values, so a run of reads needs one check at its end. A null counts as absent. */
#pragma once

#include "base/json.h"
#include "base/names.h"

/* As a fallback: the key must be there. */
#define MR_REQUIRED (-1)

typedef struct mr_config {
    const json_t *values;
    mr_error *fault; /* never NULL; its status is MR_OK until something is wrong */
    const mr_spelling
        *keys; /* or NULL: the keys that stand for the usual ones, where it has them */
} mr_config;

const json_t *mr_config_get(mr_config config, const char *key); /* or NULL */
bool mr_config_flag(mr_config config, const char *key, bool fallback);
const char *mr_config_string(mr_config config, const char *key, const char *fallback);
mr_config mr_config_section(mr_config config, const char *key); /* an absent one is empty */

/* A whole number from `least` to `most`. */
int32_t mr_config_integer(mr_config config, const char *key, int32_t fallback, int32_t least,
                          int32_t most);

/* A number that is not negative, and one that is above zero. */
double mr_config_number(mr_config config, const char *key, double fallback);
double mr_config_positive(mr_config config, const char *key, double fallback);

/* An item of a list that has a string, or a number, for each layer. */
const char *mr_config_name_at(mr_config config, const char *key, int32_t layer);
double mr_config_number_at(mr_config config, const char *key, int32_t layer);

/* Whether a list of layers has this one. */
bool mr_config_lists(mr_config config, const char *key, int32_t layer, bool fallback);

/* Records that the key's value is not `expected`. */
void mr_config_reject(mr_config config, const char *key, const char *expected);

/* Records that the key's value is valid but not implemented. `remedy` says what is. */
void mr_config_refuse(mr_config config, const char *key, const char *remedy);
