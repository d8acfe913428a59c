/* The input is JSON, or not. Our reader must take exactly what jansson's does, and give the same
 * value; and as a reader of models' files it must take at least that. Only ours takes half of a
 * surrogate pair. */
#include "fuzz.h"

static void require_same(json_t *ours, const json_t *theirs)
{
    char *a = mr_json_print(ours, 0), *b = mr_json_print(theirs, 0); /* which keeps order and -0 */
    require(a && b && !strcmp(a, b));
    mr_free(a);
    mr_free(b);
    json_decref(ours);
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
    static const size_t FLAGS[] = {JSON_DECODE_ANY, JSON_REJECT_DUPLICATES,
                                   JSON_DECODE_ANY | JSON_DECODE_INT_AS_REAL};
    const char *text = (const char *)data;
    for (size_t i = 0; i < MR_COUNT(FLAGS); i++) {
        /* jansson passes over a zero byte after a number or a word, which no JSON may hold. */
        json_error_t why = {0};
        json_t *theirs =
            memchr(text, 0, size) ? NULL : json_loadb(text, size, FLAGS[i] | JSON_ALLOW_NUL, &why);
        json_t *ours;
        mr_error err;
        if (succeeded(mr_json_decode(&ours, text, size, "x", FLAGS[i], &err), &err)) {
            strstr(why.text, "invalid Unicode") ? json_decref(ours) : require_same(ours, theirs);
        } else if (strstr(err.message, "nested more than")) {
            json_decref(theirs);
            continue;
        } else {
            require(!theirs);
        }
        succeeded(mr_json_parse(&ours, text, size, "x", FLAGS[i], &err), &err);
        theirs ? require_same(ours, theirs) : json_decref(ours);
        json_decref(theirs);
    }
    return 0;
}
