#include "text/constraint/schema/document.h"

#include <stdlib.h>

#include "text/slice.h"

void mr_document_release(mr_document *document)
{
    json_decref(document->identified);
    json_decref(document->base_uris);
    mr_interner_release(&document->references);
    mr_interner_release(&document->seen);
    mr_free(document->formulas);
}

/* The number of a draft up to 7, or 0. */
static int old_draft(const mr_document *document)
{
    enum { MAX_URI_BYTES = 64 };
    static const char PATH[] = "json-schema.org/draft-0";
    mr_slice uri = mr_json_slice(json_object_get(document->root, "$schema"));
    const char *found = uri.length <= MAX_URI_BYTES ? strstr(uri.data, PATH) : NULL;
    return found ? (int)strtol(found + strlen(PATH), NULL, 10) : 0;
}

bool mr_document_is_before_2019(const mr_document *document)
{
    return old_draft(document);
}

/* The length of a URI's "scheme:", or 0 if it is relative. */
static size_t scheme_length(const char *uri)
{
    size_t length = strcspn(uri, ":/?#");
    return uri[length] == ':' ? length + 1 : 0;
}

/* Resolves `reference` against `base`, which has no fragment, as RFC 3986 does, except that ".."
 * is not interpreted. Gives a new string without an empty fragment, or NULL after a failure. */
static char *join_uri(mr_grammar *grammar, const char *base, const char *reference)
{
    size_t kept = strlen(base), scheme = scheme_length(base), length = strlen(reference);
    if (!mr_grammar_count_steps(grammar, kept + length)) return NULL;
    if (length && reference[length - 1] == '#') length--;
    if (scheme_length(reference)) {
        kept = 0;
    } else if (reference[0] == '/') {
        bool keeps_host = reference[1] != '/' && !strncmp(base + scheme, "//", 2);
        kept = keeps_host ? scheme + 2 + strcspn(base + scheme + 2, "/") : scheme;
    } else if (length && reference[0] != '#') {
        while (kept > scheme && base[kept - 1] != '/') kept--;
        if (!strncmp(reference, "./", 2)) reference += 2, length -= 2;
    }
    char *uri = mr_format("%.*s%.*s", (int)kept, base, (int)length, reference);
    if (!uri) mr_grammar_fail_memory(grammar);
    return uri;
}

static const char *base_uri(const mr_document *document, size_t index)
{
    return mr_json_slice(json_array_get(document->base_uris, index)).data;
}

static void identify(mr_document *document, const char *uri, json_t *schema)
{
    if (!json_object_get(document->identified, uri) &&
        json_object_set_nocheck(document->identified, uri, schema))
        mr_grammar_fail_memory(document->grammar);
}

/* Records the names of a schema, and returns the base URI of what it holds. */
static size_t index_names(mr_document *document, json_t *schema, size_t base)
{
    int draft = old_draft(document);
    const char *id = json_string_value(json_object_get(schema, draft && draft <= 4 ? "id" : "$id"));
    if (draft && json_object_get(schema, "$ref") && schema != document->root) id = NULL;
    char *uri = id ? join_uri(document->grammar, base_uri(document, base), id) : NULL;
    if (uri) identify(document, uri, schema);
    if (uri && id[0] != '#') {
        base = json_array_size(document->base_uris);
        if (json_array_append_new(document->base_uris, json_stringn(uri, strcspn(uri, "#"))))
            mr_grammar_fail_memory(document->grammar);
        identify(document, base_uri(document, base), schema);
    }
    mr_free(uri);

    const char *anchor = json_string_value(json_object_get(schema, "$anchor"));
    if (!anchor || !mr_grammar_count_steps(document->grammar, strlen(base_uri(document, base))))
        return base;
    uri = mr_format("%s#%s", base_uri(document, base), anchor);
    if (uri)
        identify(document, uri, schema);
    else
        mr_grammar_fail_memory(document->grammar);
    mr_free(uri);
    return base;
}

static bool is_one_of(const char *key, const char *const *keywords)
{
    while (*keywords && strcmp(key, *keywords) != 0) keywords++;
    return *keywords;
}

/* With `is_map`, the keys of `value` are names rather than keywords. */
static void index_schemas(mr_document *document, json_t *value, size_t base, bool is_map)
{
    static const char *const DATA[] = {"const", "enum", "default", "examples", NULL};
    static const char *const MAPS[] = {"properties",   "patternProperties", "$defs", "definitions",
                                       "dependencies", "dependentSchemas",  NULL};
    if (!mr_grammar_count_steps(document->grammar, 1)) return;
    for (size_t i = 0; i < json_array_size(value); i++)
        index_schemas(document, json_array_get(value, i), base, false);
    if (!json_is_object(value)) return;

    if (!is_map) base = index_names(document, value, base);
    if (base && json_object_get(value, "$ref")) {
        int32_t number = mr_intern(&document->references, &value, sizeof value);
        if (number < 0)
            mr_grammar_fail_memory(document->grammar);
        else
            document->references.items[number].value = base;
    }
    const char *key;
    json_t *part;
    json_object_foreach(value, key, part)
    {
        if (is_map || !is_one_of(key, DATA))
            index_schemas(document, part, base, !is_map && is_one_of(key, MAPS));
    }
}

/* Reads and unescapes one segment of a JSON Pointer in a URI fragment, and returns the rest. */
static const char *read_step(mr_buffer *step, const char *at)
{
    for (; *at && *at != '/'; at++) {
        char byte = *at;
        if (byte == '~' && (at[1] == '0' || at[1] == '1')) {
            byte = *++at == '0' ? '~' : '/';
        } else if (byte == '%' && isxdigit((uint8_t)at[1]) && isxdigit((uint8_t)at[2])) {
            byte = strtol((char[]){at[1], at[2], '\0'}, NULL, 16);
            at += 2;
        }
        mr_buffer_append_byte(step, byte);
    }
    return at;
}

static const json_t *follow_pointer(mr_grammar *grammar, const json_t *target, const char *pointer)
{
    while (*pointer && target) {
        mr_buffer step = {0};
        pointer = read_step(&step, pointer + 1);
        const char *name = step.data ? step.data : "";
        if (step.failed) mr_grammar_fail_memory(grammar);
        target = json_is_array(target) && isdigit((uint8_t)name[0])
                     ? json_array_get(target, strtoul(name, NULL, 10))
                     : json_object_get(target, name);
        mr_buffer_release(&step);
    }
    return target;
}

const json_t *mr_document_resolve(bool *remote, mr_document *document, const json_t *schema)
{
    mr_grammar *grammar = document->grammar;
    if (!document->identified) {
        document->identified = json_object();
        document->base_uris = json_pack("[s]", "");
        if (!document->base_uris) mr_grammar_fail_memory(grammar);
        identify(document, "", (json_t *)document->root);
        index_schemas(document, (json_t *)document->root, 0, false);
    }
    const char *reference = json_string_value(json_object_get(schema, "$ref"));
    int32_t number = mr_intern(&document->references, &schema, sizeof schema);
    if (number < 0) mr_grammar_fail_memory(grammar);
    int32_t base = number < 0 ? -1 : document->references.items[number].value;
    char *uri = join_uri(grammar, base < 0 ? "" : base_uri(document, base), reference);
    *remote = false;
    if (!uri) return NULL;

    size_t length = strcspn(uri, "#");
    const json_t *resource = json_object_getn(document->identified, uri, length);
    const json_t *target = uri[length] && uri[length + 1] == '/'
                               ? follow_pointer(grammar, resource, uri + length + 1)
                               : json_object_get(document->identified, uri);
    mr_free(uri);
    *remote = !resource;
    /* Generators put an "$id" on each part, and still write pointers from the root. */
    if (!target && !strncmp(reference, "#/", 2))
        target = follow_pointer(grammar, document->root, reference + 1);
    return target;
}
