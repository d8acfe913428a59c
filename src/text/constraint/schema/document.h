/* One schema document: its draft, and where its "$ref"s point. */
#pragma once

#include <jansson.h>

#include "text/constraint/grammar.h"
#include "text/constraint/intern.h"

/* Set `grammar` and `root`, and zero the rest. */
typedef struct mr_document {
    mr_grammar *grammar;
    const json_t *root;
    json_t *identified; /* schemas by their URI, from "$id" and "$anchor"; made at the first use */
    json_t *base_uris;  /* an array */
    mr_interner references; /* indexes in `base_uris`, by the address of a schema with "$ref" */
    /* The reader's memo: the addresses of schemas, and their formulas in the same order. */
    mr_interner seen;
    const struct mr_formula **formulas;
    size_t capacity;
} mr_document;

void mr_document_release(mr_document *document);

/* Whether "$schema" names draft 7 or an earlier one, where "$ref" overrides its siblings. */
bool mr_document_is_before_2019(const mr_document *document);

/* What the "$ref" of `schema` points to. If that is NULL, `*remote` says whether it lies in another
 * document. */
const json_t *mr_document_resolve(bool *remote, mr_document *document, const json_t *schema);
