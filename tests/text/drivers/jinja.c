/* Renders many Jinja templates in one process. Standard input is a JSON array of {"source",
 * "variables", "own"?}; a string of the variables that equals an item of "own" counts as the
 * template's. Standard output is an array of {"text", "marks"} or {"status", "error"}. */
#include <stdio.h>

#include "text/jinja/jinja.h"

static void gather_own(json_t *own, json_t *node, const json_t *wanted)
{
    for (size_t i = 0; i < json_array_size(wanted); i++)
        if (json_equal(node, json_array_get(wanted, i))) json_array_append(own, node);
    for (size_t i = 0; i < json_array_size(node); i++)
        gather_own(own, json_array_get(node, i), wanted);
    for (void *at = json_object_iter(node); at; at = json_object_iter_next(node, at))
        gather_own(own, json_object_iter_value(at), wanted);
}

static json_t *describe(const mr_marked_text *marked)
{
    json_t *marks = json_array();
    for (size_t i = 0; i < marked->n_marks; i++)
        json_array_append_new(marks, json_pack("[I, I]", (json_int_t)marked->marks[i].start,
                                               (json_int_t)marked->marks[i].end));
    return json_pack("{s:s%, s:o}", "text", marked->text.data, marked->text.length, "marks", marks);
}

static json_t *render(const json_t *job)
{
    json_t *source = json_object_get(job, "source"), *variables = json_object_get(job, "variables");
    json_t *own = json_array();
    gather_own(own, variables, json_object_get(job, "own"));
    mr_jinja *jinja;
    mr_marked_text marked = {0};
    mr_error err;
    mr_status status =
        mr_jinja_compile(&jinja, json_string_value(source), json_string_length(source), &err);
    if (status == MR_OK)
        status = mr_jinja_render(&marked, jinja, variables, own, &(size_t){0}, &err);
    json_t *result = status == MR_OK
                         ? describe(&marked)
                         : json_pack("{s:i, s:s}", "status", status, "error", err.message);
    mr_marked_text_release(&marked);
    mr_jinja_free(jinja);
    json_decref(own);
    return result;
}

int main(void)
{
    json_t *jobs = json_loadf(stdin, JSON_ALLOW_NUL, NULL), *results = json_array();
    int failed = !jobs;
    for (size_t i = 0; i < json_array_size(jobs); i++)
        failed |= json_array_append_new(results, render(json_array_get(jobs, i)));
    failed |= json_dumpf(results, stdout, 0);
    json_decref(results);
    json_decref(jobs);
    return failed != 0;
}
