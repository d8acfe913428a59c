#include "text/reply/head.h"

/* ---- Names ----------------------------------------------------------------------------------- */

/* Moves over `name`, which in a JSON string has a backslash before each quote and backslash. */
static bool take_spelling(mr_cursor *in, const char *name, bool in_string)
{
    for (; *name; name++) {
        if (in_string && strchr("\"\\", *name) && !cursor_take(in, "\\")) return false;
        if (!cursor_take_slice(in, (mr_slice){name, 1})) return false;
    }
    return !mr_is_name_byte(cursor_peek(in));
}

/* Moves over the longest name of a tool that is next as a whole word; else gives an empty one. */
static mr_slice take_offered_name(const mr_call_rules *rules, mr_cursor *in, bool in_string)
{
    const char *start = in->at;
    mr_slice longest = {start, 0};
    for (size_t i = 0; i < json_array_size(rules->tools); i++, in->at = start) {
        const json_t *tool = json_array_get(rules->tools, i);
        const char *name = mr_tool_name(tool);
        if (!name || !take_spelling(in, name, in_string)) continue;
        bool is_strict = json_is_true(json_object_get(mr_tool_function(tool), "strict"));
        if (in->at > start + longest.length && !(is_strict && rules->names == MR_NAMES_NOT_STRICT))
            longest = cursor_since(in, start);
    }
    in->at += longest.length;
    return longest;
}

static const char *take_quote(mr_cursor *in)
{
    return cursor_take_spaced(in, "\"") ? "\"" : cursor_take_spaced(in, "'") ? "'" : NULL;
}

static bool take_quoted_name(mr_head *head, const mr_call_rules *rules, mr_cursor *in)
{
    const char *quote = take_quote(in);
    if (!quote) return false;
    head->name_is_escaped = *quote == '"';
    head->name = take_offered_name(rules, in, head->name_is_escaped);
    if (head->name.length && cursor_take(in, quote)) return true;
    if (rules->names != MR_NAMES_ANY) return false;
    in->at = head->name.data;
    head->name = cursor_take_word(in, "\"'\\<");
    return head->name.length && cursor_take(in, quote);
}

/* Moves over a key or a simple value, in quotes or bare. */
static bool take_scalar(mr_slice *text, mr_cursor *in)
{
    const char *quote = take_quote(in);
    if (!quote) cursor_skip_space(in);
    *text = quote ? cursor_take_word(in, quote) : cursor_take_name(in);
    return quote ? cursor_take(in, quote) : text->length;
}

/* ---- Where the arguments begin --------------------------------------------------------------- */

static bool begin_arguments(mr_head *head, mr_arguments_form form)
{
    head->next = MR_NEXT_ARGUMENTS;
    head->form = form;
    return true;
}

static bool find_json_arguments(mr_head *head, const mr_call_rules *rules, mr_cursor *in)
{
    cursor_skip_space(in);
    if (cursor_sees_any(in, "\"'")) return begin_arguments(head, MR_ARGUMENTS_STRING);
    if (cursor_peek(in) != '{') return false;
    /* One of Gemma's templates puts its own braces around a JSON object. */
    if (rules->syntax->style == MR_CALL_GEMMA && cursor_take(in, "{{")) in->at--;
    return begin_arguments(head, MR_ARGUMENTS_OBJECT);
}

static bool take_fence(mr_cursor *in)
{
    if (!cursor_take_spaced(in, "```")) return false;
    cursor_take(in, "json");
    return true;
}

bool mr_read_body(mr_head *head, const mr_call_rules *rules, mr_cursor *in)
{
    const mr_call_syntax *syntax = rules->syntax;
    if (syntax->style == MR_CALL_TAGS && cursor_sees(in, syntax->key_open))
        return begin_arguments(head, MR_ARGUMENTS_TAGS);
    if (rules->opened ? mr_sees_call_end(in, syntax)
                      : cursor_sees(in, syntax->close) || cursor_sees(in, syntax->arguments_close))
        return begin_arguments(head, MR_ARGUMENTS_NONE);
    /* Without any marker, a name and then JSON could be prose. */
    if (!rules->opened && !syntax->name_open && !syntax->name_close) return false;
    head->in_fence |= take_fence(in);
    return find_json_arguments(head, rules, in);
}

/* ---- A name, then arguments ------------------------------------------------------------------ */

/* As in search.call(query="..."). */
static bool read_method_call(mr_head *head, const mr_call_rules *rules, mr_cursor *in)
{
    const char *start = in->at;
    mr_slice word = cursor_take_name(in), method = mr_slice_of(rules->syntax->method);
    if (word.length > method.length && mr_slice_ends(word, method) && cursor_peek(in) == '(') {
        head->name = mr_slice_part(word, 0, word.length - method.length);
        return begin_arguments(head, MR_ARGUMENTS_KEYWORDS);
    }
    in->at = start;
    return false;
}

bool mr_read_python_call(mr_head *head, const mr_call_rules *rules, mr_cursor *in)
{
    cursor_skip_space(in);
    head->name = take_offered_name(rules, in, false);
    if (!head->name.length && rules->names == MR_NAMES_ANY) head->name = cursor_take_name(in);
    return head->name.length && cursor_peek(in) == '(' &&
           begin_arguments(head, MR_ARGUMENTS_KEYWORDS);
}

/* After the opener, an offered name may lack its own markers. Any other call needs all of them. */
static bool read_named(mr_head *head, const mr_call_rules *rules, mr_cursor *in)
{
    const mr_call_syntax *syntax = rules->syntax;
    bool is_marked = cursor_expect(in, syntax->name_open);
    if (!is_marked && !rules->opened) return false;
    const char *start = in->at;
    cursor_skip_space(in);
    head->name = take_offered_name(rules, in, false);
    bool is_offered = head->name.length;
    if (!is_offered && is_marked && rules->names == MR_NAMES_ANY &&
        syntax->style != MR_CALL_OBJECT && (syntax->name_open || in->at == start))
        head->name = cursor_take_name(in);
    if (!head->name.length) return false;
    if (cursor_take(in, syntax->id_open)) cursor_take_name(in);
    is_marked &= cursor_expect(in, syntax->name_close);
    if (!is_marked && !(is_offered && rules->opened)) return false;
    if (!mr_read_body(head, rules, in)) return false;
    /* <tool_call>name</tool_call> is how prose describes a call. */
    return is_offered || head->form != MR_ARGUMENTS_NONE || syntax->name_open || syntax->name_close;
}

bool mr_read_head(mr_head *head, const mr_call_rules *rules, mr_cursor *in)
{
    const mr_call_syntax *syntax = rules->syntax;
    if (rules->opened) {
        mr_take_opener(in, syntax);
        while (cursor_take_spaced(in, syntax->open)) continue;
        head->in_fence = take_fence(in);
        if (syntax->method && rules->names == MR_NAMES_ANY && read_method_call(head, rules, in))
            return true;
    }
    bool is_python = syntax->style == MR_CALL_PYTHON;
    if (!rules->opened && syntax->style != MR_CALL_OBJECT && !is_python)
        return read_named(head, rules, in);
    head->in_array = cursor_take_spaced(in, "[");
    /* Models of every syntax fall back on a JSON object after their opener. */
    if (is_python && !(rules->opened && cursor_sees(in, "{")))
        return mr_read_python_call(head, rules, in);
    if (!cursor_take_spaced(in, "{"))
        return rules->opened && !head->in_array && read_named(head, rules, in);
    cursor_take(in, "{"); /* some templates' instructions double the braces */
    head->next = MR_NEXT_MEMBER;
    return true;
}

/* ---- {"name": ..., "arguments": ...} --------------------------------------------------------- */

bool mr_read_member(mr_head *head, const mr_call_rules *rules, mr_cursor *in)
{
    cursor_take_spaced(in, ",");
    head->next = MR_NEXT_TAIL;
    if (cursor_sees(in, "}") || mr_sees_call_end(in, rules->syntax)) return true;
    head->next = MR_NEXT_MEMBER;
    mr_slice key, ignored;
    if (!take_scalar(&key, in) || !cursor_expect(in, ":")) return false;
    if (mr_slice_is(key, "arguments") || mr_slice_is(key, "parameters")) {
        bool is_null = cursor_take_spaced(in, "null") || cursor_take_spaced(in, "None");
        return is_null ? begin_arguments(head, MR_ARGUMENTS_NONE)
                       : find_json_arguments(head, rules, in);
    }
    /* In OpenAI's wire form, "function" holds the other members. */
    if (mr_slice_is(key, "function") && cursor_take_spaced(in, "{")) return true;
    if (mr_slice_is(key, "name") || mr_slice_is(key, "function"))
        return take_quoted_name(head, rules, in);
    /* Dropping any other key would lose text. */
    return (mr_slice_is(key, "id") || mr_slice_is(key, "type")) && take_scalar(&ignored, in);
}
