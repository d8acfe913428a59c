/* A conjunction is the list of schemas that one value must satisfy, with "$ref" and "allOf"
 * flattened. These functions merge the keywords of its schemas. Treating every schema as a
 * conjunction also handles keywords next to "$ref" or "anyOf" with no extra code. Failures are
 * recorded in the grammar. */
#pragma once

#include <jansson.h>

#include "text/constraint/regex/pattern.h"
#include "text/constraint/schema/number.h"

enum { MR_MAX_CONJUNCTS = 32 };

enum {
    MR_TYPE_NULL = 1,
    MR_TYPE_BOOLEAN = 2,
    MR_TYPE_INTEGER = 4,
    MR_TYPE_FRACTION = 8, /* "number" is both */
    MR_TYPE_STRING = 16,
    MR_TYPE_ARRAY = 32,
    MR_TYPE_OBJECT = 64,
    MR_TYPE_ANY = 127,
};

typedef struct mr_conjunction {
    mr_grammar *grammar;
    const json_t *root; /* what "#" means */
    int types;          /* MR_TYPE_ bits that every schema allows */
    int count;
    const json_t *schemas[MR_MAX_CONJUNCTS]; /* last, so that a hash key can omit unused entries */
} mr_conjunction;

/* Checks a schema's own keywords, and adds it. NULL adds nothing. */
void mr_conjunction_add(mr_conjunction *all, const json_t *schema);

/* The first schema's value for a keyword, or NULL. */
const json_t *mr_conjunction_find(const mr_conjunction *all, const char *keyword);

/* The conjunction for an object's property; with NULL, for an additional property. */
mr_conjunction mr_conjunction_property(const mr_conjunction *all, const char *name);

/* The conjunction for an array's item, and the length of the longest "prefixItems". */
mr_conjunction mr_conjunction_item(const mr_conjunction *all, size_t index);
size_t mr_conjunction_prefix_length(const mr_conjunction *all);

/* The named properties, in order, as the keys of a new object. Each value says whether the property
 * is required. NULL after a failure. */
json_t *mr_conjunction_names(const mr_conjunction *all);

/* The values that "const" and "enum" leave, as a new array; NULL if there are no such keywords. */
json_t *mr_conjunction_constants(const mr_conjunction *all);

mr_range mr_conjunction_range(const mr_conjunction *all, const char *least, const char *most);
mr_number_limits mr_conjunction_limits(const mr_conjunction *all);

/* Whether no value can satisfy both. It is conservative: false may mean that it could not tell. */
bool mr_conjunction_disjoint(const mr_conjunction *a, const mr_conjunction *b);

long double mr_number_of(const json_t *number);
