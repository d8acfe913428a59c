#include "text/chat/probes.h"

#include "base/error.h"
#include "text/chat/thinking.h"

/* Examples are JSON with ' for ". Mistral's templates insist on ids of nine characters. */
#define SAY(role, content) "{'role': '" role "', 'content': " content "}"
#define SYSTEM SAY("system", "'@'")
#define USER SAY("user", "'@'")
#define ANSWER SAY("assistant", "'@'")
#define NAMED(name) SAY("user", "'@', 'name': '" name "'")
#define CALL_WITH(n, arguments)                                                                    \
    "{'id': '12345678" #n "', 'type': 'function', 'function': {'name': '@f" #n "@', "              \
    "'arguments': " arguments "}}"
#define CALL(n) CALL_WITH(n, "'{\\'key\\': \\'@\\'}'")
#define CALLS(content, calls) SAY("assistant", content ", 'tool_calls': [" calls "]")
#define RESULT_WITH(n, content) SAY("tool", content ", 'tool_call_id': '12345678" #n "'")
#define RESULT(n) RESULT_WITH(n, "'@'")
#define ROUND(content, n) CALLS(content, CALL(n)) "," RESULT(n)
#define PARTS "[{'type': 'text', 'text': '@first@'}, {'type': 'text', 'text': '@second@'}]"

typedef struct prober {
    mr_variant *variant; /* whose style and repairs change as we learn */
    mr_rendering rendering;
    mr_marked_text output; /* of the last example; empty if the template refused it */
    mr_error refusal;      /* the first error; later ones may only mean that the steps ran out */
    bool failed;           /* out of memory */
} prober;

/* The adapted messages of `example`, or NULL. */
static json_t *parse(prober *p, const char *example)
{
    char *text = mr_format("[%s]", example);
    json_t *given = NULL, *adapted = NULL;
    for (char *at = text; at && (at = strchr(at, '\''));) *at = '"';
    if (text && mr_json_decode(&given, text, strlen(text), "", 0, NULL) == MR_OK)
        (void)mr_messages_adapt(&adapted, given, &p->variant->style, NULL);
    p->failed |= !adapted;
    json_decref(given);
    mr_free(text);
    return adapted;
}

static bool render_messages(prober *p, json_t *messages)
{
    mr_status status =
        mr_rendering_run(&p->output, &p->rendering, messages, p->variant->all_repairs,
                         *p->refusal.message ? NULL : &p->refusal);
    p->failed |= status == MR_ERR_MEMORY;
    return status == MR_OK;
}

static bool render(prober *p, const char *example)
{
    json_t *messages = parse(p, example);
    bool rendered = render_messages(p, messages);
    json_decref(messages);
    return rendered;
}

static size_t count(const prober *p, const char *word)
{
    size_t n = 0;
    for (const char *at = p->output.text.data; at && (at = strstr(at, word)); at++) n++;
    return n;
}

static bool renders_whole(prober *p, const char *example)
{
    json_t *messages = parse(p, example);
    mr_trace trace;
    p->failed |= mr_trace_init(&trace, messages, NULL, NULL) != MR_OK;
    bool whole = !p->failed && render_messages(p, trace.messages) &&
                 mr_trace_check(&trace, mr_slice_buffer(&p->output.text), NULL) == MR_OK;
    mr_trace_release(&trace);
    json_decref(messages);
    return whole;
}

/* ---- Style and repairs ----------------------------------------------------------------------- */

/* Fails if the template never renders a message. One that rejects every example is still accepted,
 * since it may need a variable that requests will supply. The exception is an undefined special
 * token, which no request can supply. */
static mr_status check_messages(prober *p, mr_error *err)
{
    static const char *const EXAMPLES[] = {
        (SAY("user", "'7391'")),
        (SAY("system", "'7391'") "," SAY("user", "'7391'")),
        (SAY("user", "[{'type': 'text', 'text': '7391'}]")),
    };
    bool rendered = false;
    for (size_t i = 0; i < MR_COUNT(EXAMPLES); i++) {
        rendered |= render(p, EXAMPLES[i]);
        if (count(p, "7391")) return MR_OK;
    }
    if (rendered)
        return mr_fail(err, MR_ERR_FORMAT,
                       "chat template: it never renders the messages; it should be a template's "
                       "Jinja source, not its name");
    if (strstr(p->variant->source, "messages") &&
        !strstr(p->refusal.message, "_token' is undefined"))
        return MR_OK;
    return mr_fail(err, MR_ERR_FORMAT, "%s", p->refusal.message);
}

/* Whether the output shows both text parts as text. A template that expects string content may
 * instead fail on a list of parts, skip it, or print it as Python or JSON. */
static bool shows_parts(prober *p, const char *example)
{
    const char *first =
        render(p, example) && p->output.text.data ? strstr(p->output.text.data, "@first@") : NULL;
    const char *second = first ? strstr(first, "@second@") : NULL;
    return second && !memmem(first, second - first, "type", 4);
}

static void probe_parts(prober *p)
{
    static const char *const EXAMPLES[] = {
        (SAY("system", PARTS) "," USER),
        (SAY("user", PARTS)),
        (USER "," SAY("assistant", PARTS) "," USER),
        (USER "," CALLS("''", CALL(1)) "," RESULT_WITH(1, PARTS)),
    };
    mr_message_style *style = &p->variant->style;
    for (unsigned i = 0, role = MR_ROLE_SYSTEM; i < MR_COUNT(EXAMPLES); i++, role <<= 1) {
        bool joined = shows_parts(p, EXAMPLES[i]);
        style->takes_parts |= role;
        /* If the example renders in neither format, go by whether the source ever reads "text". */
        if (!shows_parts(p, EXAMPLES[i]) && (joined || !mr_source_names(style->source, "text")))
            style->takes_parts &= ~role;
    }
}

static void probe_arguments(prober *p)
{
    if (render(p, USER "," ROUND("''", 1))) return;
    p->variant->style.text_arguments = true;
    p->variant->style.text_arguments = renders_whole(p, USER "," ROUND("''", 1));
}

static void probe_reasoning_keys(prober *p)
{
    unsigned keys = 0;
    for (size_t i = 0; i < MR_N_REASONING_KEYS; i++) {
        char *example = mr_format(USER "," ROUND("'', '%s': '@'", 1), MR_REASONING_KEYS[i]);
        p->failed |= !example;
        if (example && renders_whole(p, example)) keys |= 1u << i;
        mr_free(example);
    }
    p->variant->style.reasoning_keys = keys;
}

/* Some templates label a result with the name of the latest call, whichever call it answers. */
static bool mislabels_results(prober *p)
{
    render(p, USER "," CALLS("''", CALL(1)) "," CALLS("''", CALL(2)) "," RESULT(1) "," RESULT(2));
    return count(p, "@f1@") != count(p, "@f2@");
}

/* Enables a repair if its example is rejected or loses text without it, and renders whole with
 * it. */
static void probe_repairs(prober *p)
{
#define THIS_TURN USER "," ROUND("'@'", 1) "," ROUND("'@'", 2)
#define EARLIER_TURN THIS_TURN "," ANSWER "," USER
#define REASONING "'@', 'reasoning_content': '@'"
#define REASONED USER "," ROUND(REASONING, 1) "," ROUND(REASONING, 2)
    static const struct {
        unsigned repairs;
        const char *example;
    } REPAIRS[] = {
        {MR_REPAIR_EMPTY_ANSWER, USER "," SAY("assistant", "''") "," USER},
        {MR_REPAIR_NAMES, NAMED("a") "," ANSWER "," NAMED("b")},
        {MR_REPAIR_FOLD_SYSTEM, SYSTEM "," USER "," ANSWER},
        {MR_REPAIR_MERGE_SYSTEM, SYSTEM "," SYSTEM "," USER},
        {MR_REPAIR_ALTERNATE, USER "," USER "," ANSWER "," ANSWER "," USER},
        {MR_REPAIR_LATE_SYSTEM, USER "," SYSTEM "," ANSWER "," SAY("developer", "'@'") "," USER},
        {MR_REPAIR_CALLS_AS_TEXT, USER "," ROUND("''", 1)},
        {MR_REPAIR_SHORT_IDS, USER "," ROUND("''", 10)},
        {MR_REPAIR_STRAY_RESULTS, USER "," ROUND("''", 1) "," ANSWER "," RESULT(2)},
        {MR_REPAIR_STRAY_RESULTS, USER "," ROUND("''", 1) "," ANSWER "," USER "," RESULT(2)},
        {MR_REPAIR_NAME_RESULTS, USER "," CALLS("''", CALL(1)) "," RESULT(2)},
        {MR_REPAIR_RESULT_AS_TEXT,
         USER "," CALLS("''", CALL(1)) "," RESULT_WITH(1, "{'content': 1, 'error': 2}")},
        {MR_REPAIR_WRAP_ARGUMENTS, USER "," CALLS("''", CALL_WITH(1, "'{'")) "," RESULT(1)},
        {MR_REPAIR_WRAP_ARGUMENTS, USER "," CALLS("''", CALL_WITH(1, "['@']")) "," RESULT(1)},
        {MR_REPAIR_SINGLE_CALLS | MR_REPAIR_PAIR_RESULTS,
         USER "," CALLS("''", CALL(1) "," CALL(2)) "," RESULT(1) "," RESULT(2)},
        {MR_REPAIR_SPLIT_CURRENT, THIS_TURN},
        {MR_REPAIR_SPLIT_EARLIER, EARLIER_TURN},
        {MR_REPAIR_THINK_TAGS, REASONED},
        {MR_REPAIR_PLAIN_THINKING, REASONED},
    };
    for (size_t i = 0; i < MR_COUNT(REPAIRS); i++) {
        if (REPAIRS[i].repairs == MR_REPAIR_THINK_TAGS && !strstr(p->variant->source, "think>"))
            continue;
        if (renders_whole(p, REPAIRS[i].example)) continue;
        unsigned before = p->variant->all_repairs;
        p->variant->all_repairs |= REPAIRS[i].repairs;
        if (!renders_whole(p, REPAIRS[i].example)) p->variant->all_repairs = before;
    }
}

/* A trace would replace the assistant's text, so this example goes without one. */
static void probe_quoted_channel(prober *p)
{
    if (render(p, USER "," ANSWER "," USER) &&
        !render(p, USER "," SAY("assistant", "'<|channel|>final<|message|>'") "," USER))
        p->variant->all_repairs |= MR_REPAIR_QUOTED_CHANNEL;
}

static void learn(prober *p)
{
    probe_arguments(p);
    probe_parts(p);
    probe_reasoning_keys(p);
    if (mislabels_results(p)) p->variant->usual_repairs = MR_REPAIR_PAIR_RESULTS;
    p->variant->all_repairs = p->variant->usual_repairs | MR_REPAIR_FIELDS | MR_REPAIR_USER_FIRST;
    probe_repairs(p);
    probe_quoted_channel(p);
}

/* ---- Turn tokens ----------------------------------------------------------------------------- */

/* Whether an added token looks like a turn delimiter: it has both letters and punctuation. Added
 * tokens also include plain words and runs of whitespace. Reasoning tags such as <think> stay
 * ordinary tokens, because clients send them back in the history. */
static bool is_turn_marker(mr_slice token, const mr_reasoning_syntax *reasoning)
{
    bool punctuation = false, letters = false;
    for (size_t i = 0; i < token.length; i++) {
        unsigned char byte = token.data[i];
        punctuation |= ispunct(byte) != 0;
        letters |= isalpha(byte) != 0;
    }
    return punctuation && letters &&
           !(reasoning &&
             (mr_slice_is(token, reasoning->open) || mr_slice_is(token, reasoning->close)));
}

static void find_turn_tokens(mr_turn_tokens *tokens, prober *p, const mr_tokenizer *tokenizer,
                             const char *example)
{
    if (!render(p, example)) return;
    mr_slice text = mr_slice_buffer(&p->output.text);
    int32_t *ids;
    size_t n_ids;
    mr_status status = mr_tokenizer_encode_with(&ids, &n_ids, tokenizer, text.data, text.length,
                                                &(mr_encode_options){0}, NULL);
    p->failed |= status == MR_ERR_MEMORY;
    if (status != MR_OK) return;
    for (size_t i = 0; i < n_ids && !p->failed; i++) {
        if (!mr_tokenizer_is_added(tokenizer, ids[i]) || mr_tokenizer_is_special(tokenizer, ids[i]))
            continue;
        mr_slice token;
        token.data = mr_tokenizer_bytes(&token.length, tokenizer, ids[i]);
        if (!is_turn_marker(mr_slice_trim(token), p->variant->form.reasoning)) continue;
        size_t known = 0;
        while (known < tokens->count && tokens->ids[known] != ids[i]) known++;
        if (known < tokens->count) continue;
        p->failed = !mr_reserve(&tokens->ids, &tokens->capacity, tokens->count + 1);
        if (!p->failed) tokens->ids[tokens->count++] = ids[i];
    }
    mr_free(ids);
}

mr_status mr_variant_probe(mr_variant *variant, bool needs_tools, const mr_tokenizer *tokenizer,
                           mr_turn_tokens *turn_tokens, mr_error *err)
{
    prober p = {.variant = variant};
    mr_status status = mr_rendering_init(&p.rendering, variant, NULL, err);
    p.failed = needs_tools && json_object_set_new(p.rendering.variables, "tools", json_array());
    if (status == MR_OK && tokenizer) {
        find_turn_tokens(turn_tokens, &p, tokenizer, SYSTEM "," USER);
        find_turn_tokens(turn_tokens, &p, tokenizer, USER "," ANSWER "," USER);
    }
    if (status == MR_OK) learn(&p);
    if (status == MR_OK) status = check_messages(&p, err);
    if (status == MR_OK) status = mr_thinking_probe(variant, &p.rendering, err);
    json_decref(p.rendering.variables);
    mr_marked_text_release(&p.output);
    return p.failed ? mr_fail_memory(err) : status;
}
