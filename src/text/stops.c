/* One Knuth-Morris-Pratt matcher for each stop string. Its failure table (`borders`) is built
 * lazily, only as far as the reply has matched, so a long stop string costs no more than its copy
 * until then. */
#include "text/stops.h"

#include "base/error.h"
#include "base/numbers.h"
#include "base/utf8.h"

typedef struct mr_stop {
    mr_slice string;
    size_t matched;  /* length of the prefix that the reply ends with; less than the whole */
    size_t *borders; /* [i]: the longest proper prefix of bytes 0 to i that is also their suffix */
    size_t n_borders, capacity;
} mr_stop;

mr_status mr_stops_check(const char *const *strings, size_t count, mr_error *err)
{
    for (size_t i = 0; i < count; i++) {
        const char *string = strings ? strings[i] : NULL;
        if (!string || !*string)
            return mr_fail(err, MR_ERR_ARGUMENT, "stop string %zu is empty", i + 1);
        if (mr_utf8_valid_length(string, strlen(string)) < strlen(string))
            return mr_fail(err, MR_ERR_ARGUMENT, "stop string %zu is not UTF-8", i + 1);
    }
    return MR_OK;
}

bool mr_stops_init(mr_stops *stops, const char *const *strings, size_t count)
{
    *stops = (mr_stops){0};
    if (count == 0) return true;
    stops->items = mr_arena_alloc(&stops->arena, count, sizeof *stops->items);
    for (size_t i = 0; stops->items && i < count; i++) {
        size_t length = strlen(strings[i]);
        const char *copy = mr_arena_copy(&stops->arena, strings[i], length);
        if (!copy) break;
        stops->items[stops->count++].string = (mr_slice){copy, length};
    }
    return stops->count == count;
}

void mr_stops_release(mr_stops *stops)
{
    for (size_t i = 0; i < stops->count; i++) mr_free(stops->items[i].borders);
    mr_arena_release(&stops->arena);
    mr_buffer_release(&stops->held);
    *stops = (mr_stops){0};
}

static size_t matched_after(const mr_stop *stop, size_t matched, char byte)
{
    while (matched && stop->string.data[matched] != byte) matched = stop->borders[matched - 1];
    return matched + (stop->string.data[matched] == byte);
}

/* Returns false when memory runs out. */
static bool advance(mr_stop *stop, char byte)
{
    size_t matched = matched_after(stop, stop->matched, byte);
    if (matched > stop->n_borders) {
        if (!mr_reserve(&stop->borders, &stop->capacity, matched)) return false;
        size_t last = stop->n_borders++;
        stop->borders[last] = last ? matched_after(stop, stop->borders[last - 1], byte) : 0;
    }
    stop->matched = matched;
    return true;
}

bool mr_stops_filter(mr_buffer *text, mr_stops *stops, bool armed)
{
    if (stops->count == 0 || text->length == 0) return false;
    mr_buffer *held = &stops->held;
    /* `begun` and `found` are the lengths of the longest partial and complete matches that end at
     * `at`. */
    size_t at = held->length, begun = at, found = 0;
    mr_buffer_append(held, text->data, text->length);
    for (; at < held->length && !found; at++) {
        begun = 0;
        for (mr_stop *stop = stops->items; stop < stops->items + stops->count; stop++) {
            if (!advance(stop, held->data[at])) held->failed = true;
            if (stop->matched == stop->string.length) {
                if (armed && stop->matched > found) {
                    found = stop->matched;
                    stops->match = stop->string;
                }
                stop->matched = stop->borders[stop->matched - 1];
            }
            begun = MR_MAX(begun, stop->matched);
        }
    }
    text->failed |= held->failed;
    if (text->failed) return false;

    size_t passed = at - (found ? found : begun);
    mr_buffer_truncate(text, 0);
    mr_buffer_append(text, held->data, passed);
    mr_buffer_drop_front(held, found ? held->length : passed);
    if (found) mr_stops_flush(text, stops);
    return found;
}

void mr_stops_flush(mr_buffer *text, mr_stops *stops)
{
    mr_buffer_append(text, stops->held.data, stops->held.length);
    mr_buffer_truncate(&stops->held, 0);
    for (size_t i = 0; i < stops->count; i++) stops->items[i].matched = 0;
}

mr_slice mr_stops_find(const mr_stops *stops, mr_slice marker)
{
    for (size_t i = 0; i < stops->count && marker.length; i++)
        if (mr_slice_equal(mr_slice_trim(stops->items[i].string), marker))
            return stops->items[i].string;
    return mr_slice_of("");
}

bool mr_stops_mention(const mr_stops *stops, mr_slice text)
{
    for (size_t i = 0; i < stops->count; i++) {
        mr_slice string = stops->items[i].string;
        if (memmem(string.data, string.length, text.data, text.length)) return true;
    }
    return false;
}
