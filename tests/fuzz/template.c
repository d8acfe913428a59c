/* The input is a Jinja template. It is rendered with the variables of jinja_cases.txt. */
#include "fuzz.h"
#include "text/jinja/jinja.h"

/* A character of one of the variables, which a template is unlikely to compute. */
static const char RARE[] = "\U0001F327";

static bool holds_rare(const void *text, size_t length)
{
    return memmem(text, length, RARE, strlen(RARE));
}

static void check_marks(const mr_marked_text *marked, bool rare_is_foreign)
{
    const char *text = marked->text.data;
    for (size_t i = 0; i <= marked->n_marks; i++) {
        size_t start = i ? marked->marks[i - 1].end : 0;
        size_t end = i < marked->n_marks ? marked->marks[i].start : marked->text.length;
        require(start < end || (start == end && (i == 0 || i == marked->n_marks)));
        require(i == marked->n_marks || end < marked->marks[i].end);
        require(is_utf8(text + start, end - start));
        require(!rare_is_foreign || !holds_rare(text + start, end - start));
    }
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
    static json_t *variables;
    if (!variables)
        require(mr_json_load(&variables, "../text/jinja/jinja_variables.json", NULL) == MR_OK);

    mr_jinja *jinja;
    mr_error err;
    if (!succeeded(mr_jinja_compile(&jinja, (const char *)data, size, &err), &err)) return 0;
    mr_marked_text marked = {0};
    if (succeeded(mr_jinja_render(&marked, jinja, variables, NULL, &(size_t){0}, &err), &err)) {
        require(is_utf8(marked.text.data, marked.text.length));
        check_marks(&marked, !holds_rare(data, size) && !memmem(data, size, "\\U", 2));
    }
    mr_marked_text_release(&marked);
    mr_jinja_free(jinja);
    return 0;
}
