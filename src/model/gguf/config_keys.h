/* Checked reading of the keys under a GGUF architecture's prefix, which is left out of `key`. As
 * with mr_config, the first fault sticks and later reads give harmless values. Each key that is
 * asked for is noted, so that the others can be refused. */
#pragma once

#include "checkpoint/gguf.h"
#include "model/families/config.h"

typedef struct mr_gguf_keys {
    const mr_gguf *gguf;
    const char *architecture;
    int32_t n_blocks; /* the length of a list that has a value for each layer */
    json_t *read;     /* the keys that were asked for, under their whole names */
    mr_error fault;
} mr_gguf_keys;

mr_name mr_keys_name(const mr_gguf_keys *keys, const char *key); /* with the prefix */

/* Gives a config that holds the key of this whole name, if the file has it. */
mr_config mr_keys_fetch(mr_gguf_keys *keys, const char *name);

const json_t *mr_keys_get(mr_gguf_keys *keys, const char *key); /* or NULL */

/* A whole number of at least `least`, which may be listed for each layer if all have the same. */
int32_t mr_keys_size(mr_gguf_keys *keys, const char *key, int32_t fallback, int32_t least);

/* A layer's own whole number or boolean, from a list or from one value for all. */
int32_t mr_keys_of_layer(mr_gguf_keys *keys, const char *key, int32_t layer, int32_t fallback);

double mr_keys_number(mr_gguf_keys *keys, const char *key, double fallback); /* not negative */

/* Refuses the key if it has any other value. */
void mr_keys_expect(mr_gguf_keys *keys, const char *key, double value);

/* As mr_config_reject() and mr_config_refuse(). */
void mr_keys_reject(mr_gguf_keys *keys, const char *key, const char *expected);
void mr_keys_refuse(mr_gguf_keys *keys, const char *key, const char *remedy);

/* Refuses any key that starts with `opening` and has not been asked for. */
void mr_keys_refuse_unread(mr_gguf_keys *keys, const char *opening);

/* These take over `value`, and record a lack of memory as the fault. */
void mr_keys_set(mr_gguf_keys *keys, json_t *object, const char *name, json_t *value);
void mr_keys_append(mr_gguf_keys *keys, json_t *array, json_t *value);
