/* A mask comes from walking a trie of the tokens through the automaton, and skipping a subtree at
 * its first rejected byte. That is fast wherever the grammar allows few bytes. Inside a JSON string
 * nearly the whole trie would be walked. So the "plain" tokens, made of whole characters that need
 * no escape, have separate tries and precomputed masks by length, which leaves a few per cent to
 * walk. XGrammar's context-independent tokens are the same idea. Elsewhere, alphabets.h spares the
 * walk of most plain tokens.
 *
 * No plain token can close a string, so each regex DFA walks the plain tries separately. DFAs that
 * are active together then cost the sum of their states, rather than the product. */
#include "text/constraint/masks/vocabulary.h"

#include "base/numbers.h"
#include "base/utf8.h"
#include "text/constraint/masks/alphabets.h"
#include "text/constraint/masks/trie.h"

enum {
    MAX_PLAIN_CHARACTERS = MR_MAX_WORD_CHARACTERS,
    /* While one mask is computed, at most this many bytes of new states go into the caller's
     * automaton. Matchers keep automatons alive, so without this limit each of a request's choices
     * could fill one. */
    KEPT_BYTES = 2 << 20,
    OWN_BYTES = 32 << 20, /* for a temporary automaton, which takes any further states */
};

/* The classes before IRREGULAR are of plain tokens: the words over each alphabet, and the rest. */
typedef enum token_class {
    MIXED = MR_N_ALPHABETS,
    IRREGULAR,
    SPECIAL,
    N_TRIES,
    END = N_TRIES,
    UNUSED,
} token_class;

struct mr_vocabulary {
    const mr_tokenizer *tokenizer;
    int32_t n_logits;
    int32_t most_bytes;
    size_t n_words;
    uint8_t *classes; /* [n_logits] */
    int32_t *end_tokens;
    int32_t n_end_tokens;
    mr_trie tries[N_TRIES];
    uint32_t *plain_up_to; /* [MAX_PLAIN_CHARACTERS + 1][n_words] */
    uint32_t *words_over;  /* [MR_N_ALPHABETS][n_words]; the widest has the others' too */
    uint32_t *full_mask;
};

/* The characters in a plain token, or 0 for any other. */
static int count_plain(const char *bytes, size_t length)
{
    int count = 0;
    for (size_t at = 0; at < length; count++) {
        int32_t code;
        at += mr_utf8_read(&code, bytes + at, length - at);
        if (code < ' ' || code == '"' || code == '\\' || count == MAX_PLAIN_CHARACTERS) return 0;
    }
    return count;
}

static void classify(mr_vocabulary *vocabulary)
{
    for (int32_t i = 0; i < vocabulary->n_end_tokens; i++)
        vocabulary->classes[vocabulary->end_tokens[i]] = END;
    for (int32_t token = 0; token < vocabulary->n_logits; token++) {
        mr_mask_allow(vocabulary->full_mask, token);
        if (vocabulary->classes[token] == END) continue;
        size_t length = 0;
        const char *bytes = mr_tokenizer_bytes(&length, vocabulary->tokenizer, token);
        int n_plain = count_plain(bytes, length);
        token_class kind = n_plain ? mr_alphabet_of((mr_slice){bytes, length}) : IRREGULAR;
        if (!length || length > MR_MAX_TOKEN_BYTES)
            kind = UNUSED;
        else if (mr_tokenizer_is_special(vocabulary->tokenizer, token))
            kind = SPECIAL;
        vocabulary->classes[token] = kind;
        if (kind != UNUSED)
            vocabulary->most_bytes = MR_MAX(vocabulary->most_bytes, (int32_t)length);
        if (kind < MIXED) {
            mr_mask_allow(vocabulary->words_over + kind * vocabulary->n_words, token);
            mr_mask_allow(vocabulary->words_over + MR_WIDEST_ALPHABET * vocabulary->n_words, token);
        }
        if (kind < IRREGULAR)
            mr_mask_allow(vocabulary->plain_up_to + n_plain * vocabulary->n_words, token);
    }
    for (size_t i = 0; i < MAX_PLAIN_CHARACTERS * vocabulary->n_words; i++)
        vocabulary->plain_up_to[i + vocabulary->n_words] |= vocabulary->plain_up_to[i];
}

static bool build_tries(mr_vocabulary *vocabulary)
{
    mr_spelling *spellings = mr_alloc(vocabulary->n_logits, sizeof *spellings);
    bool built = spellings;
    for (int kind = 0; kind < N_TRIES && built; kind++) {
        size_t count = 0;
        for (int32_t token = 0; token < vocabulary->n_logits; token++)
            if (vocabulary->classes[token] == kind)
                spellings[count++] = (mr_spelling){mr_vocabulary_text(vocabulary, token), token};
        built = mr_trie_build(&vocabulary->tries[kind], spellings, count);
    }
    mr_free(spellings);
    return built;
}

mr_status mr_vocabulary_create(mr_vocabulary **out, const mr_tokenizer *tokenizer, int32_t n_logits,
                               const int32_t *end_tokens, int32_t n_end_tokens, mr_error *err)
{
    *out = NULL;
    mr_vocabulary *vocabulary = mr_alloc(1, sizeof *vocabulary);
    if (!vocabulary) return mr_fail_memory(err);
    size_t n_words = MR_DIVIDE_UP(n_logits, 32);
    *vocabulary = (mr_vocabulary){
        .tokenizer = tokenizer,
        .n_logits = n_logits,
        .n_words = n_words,
        .classes = mr_alloc(n_logits, 1),
        .end_tokens = mr_alloc(n_end_tokens, sizeof *end_tokens),
        .plain_up_to = mr_alloc((MAX_PLAIN_CHARACTERS + 1) * n_words, sizeof(uint32_t)),
        .words_over = mr_alloc(MR_N_ALPHABETS * n_words, sizeof(uint32_t)),
        .full_mask = mr_alloc(n_words, sizeof(uint32_t)),
    };
    if (vocabulary->classes && vocabulary->end_tokens && vocabulary->plain_up_to &&
        vocabulary->words_over && vocabulary->full_mask) {
        for (int32_t i = 0; i < n_end_tokens; i++)
            if (end_tokens[i] >= 0 && end_tokens[i] < n_logits)
                vocabulary->end_tokens[vocabulary->n_end_tokens++] = end_tokens[i];
        if (!vocabulary->n_end_tokens) {
            mr_vocabulary_free(vocabulary);
            return mr_fail(err, MR_ERR_UNSUPPORTED,
                           "the model's config names no eos_token_id, so a constrained reply "
                           "could not end");
        }
        classify(vocabulary);
        if (build_tries(vocabulary)) {
            *out = vocabulary;
            return MR_OK;
        }
    }
    mr_vocabulary_free(vocabulary);
    return mr_fail_memory(err);
}

void mr_vocabulary_free(mr_vocabulary *vocabulary)
{
    if (!vocabulary) return;
    for (int i = 0; i < N_TRIES; i++) mr_free(vocabulary->tries[i].nodes);
    mr_free(vocabulary->classes);
    mr_free(vocabulary->end_tokens);
    mr_free(vocabulary->plain_up_to);
    mr_free(vocabulary->words_over);
    mr_free(vocabulary->full_mask);
    mr_free(vocabulary);
}

size_t mr_vocabulary_mask_words(const mr_vocabulary *vocabulary)
{
    return vocabulary->n_words;
}

int32_t mr_vocabulary_most_bytes(const mr_vocabulary *vocabulary)
{
    return vocabulary->most_bytes;
}

int32_t mr_vocabulary_size(const mr_vocabulary *vocabulary)
{
    return vocabulary->n_logits;
}

const uint32_t *mr_vocabulary_full_mask(const mr_vocabulary *vocabulary)
{
    return vocabulary->full_mask;
}

static token_class class_of(const mr_vocabulary *vocabulary, int32_t token)
{
    return token >= 0 && token < vocabulary->n_logits ? vocabulary->classes[token] : UNUSED;
}

mr_slice mr_vocabulary_text(const mr_vocabulary *vocabulary, int32_t token)
{
    mr_slice text = {"", 0};
    if (class_of(vocabulary, token) < N_TRIES)
        text.data = mr_tokenizer_bytes(&text.length, vocabulary->tokenizer, token);
    return text;
}

int32_t mr_vocabulary_longest_token(const mr_vocabulary *vocabulary, mr_slice text)
{
    const mr_trie_node *best = NULL;
    for (int kind = 0; kind < N_TRIES; kind++) {
        const mr_trie_node *found = mr_trie_longest_match(&vocabulary->tries[kind], text);
        if (found && (!best || found->depth >= best->depth)) best = found;
    }
    return best ? best->token : -1;
}

typedef struct walker {
    uint32_t *mask;
    mr_automaton *automaton; /* the caller's up to `most_bytes`, and then `own` */
    mr_automaton own;
    size_t most_bytes;
    /* [0] is the state whose mask is wanted, [1] the part of it being walked, and the rest are the
     * states after each byte of the current token. */
    int32_t states[2 + MR_MAX_TOKEN_BYTES];
} walker;

/* If the automaton is full, switches to a new one and imports the first `n_states` states. Returns
 * false after a failure. */
static bool make_room(walker *w, size_t n_states)
{
    if (!w->automaton->closure.failed && mr_automaton_bytes(w->automaton) > w->most_bytes) {
        mr_automaton fresh;
        mr_automaton_init(&fresh, w->automaton->closure.grammar);
        mr_automaton_import(w->states, n_states, &fresh, w->automaton);
        fresh.closure.steps += w->automaton->closure.steps;
        mr_automaton_release(&w->own);
        w->own = fresh;
        w->automaton = &w->own;
        w->most_bytes = OWN_BYTES + 2 * mr_automaton_bytes(&w->own);
    }
    return !w->automaton->closure.failed;
}

/* Allows the tokens in nodes [begin, end) that the automaton takes from the state of the walk. */
static void walk(walker *w, const mr_trie_node *nodes, size_t begin, size_t end)
{
    int32_t *path = w->states + 1;
    for (size_t i = begin; i < end && !w->automaton->closure.failed;) {
        const mr_trie_node *node = &nodes[i];
        int32_t next = w->automaton->states[path[node->depth]].after[node->byte];
        if (next == MR_STATE_UNKNOWN) {
            if (make_room(w, 2 + node->depth))
                mr_automaton_explore(w->automaton, path[node->depth], node->byte);
        } else if (next == MR_STATE_REJECT) {
            i = node->skip;
        } else {
            path[node->depth + 1] = next;
            if (node->token >= 0) mr_mask_allow(w->mask, node->token);
            i++;
        }
    }
}

/* Allows the words over an alphabet without a walk, if that is possible. */
static bool allow_words(walker *w, const mr_vocabulary *vocabulary, int alphabet)
{
    int reach = mr_alphabet_reach(alphabet, w->automaton, w->states[1], w->most_bytes);
    if (reach < 0) return false;
    size_t n_words = vocabulary->n_words;
    const uint32_t *words = vocabulary->words_over + alphabet * n_words,
                   *short_enough = vocabulary->plain_up_to + reach * n_words;
    for (size_t i = 0; i < n_words; i++) w->mask[i] |= words[i] & short_enough[i];
    return true;
}

static void allow_plain(walker *w, const mr_vocabulary *vocabulary)
{
    if (w->states[1] == MR_STATE_REJECT) return;
    for (int kind = allow_words(w, vocabulary, MR_WIDEST_ALPHABET) ? MIXED : 0; kind <= MIXED;
         kind++)
        if (kind >= MR_WIDEST_ALPHABET || !allow_words(w, vocabulary, kind))
            walk(w, vocabulary->tries[kind].nodes, 0, vocabulary->tries[kind].count);
}

static void walk_in_parts(walker *w, const mr_vocabulary *vocabulary, bool has_room)
{
    w->states[1] = mr_automaton_rest(w->automaton, w->states[0], has_room);
    size_t cursor = 0;
    do {
        allow_plain(w, vocabulary);
        if (!make_room(w, 1)) return;
        w->states[1] = mr_automaton_next_dfa(&cursor, w->automaton, w->states[0]);
    } while (w->states[1] != MR_STATE_REJECT);
}

mr_status mr_vocabulary_fill_mask(uint32_t *mask, const mr_vocabulary *vocabulary,
                                  mr_automaton *automaton, int32_t state, mr_error *err)
{
    const mr_trie *irregular = &vocabulary->tries[IRREGULAR],
                  *special = &vocabulary->tries[SPECIAL];
    mr_state_summary summary = mr_automaton_summarize(automaton, state);
    size_t room = MR_MIN(summary.room, MAX_PLAIN_CHARACTERS), n_words = vocabulary->n_words;
    memcpy(mask, vocabulary->plain_up_to + room * n_words, n_words * sizeof *mask);
    for (int32_t i = 0; summary.may_end && i < vocabulary->n_end_tokens; i++)
        mr_mask_allow(mask, vocabulary->end_tokens[i]);

    walker w = {mask, automaton, .most_bytes = mr_automaton_bytes(automaton) + KEPT_BYTES,
                .states = {state, state}};
    for (size_t root = 0; root < special->count; root = special->nodes[root].skip)
        if (summary.marker[special->nodes[root].byte])
            walk(&w, special->nodes, root, special->nodes[root].skip);
    walk(&w, irregular->nodes, 0, irregular->count);
    if (room < MAX_PLAIN_CHARACTERS) walk_in_parts(&w, vocabulary, room);
    mr_status status = mr_closure_check(&w.automaton->closure, err);
    mr_automaton_release(&w.own);
    return status;
}

int32_t mr_vocabulary_advance(const mr_vocabulary *vocabulary, mr_automaton *automaton,
                              int32_t state, int32_t token)
{
    token_class kind = class_of(vocabulary, token);
    if (kind == UNUSED) return MR_STATE_REJECT;
    if (kind == END)
        return mr_automaton_summarize(automaton, state).may_end ? state : MR_STATE_REJECT;

    size_t length;
    const char *bytes = mr_tokenizer_bytes(&length, vocabulary->tokenizer, token);
    if (kind == SPECIAL && !mr_automaton_summarize(automaton, state).marker[(uint8_t)bytes[0]])
        return MR_STATE_REJECT;
    for (size_t i = 0; i < length; i++) state = mr_automaton_step(automaton, state, bytes[i]);
    return state;
}
