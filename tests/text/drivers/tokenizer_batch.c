/* tokenizer_batch FOLDER: answers many questions in one process. Standard input is a JSON array.
 * A string gives its ids with and without special tokens; an array of ids gives the pieces that
 * streaming delivers, with and without them. An object with a "text", and perhaps "marks" (pairs of
 * offsets), "control" and "max_tokens", is answered as a string is, but with a message for a
 * failure. */
#include <stdio.h>
#include <stdlib.h>

#include "base/json.h"
#include "base/memory.h"
#include "text/tokenizer.h"

static void check(mr_status status, const mr_error *err)
{
    if (status == MR_OK) return;
    fprintf(stderr, "%s\n", err->message);
    _Exit(1);
}

static json_int_t integer_at(const json_t *list, size_t index)
{
    return json_integer_value(json_array_get(list, index));
}

static json_t *encode(const mr_tokenizer *tokenizer, const json_t *question, bool special)
{
    const json_t *text = json_is_object(question) ? json_object_get(question, "text") : question;
    const json_t *marks = json_object_get(question, "marks"),
                 *control = json_object_get(question, "control");
    mr_byte_range ranges[64];
    int32_t control_ids[64];
    mr_encode_options options = {
        .add_special = special,
        .max_tokens = json_integer_value(json_object_get(question, "max_tokens")),
        .marks = ranges,
        .n_marks = json_array_size(marks),
        .control = control_ids,
        .n_control = json_array_size(control),
    };
    if (options.n_marks > MR_COUNT(ranges) || options.n_control > MR_COUNT(control_ids)) _Exit(2);
    for (size_t i = 0; i < options.n_marks; i++)
        ranges[i] = (mr_byte_range){integer_at(json_array_get(marks, i), 0),
                                    integer_at(json_array_get(marks, i), 1)};
    for (size_t i = 0; i < options.n_control; i++) control_ids[i] = integer_at(control, i);

    mr_error err;
    int32_t *ids;
    size_t count;
    mr_status status = mr_tokenizer_encode_with(&ids, &count, tokenizer, json_string_value(text),
                                                json_string_length(text), &options, &err);
    if (status != MR_OK && json_is_object(question)) return json_string(err.message);
    check(status, &err);
    json_t *list = json_array();
    for (size_t i = 0; i < count; i++) json_array_append_new(list, json_integer(ids[i]));
    mr_free(ids);
    return list;
}

static json_t *stream(const mr_tokenizer *tokenizer, const json_t *ids, bool special)
{
    json_t *pieces = json_array();
    mr_detokenizer state = {.tokenizer = tokenizer, .keep_special = special};
    for (size_t i = 0; i <= json_array_size(ids); i++) {
        mr_buffer piece = {0};
        if (i < json_array_size(ids))
            mr_detokenizer_push(&piece, &state, integer_at(ids, i));
        else
            mr_detokenizer_finish(&piece, &state);
        json_t *text = json_stringn(piece.data ? piece.data : "", piece.length);
        json_array_append_new(pieces, text ? text : json_null()); /* null: not whole characters */
        mr_buffer_release(&piece);
    }
    return pieces;
}

int main(int argc, char **argv)
{
    if (argc != 2) return 2;
    mr_error err;
    mr_tokenizer *tokenizer;
    check(mr_tokenizer_load(&tokenizer, argv[1], &err), &err);

    json_t *questions = json_loadf(stdin, JSON_ALLOW_NUL, NULL), *answers = json_array();
    for (size_t i = 0; i < json_array_size(questions); i++) {
        const json_t *question = json_array_get(questions, i);
        json_t *(*answer)(const mr_tokenizer *, const json_t *, bool) =
            json_is_array(question) ? stream : encode;
        json_array_append_new(answers, json_pack("[oo]", answer(tokenizer, question, true),
                                                 answer(tokenizer, question, false)));
    }
    json_dumpf(answers, stdout, JSON_COMPACT);
    json_decref(answers);
    json_decref(questions);
    mr_tokenizer_free(tokenizer);
    return 0;
}
