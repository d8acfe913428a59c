#include "text/constraint/masks/budget.h"

#include "base/utf8.h"

mr_thinking_budget mr_thinking_budget_of(const mr_reply_form *form, int64_t tokens)
{
    if (tokens < 0 || form->reasoning_state == MR_REASONING_NONE) return (mr_thinking_budget){0};
    return (mr_thinking_budget){form->reasoning, tokens,
                                .in_reasoning = form->reasoning_state == MR_REASONING_OPEN};
}

static void take_byte(mr_thinking_budget *budget, uint8_t byte)
{
    budget->tail[budget->n_tail++] = byte;
    size_t n_kept = mr_utf8_unfinished(budget->tail, budget->n_tail);
    memmove(budget->tail, budget->tail + budget->n_tail - n_kept, n_kept);
    budget->n_tail = n_kept;

    const char *marker = budget->in_reasoning ? budget->syntax->close : budget->syntax->open;
    size_t before = budget->matched;
    budget->matched = mr_marker_matched_after(marker, before, byte);
    if (!marker[budget->matched]) {
        budget->in_reasoning ^= true;
        budget->matched = 0;
    } else if (!budget->in_reasoning && !budget->syntax->channel && budget->matched <= before &&
               (before || !isspace(byte))) {
        budget->syntax = NULL; /* the answer has begun */
    }
}

void mr_thinking_budget_advance(mr_thinking_budget *budget, mr_slice token)
{
    if (budget->in_reasoning && budget->tokens_left)
        budget->tokens_left--;
    else if (budget->in_reasoning)
        budget->was_enforced = true;
    for (size_t i = 0; i < token.length && budget->syntax; i++) take_byte(budget, token.data[i]);
}

/* A model that was cut short tends to begin again, and would then be cut short for ever. So in
 * a header, it may not name the channel of reasoning. One byte of that is too common to count. */
static bool is_naming_channel(const mr_thinking_budget *budget)
{
    const char *channel = budget->syntax->channel;
    return channel && budget->was_enforced && budget->matched > 1 &&
           budget->matched < strlen(channel);
}

bool mr_thinking_budget_restricts(const mr_thinking_budget *budget)
{
    if (!budget->syntax) return false;
    return budget->in_reasoning ? !budget->tokens_left : is_naming_channel(budget);
}

/* Whether the token continues the unfinished character, and holds nothing after it. */
static bool continues_character(const mr_thinking_budget *budget, mr_slice token)
{
    char text[sizeof budget->tail];
    size_t length = budget->n_tail + token.length;
    if (!token.length || length > sizeof text) return false;
    memcpy(text, budget->tail, budget->n_tail);
    memcpy(text + budget->n_tail, token.data, token.length);
    int32_t code;
    return mr_utf8_read(&code, text, length) == length && code != MR_UTF8_INVALID;
}

/* The marker is forced in its longest tokens, since a model does not know it when it is spelt in
 * pieces. What the text has of it already counts only if it ends where one of those tokens does. */
static int32_t next_closing_token(const mr_thinking_budget *budget, const mr_vocabulary *vocabulary)
{
    const char *close = budget->syntax->close;
    int32_t first = mr_vocabulary_longest_token(vocabulary, mr_slice_of(close)), token = first;
    size_t at = 0;
    while (at < budget->matched && token >= 0) {
        at += mr_vocabulary_text(vocabulary, token).length;
        token = mr_vocabulary_longest_token(vocabulary, mr_slice_of(close + at));
    }
    return at == budget->matched ? token : first;
}

static bool fits(const mr_thinking_budget *budget, mr_slice token)
{
    if (budget->in_reasoning) return continues_character(budget, token);
    return !mr_slice_starts(token, mr_slice_of(budget->syntax->channel + budget->matched));
}

void mr_thinking_budget_narrow(uint32_t *mask, const mr_thinking_budget *budget,
                               const mr_vocabulary *vocabulary, const uint32_t *allowed)
{
    size_t size = mr_vocabulary_mask_words(vocabulary) * sizeof *mask;
    memset(mask, 0, size);
    bool found = false, closes = budget->in_reasoning && !budget->n_tail;
    for (int32_t token = 0; !closes && token < mr_vocabulary_size(vocabulary); token++) {
        if (!mr_mask_allows(allowed, token) || !fits(budget, mr_vocabulary_text(vocabulary, token)))
            continue;
        mr_mask_allow(mask, token);
        found = true;
    }
    if (found) return;
    int32_t token = budget->in_reasoning ? next_closing_token(budget, vocabulary) : -1;
    if (token >= 0 && mr_mask_allows(allowed, token))
        mr_mask_allow(mask, token);
    else /* the vocabulary cannot spell the way out */
        memcpy(mask, allowed, size);
}
