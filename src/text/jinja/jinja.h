/* A Jinja2 implementation for chat templates, configured as transformers configures it: the
 * immutable sandbox, trim_blocks, lstrip_blocks and loop controls, and no autoescaping. A compiled
 * template is immutable, and may be rendered from any number of threads.
 *
 * lexer.c and parse_*.c build an AST (ast.h), which interpreter.c walks. Names that begin with py_
 * model Python's values and their behaviour. */
#pragma once

#include "base/json.h"
#include "text/marks.h"

/* Templates come with downloaded models and cannot be trusted to end, so a rendering has limits. */
#define MR_JINJA_MAX_SOURCE_MIB 1
#define MR_JINJA_MAX_DEPTH 1000 /* of nested syntax, calls and data together */

#ifndef MR_JINJA_MAX_STEPS           /* the fuzzers set these three lower */
#define MR_JINJA_MAX_STEPS 100000000 /* nodes evaluated and items visited */
#define MR_JINJA_MAX_TEXT_MIB 64     /* the output, and any other string */
#define MR_JINJA_MAX_MEMORY_MIB 1024 /* all values, which live until the end */
#endif

typedef struct mr_jinja mr_jinja;

/* Bad syntax gives MR_ERR_FORMAT, and a construct that we do not implement MR_ERR_UNSUPPORTED.
 * Error messages from compiling and from rendering begin with the line number. */
mr_status mr_jinja_compile(mr_jinja **out, const char *source, size_t length, mr_error *err);
void mr_jinja_free(mr_jinja *jinja);

/* Renders into the empty `out`, and marks the bytes that came from `variables`, a JSON object.
 * `trusted` is NULL, or an array of those string nodes of `variables` that count as template text
 * and so stay unmarked. They are compared by address. In `variables`, an array of strings that
 * begins with a trusted node is passed to the template as their concatenation.
 *
 * A Python exception, or exceeding a limit, gives MR_ERR_ARGUMENT. `*steps` is read and updated,
 * with memory use converted to steps, so that several attempts at one prompt share one limit. */
mr_status mr_jinja_render(mr_marked_text *out, const mr_jinja *jinja, const json_t *variables,
                          const json_t *trusted, size_t *steps, mr_error *err);
