/* The input is a Jinja template. It is rendered with the variables of tests/jinja_cases.txt. */
#include "fuzz.h"
#include "text/jinja/jinja.h"

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
    static json_t *variables;
    if (!variables) require(mr_json_load(&variables, "../jinja_variables.json", NULL) == MR_OK);

    mr_jinja *jinja;
    mr_error err;
    if (!succeeded(mr_jinja_compile(&jinja, (const char *)data, size, &err), &err)) return 0;
    mr_buffer text = {0};
    if (succeeded(mr_jinja_render(&text, jinja, variables, &(size_t){0}, &err), &err))
        require(is_utf8(text.data, text.length));
    mr_buffer_release(&text);
    mr_jinja_free(jinja);
    return 0;
}
