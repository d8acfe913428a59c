/* Jinja templates, rendered as transformers renders a chat template: in the immutable sandbox,
 * with trim_blocks, lstrip_blocks and loop controls, and without automatic escaping. A compiled
 * template does not change, and may be rendered from any number of threads. */
#pragma once

#include "base/json.h"
#include "text/marks.h"

/* Templates come with downloaded models, so one rendering may use only so much. */
#define MR_JINJA_MAX_SOURCE_MIB 1
#define MR_JINJA_MAX_DEPTH 1000 /* of nested syntax, calls and data together */

#ifndef MR_JINJA_MAX_STEPS           /* the fuzzers set these three lower */
#define MR_JINJA_MAX_STEPS 100000000 /* nodes evaluated and items visited */
#define MR_JINJA_MAX_TEXT_MIB 64     /* the output, and any other string */
#define MR_JINJA_MAX_MEMORY_MIB 1024 /* all values, which live until the end */
#endif

typedef struct mr_jinja mr_jinja;

/* Bad syntax gives MR_ERR_FORMAT, and a construct that we lack MR_ERR_UNSUPPORTED. Messages of
 * both functions begin with the line. */
mr_status mr_jinja_compile(mr_jinja **out, const char *source, size_t length, mr_error *err);
void mr_jinja_free(mr_jinja *jinja);

/* Fills the empty `out`, with marks on the bytes that come from `variables`, an object. `trusted`,
 * an array or NULL, holds those string nodes of `variables` that count as the template's own text.
 * An array of strings that begins with such a node stands for their concatenation.
 *
 * What would raise an exception in Python gives MR_ERR_ARGUMENT, as does passing a limit. `*steps`
 * goes on counting, memory included, so that several attempts at one text share one limit. */
mr_status mr_jinja_render(mr_marked_text *out, const mr_jinja *jinja, const json_t *variables,
                          const json_t *trusted, size_t *steps, mr_error *err);
