#include "text/reply/tags.h"

#include "text/reply/converter.h"

/* ---- Keys ------------------------------------------------------------------------------------ */

/* Moves over a key and its tags, up to its value. */
static bool take_key(mr_slice *key, mr_cursor *in, const mr_call_syntax *syntax)
{
    if (!cursor_take(in, syntax->key_open)) return false;
    const char stops[] = {'<', '>', *syntax->key_close, '\0'};
    *key = mr_slice_trim(cursor_take_word(in, stops));
    return cursor_expect(in, syntax->key_close) && cursor_expect(in, syntax->value_open);
}

static bool has_key(const mr_tag_reader *reader, mr_slice key)
{
    return json_object_getn(reader->keys, key.data, key.length);
}

static mr_progress read_key(mr_buffer *out, mr_tag_reader *reader, mr_cursor *in)
{
    if (mr_sees_call_end(in, reader->syntax)) {
        mr_buffer_append_byte(out, '}');
        return MR_PROGRESS_DONE;
    }
    mr_slice key;
    cursor_skip_space(in);
    if (!take_key(&key, in, reader->syntax)) return MR_PROGRESS_FAILED;
    bool is_padded = reader->syntax->padded_values && cursor_take(in, "\n");
    /* A key that comes again shows that its first time was text inside a value. */
    if (in->hit_end || (reader->split_a_value && has_key(reader, key))) return MR_PROGRESS_FAILED;

    mr_buffer_truncate(&reader->key, 0);
    mr_buffer_truncate(&reader->held, 0);
    if (json_object_size(reader->keys)) mr_buffer_append_string(&reader->key, ", ");
    mr_json_append_string(&reader->key, key.data, key.length);
    mr_buffer_append_string(&reader->key, ": ");
    if (!reader->keys) reader->keys = json_object();
    out->failed |= json_object_setn_new_nocheck(reader->keys, key.data, key.length, json_true());
    reader->value =
        (struct mr_tagged_value){.parameter = mr_parameter_find(reader->parameters, key),
                                 .is_open = true,
                                 .is_padded = is_padded};
    return MR_PROGRESS_MORE;
}

/* ---- Where a value ends ---------------------------------------------------------------------- */

/* What the tags at some place in a value mean. */
typedef enum meaning {
    TEXT,
    CLOSING_TAG, /* followed by no tag of the call, so it is text */
    QUOTATION_START,
    QUOTATION_END,
    END,
    NEXT_KEY, /* the value ends without its closing tag */
    DAMAGE,
} meaning;

static bool take_quoted_head(mr_cursor *in, const mr_call_syntax *syntax)
{
    return cursor_take(in, syntax->name_open ? syntax->name_open : syntax->open) &&
           cursor_take_name(in).length && cursor_expect(in, syntax->name_close) &&
           cursor_take_spaced(in, syntax->key_open);
}

/* A string may well mention a call's closing tags, so they end one only if no text follows. */
static bool take_closing_tags(mr_cursor *in, const mr_call_syntax *syntax, bool in_string)
{
    bool closed = cursor_take(in, syntax->arguments_close);
    if (closed ? !cursor_expect(in, syntax->close) && in_string : !cursor_take(in, syntax->close))
        return in->ending == MR_END_OF_TURN && closed && cursor_sees_last(in);
    return !in_string || cursor_sees(in, syntax->open) || cursor_sees(in, syntax->group_close) ||
           cursor_sees_last(in);
}

static bool may_be_in_string(const struct mr_tagged_value *value)
{
    return value->has_quotes || mr_parameter_may_be_string(&value->parameter);
}

/* Whether a parameter's name follows, with the tag before it damaged or missing. */
static bool sees_broken_key(const mr_tag_reader *reader, mr_cursor *in)
{
    const char *start = in->at;
    cursor_skip_space(in);
    cursor_take(in, "<");
    mr_slice key = cursor_take_name(in);
    if (cursor_take(in, "=")) key = cursor_take_name(in);
    bool found = cursor_take(in, reader->syntax->key_close) &&
                 mr_parameter_find(reader->parameters, key).declared;
    in->at = start;
    return found;
}

/* From after a value's closing tag. */
static meaning judge_closing_tag(const mr_tag_reader *reader, mr_cursor *in)
{
    if (cursor_sees(in, reader->syntax->key_open) || mr_sees_call_end(in, reader->syntax))
        return END;
    return may_be_in_string(&reader->value) && !sees_broken_key(reader, in) ? CLOSING_TAG : DAMAGE;
}

/* Leaves the cursor where the next key would be, if the value ends. */
static meaning read_tags(const mr_tag_reader *reader, mr_cursor *in, bool begins_line)
{
    const mr_call_syntax *syntax = reader->syntax;
    const struct mr_tagged_value *value = &reader->value;
    const char *start = in->at;
    if (value->in_quotation) return cursor_take(in, syntax->arguments_close) ? QUOTATION_END : TEXT;
    if (cursor_take(in, syntax->value_close)) return judge_closing_tag(reader, in);
    if (take_quoted_head(in, syntax)) return QUOTATION_START;

    bool in_string = may_be_in_string(value);
    mr_slice key;
    in->at = start;
    bool is_key = (begins_line || !value->is_padded || !in_string) && take_key(&key, in, syntax) &&
                  !has_key(reader, key) &&
                  (!in_string || mr_parameter_find(reader->parameters, key).declared);
    in->at = start;
    if (is_key) return NEXT_KEY;
    bool is_end = (begins_line || !in_string) && !value->holds_tags &&
                  take_closing_tags(in, syntax, in_string);
    in->at = start;
    return is_end ? END : TEXT;
}

/* ---- Values ---------------------------------------------------------------------------------- */

static void add_text(mr_buffer *out, mr_tag_reader *reader, mr_slice text)
{
    struct mr_tagged_value *value = &reader->value;
    value->has_text = true;
    if (!value->streams) {
        value->has_quotes |=
            memchr(text.data, '"', text.length) || memchr(text.data, '\'', text.length);
        mr_slice_append(&reader->held, text);
        text = mr_slice_buffer(&reader->held);
        value->streams = mr_parameter_is_string(&value->parameter, text);
        if (!value->streams) return;
        mr_slice_append(out, mr_slice_buffer(&reader->key));
        mr_buffer_append_byte(out, '"');
    }
    mr_append_escaped(out, text);
}

static void end_value(mr_buffer *out, mr_tag_reader *reader)
{
    reader->value.is_open = false;
    if (reader->value.streams) {
        mr_buffer_append_byte(out, '"');
        return;
    }
    mr_slice_append(out, mr_slice_buffer(&reader->key));
    mr_parameter_write(out, &reader->value.parameter, mr_slice_buffer(&reader->held));
}

static mr_progress read_value(mr_buffer *out, mr_tag_reader *reader, mr_cursor *in)
{
    const mr_call_syntax *syntax = reader->syntax;
    struct mr_tagged_value *value = &reader->value;
    const char *start = in->at;
    /* A newline before a tag is not part of the value, unless the syntax closes values without. */
    bool newline = cursor_take(in, "\n");
    bool is_own = newline && !syntax->padded_values && cursor_sees(in, syntax->value_close);
    meaning found = cursor_peek(in) != '<' || is_own
                        ? TEXT
                        : read_tags(reader, in, newline || (value->is_padded && !value->has_text));
    if (cursor_waits(in) || (cursor_ran_out(in) && found != END)) return MR_PROGRESS_FAILED;
    if (found == DAMAGE || (found == NEXT_KEY && value->holds_tags)) return MR_PROGRESS_FAILED;
    if (found == END || found == NEXT_KEY) {
        reader->split_a_value |= found == NEXT_KEY;
        end_value(out, reader);
        return MR_PROGRESS_MORE;
    }
    value->holds_tags |= found != TEXT;
    if (found == TEXT) {
        in->at = start;
        cursor_take_run(in, "\n<[");
    } else {
        value->in_quotation = found == QUOTATION_START;
    }
    add_text(out, reader, cursor_since(in, start));
    return MR_PROGRESS_MORE;
}

mr_progress mr_tags_step(mr_buffer *out, mr_tag_reader *reader, mr_cursor *in)
{
    mr_progress result =
        reader->value.is_open ? read_value(out, reader, in) : read_key(out, reader, in);
    out->failed |= reader->key.failed || reader->held.failed;
    return result;
}

void mr_tags_begin(mr_buffer *out, mr_tag_reader *reader, const mr_call_syntax *syntax,
                   const json_t *parameters)
{
    mr_tags_release(reader);
    *reader = (mr_tag_reader){.syntax = syntax, .parameters = parameters};
    mr_buffer_append_byte(out, '{');
}

void mr_tags_release(mr_tag_reader *reader)
{
    json_decref(reader->keys);
    mr_buffer_release(&reader->key);
    mr_buffer_release(&reader->held);
}
