/* Changing the bytes of JSON mostly gives a syntax error, which tests only its reader. So three
 * times in four, an input that is a JSON object has one of its values changed instead. */
#include "base/numbers.h"
#include "fuzz.h"

size_t LLVMFuzzerMutate(uint8_t *data, size_t size, size_t most);
size_t LLVMFuzzerCustomMutator(uint8_t *data, size_t size, size_t most, unsigned seed);
size_t LLVMFuzzerCustomCrossOver(const uint8_t *first, size_t first_size, const uint8_t *second,
                                 size_t second_size, uint8_t *out, size_t most, unsigned seed);

/* Where a value lies: under `key` in an object, or at `index` in an array. */
typedef struct place {
    json_t *parent, *value;
    const char *key;
    size_t index;
} place;

static size_t below(uint64_t *random, size_t limit)
{
    return (*random = mr_mix(*random)) % limit;
}

static void visit(place *chosen, size_t *seen, place here, uint64_t *random)
{
    json_t *at = here.value;
    if (here.parent && !below(random, ++*seen)) *chosen = here;
    for (size_t i = 0; i < json_array_size(at); i++)
        visit(chosen, seen, (place){at, json_array_get(at, i), .index = i}, random);
    for (void *it = json_object_iter(at); it; it = json_object_iter_next(at, it))
        visit(chosen, seen, (place){at, json_object_iter_value(it), json_object_iter_key(it)},
              random);
}

/* Every place is as likely as any other. An empty object offers a new one. */
static place choose(json_t *root, uint64_t *random)
{
    place chosen = {root, json_null(), ""};
    visit(&chosen, &(size_t){0}, (place){.value = root}, random);
    return chosen;
}

/* Sets a member of an object, or inserts into an array. */
static void add(place at, const char *key, json_t *value)
{
    if (at.key)
        json_object_set_new(at.parent, key ? key : at.key, value);
    else
        json_array_insert_new(at.parent, at.index, value);
}

static void replace(place at, json_t *value)
{
    if (at.key)
        json_object_set_new(at.parent, at.key, value);
    else
        json_array_set_new(at.parent, at.index, value);
}

static json_t *edge_value(uint64_t *random)
{
    static const char *const EDGES[] = {
        "null", "true",  "false", "[]",     "{}",         "\"\"",       "\"\\u0000\"",
        "0",    "1",     "-1",    "2",      "0.5",        "-0.0",       "1e-320",
        "1e38", "1e308", "4096",  "100000", "2147483647", "4294967296", "-9223372036854775808",
    };
    return json_loads(EDGES[below(random, MR_COUNT(EDGES))], JSON_DECODE_ANY | JSON_ALLOW_NUL,
                      NULL);
}

/* NULL, which changes nothing, if the result is not UTF-8. */
static json_t *changed_text(const char *text, size_t length)
{
    char changed[1024];
    length = MR_MIN(length, sizeof changed);
    memcpy(changed, text, length);
    return json_stringn(changed, LLVMFuzzerMutate((uint8_t *)changed, length, sizeof changed));
}

static json_t *changed_value(json_t *value, uint64_t *random)
{
    if (json_is_string(value))
        return changed_text(json_string_value(value), json_string_length(value));
    if (!json_is_integer(value)) return json_pack("[O]", value);
    uint64_t n = json_integer_value(value);
    uint64_t near[] = {n + 1, n - 1, n * 2, n / 2, n << 16, -n, (uint64_t)1 << below(random, 34)};
    return json_integer((json_int_t)near[below(random, MR_COUNT(near))]);
}

static void rename_member(place at)
{
    json_t *key = changed_text(at.key, strlen(at.key));
    json_object_set(at.parent, json_string_value(key), at.value);
    json_decref(key);
}

static void change(json_t *root, uint64_t *random)
{
    place at = choose(root, random), other = choose(root, random);
    switch (below(random, 8)) {
    case 0: replace(at, edge_value(random)); break;
    case 1: replace(at, json_deep_copy(other.value)); break;
    case 2: add(at, other.key, json_deep_copy(other.value)); break;
    case 3:
        at.key ? json_object_del(at.parent, at.key) : json_array_remove(at.parent, at.index);
        break;
    case 4:
        if (at.key) rename_member(at);
        break;
    default: replace(at, changed_value(at.value, random));
    }
}

/* Releases `root`. Gives 0, and writes nothing, if it does not fit. */
static size_t print(uint8_t *out, size_t most, json_t *root)
{
    size_t size = json_dumpb(root, NULL, 0, JSON_COMPACT);
    size = size <= most ? json_dumpb(root, (char *)out, most, JSON_COMPACT) : 0;
    json_decref(root);
    return size;
}

size_t LLVMFuzzerCustomMutator(uint8_t *data, size_t size, size_t most, unsigned seed)
{
    uint64_t random = seed;
    json_t *root = below(&random, 4) ? parse_object(data, size) : NULL;
    if (root) change(root, &random);
    size_t printed = root ? print(data, most, root) : 0;
    return printed ? printed : LLVMFuzzerMutate(data, size, most);
}

/* Grafts a value of the second input into the first, or else the end of its bytes. */
size_t LLVMFuzzerCustomCrossOver(const uint8_t *first, size_t first_size, const uint8_t *second,
                                 size_t second_size, uint8_t *out, size_t most, unsigned seed)
{
    uint64_t random = seed;
    json_t *root = parse_object(first, first_size), *donor = parse_object(second, second_size);
    if (root && donor) {
        place graft = choose(donor, &random);
        add(choose(root, &random), graft.key, json_incref(graft.value));
        json_decref(donor);
        return print(out, most, root);
    }
    json_decref(root);
    json_decref(donor);
    size_t head = below(&random, MR_MIN(first_size, most) + 1);
    size_t tail = below(&random, MR_MIN(second_size, most - head) + 1);
    memcpy(out, first, head);
    memcpy(out + head, second + second_size - tail, tail);
    return head + tail;
}
