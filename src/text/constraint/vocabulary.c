/* A mask comes from walking a trie of the tokens through the automaton, leaving a branch at its
 * first rejected byte. That is quick wherever the grammar is narrow. Inside a string nearly the
 * whole trie would be walked, so the "plain" tokens, whole characters that need no escape, have a
 * trie of their own and ready-made masks by length, which leaves a few per cent to walk. */
#include "text/constraint/vocabulary.h"

#include <stdlib.h>

#include "base/numbers.h"
#include "base/utf8.h"

enum {
    MAX_PLAIN_CHARACTERS = 32,
    MAX_TOKEN_BYTES = 1024, /* longer tokens are never allowed */
};

/* Nodes lie in depth-first order, so a walk reads memory from front to back. */
typedef struct trie_node {
    uint8_t byte;
    uint16_t depth; /* bytes before this one */
    int32_t token;  /* that ends here, or -1 */
    uint32_t skip;  /* the first node that is not below this one */
} trie_node;

typedef struct trie {
    trie_node *nodes;
    size_t count;
} trie;

typedef enum token_class { PLAIN, IRREGULAR, SPECIAL, N_TRIES, END = N_TRIES, UNUSED } token_class;

struct mr_vocabulary {
    const mr_tokenizer *tokenizer;
    int32_t n_logits;
    size_t n_words;
    uint8_t *classes; /* [n_logits] */
    int32_t *end_tokens;
    int32_t n_end_tokens;
    trie tries[N_TRIES];
    uint32_t *plain_up_to; /* [MAX_PLAIN_CHARACTERS + 1][n_words] */
};

typedef struct spelling {
    const char *bytes;
    uint32_t length;
    int32_t token;
} spelling;

static void allow(uint32_t *mask, int32_t token)
{
    mask[token / 32] |= 1u << token % 32;
}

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
        if (vocabulary->classes[token] == END) continue;
        size_t length = 0;
        const char *bytes = mr_tokenizer_bytes(&length, vocabulary->tokenizer, token);
        int n_plain = count_plain(bytes, length);
        token_class kind = n_plain ? PLAIN : IRREGULAR;
        if (!length || length > MAX_TOKEN_BYTES)
            kind = UNUSED;
        else if (mr_tokenizer_is_special(vocabulary->tokenizer, token))
            kind = SPECIAL;
        vocabulary->classes[token] = kind;
        if (kind == PLAIN) allow(vocabulary->plain_up_to + n_plain * vocabulary->n_words, token);
    }
    for (size_t i = 0; i < MAX_PLAIN_CHARACTERS * vocabulary->n_words; i++)
        vocabulary->plain_up_to[i + vocabulary->n_words] |= vocabulary->plain_up_to[i];
}

static int compare_spellings(const void *left, const void *right)
{
    const spelling *a = left, *b = right;
    int order = memcmp(a->bytes, b->bytes, MR_MIN(a->length, b->length));
    return order ? order : (int)a->length - (int)b->length;
}

static bool build_trie(trie *out, const spelling *sorted, size_t count)
{
    uint32_t path[MAX_TOKEN_BYTES]; /* the nodes of the previous token */
    size_t depth = 0, capacity = 0;
    for (size_t i = 0; i < count; i++) {
        const spelling *now = &sorted[i];
        /* The last byte is never shared, so two tokens of one spelling become siblings. */
        size_t shared = 0;
        while (shared < depth && shared + 1 < now->length &&
               sorted[i - 1].bytes[shared] == now->bytes[shared])
            shared++;
        while (depth > shared) out->nodes[path[--depth]].skip = out->count;
        if (!mr_reserve(&out->nodes, &capacity, out->count + now->length)) return false;
        for (; depth < now->length; depth++) {
            int32_t token = depth + 1 == now->length ? now->token : -1;
            path[depth] = out->count;
            out->nodes[out->count++] = (trie_node){now->bytes[depth], depth, token, 0};
        }
    }
    while (depth) out->nodes[path[--depth]].skip = out->count;
    return true;
}

static bool build_tries(mr_vocabulary *vocabulary)
{
    spelling *spellings = mr_alloc(vocabulary->n_logits, sizeof *spellings);
    bool built = spellings;
    for (int kind = 0; kind < N_TRIES && built; kind++) {
        size_t count = 0, length;
        for (int32_t token = 0; token < vocabulary->n_logits; token++) {
            if (vocabulary->classes[token] != kind) continue;
            const char *bytes = mr_tokenizer_bytes(&length, vocabulary->tokenizer, token);
            spellings[count++] = (spelling){bytes, length, token};
        }
        qsort(spellings, count, sizeof *spellings, compare_spellings);
        built = build_trie(&vocabulary->tries[kind], spellings, count);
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
    };
    if (vocabulary->classes && vocabulary->end_tokens && vocabulary->plain_up_to) {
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
    mr_free(vocabulary);
}

size_t mr_vocabulary_mask_words(const mr_vocabulary *vocabulary)
{
    return vocabulary->n_words;
}

/* Allows the tokens in nodes [begin, end) that the automaton takes from `state`. */
static void walk(uint32_t *mask, const trie_node *nodes, size_t begin, size_t end,
                 mr_automaton *automaton, int32_t state)
{
    int32_t path[MAX_TOKEN_BYTES + 1];
    path[0] = state;
    for (size_t i = begin; i < end;) {
        const trie_node *node = &nodes[i];
        int32_t next = mr_automaton_step(automaton, path[node->depth], node->byte);
        if (next == MR_STATE_REJECT) {
            i = node->skip;
            continue;
        }
        path[node->depth + 1] = next;
        if (node->token >= 0) allow(mask, node->token);
        i++;
    }
}

void mr_vocabulary_fill_mask(uint32_t *mask, const mr_vocabulary *vocabulary,
                             mr_automaton *automaton, int32_t state)
{
    const trie *plain = &vocabulary->tries[PLAIN], *irregular = &vocabulary->tries[IRREGULAR],
               *special = &vocabulary->tries[SPECIAL];
    mr_outlook outlook = mr_automaton_outlook(automaton, state);
    size_t room = MR_MIN(outlook.room, MAX_PLAIN_CHARACTERS), n_words = vocabulary->n_words;
    if (room) memcpy(mask, vocabulary->plain_up_to + room * n_words, n_words * sizeof *mask);
    if (!room || (outlook.other_text && room < MAX_PLAIN_CHARACTERS))
        walk(mask, plain->nodes, 0, plain->count, automaton, state);
    walk(mask, irregular->nodes, 0, irregular->count, automaton, state);

    for (size_t root = 0; root < special->count; root = special->nodes[root].skip)
        if (outlook.marker[special->nodes[root].byte])
            walk(mask, special->nodes, root, special->nodes[root].skip, automaton, state);
    for (int32_t i = 0; outlook.may_end && i < vocabulary->n_end_tokens; i++)
        allow(mask, vocabulary->end_tokens[i]);
}

int32_t mr_vocabulary_advance(const mr_vocabulary *vocabulary, mr_automaton *automaton,
                              int32_t state, int32_t token)
{
    token_class kind =
        token >= 0 && token < vocabulary->n_logits ? vocabulary->classes[token] : UNUSED;
    if (kind == UNUSED) return MR_STATE_REJECT;
    if (kind == END)
        return mr_automaton_outlook(automaton, state).may_end ? state : MR_STATE_REJECT;

    size_t length;
    const char *bytes = mr_tokenizer_bytes(&length, vocabulary->tokenizer, token);
    if (kind == SPECIAL && !mr_automaton_outlook(automaton, state).marker[(uint8_t)bytes[0]])
        return MR_STATE_REJECT;
    for (size_t i = 0; i < length; i++) state = mr_automaton_step(automaton, state, bytes[i]);
    return state;
}
