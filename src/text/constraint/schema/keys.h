/* The keys of an object: those that its schemas name, in order, and then all the others, in classes
 * whose keys are asked the same. */
#pragma once

#include "text/constraint/schema/conjunction.h"

/* An automaton cannot remember keys, so it cannot tell a new one from a duplicate. But keys whose
 * checksums differ are different, which is how they are counted towards "minProperties". */
enum { MR_KEY_CHECKSUMS = 11, MR_ANY_CHECKSUM = MR_KEY_CHECKSUMS };

typedef struct mr_key_class {
    mr_key key;
    bool required;
    /* False for a key that only a negated schema mentions, or none, in an object that names its
     * properties and does not ask for more. */
    bool invited;
    mr_pattern pattern;                  /* of a class without a name */
    int32_t rules[MR_KEY_CHECKSUMS + 1]; /* each is built at its first use */
} mr_key_class;

typedef struct mr_keys {
    mr_schema_compiler *compiler;
    mr_key_class *items;
    size_t n_named, count, capacity;
    json_t *names; /* as keys; the value is the index in `items` */
    mr_formulas tests;
} mr_keys;

void mr_keys_find(mr_keys *keys, const mr_conjunction *all);
void mr_keys_release(mr_keys *keys);

/* The rule for the keys of a class without a name that have `checksum`. */
int32_t mr_keys_rule(mr_keys *keys, size_t index, int checksum);
