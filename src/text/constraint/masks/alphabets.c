#include "text/constraint/masks/alphabets.h"

/* A class of characters is the lowest and the highest value of each byte of their UTF-8. These have
 * the letters of most scripts, and leave out the blocks with a character that \s matches. */
#define ANY "\x80\xBF"
#define BEYOND_ASCII                                                                               \
    "\xC3\xDF" ANY, "\xE0\xE0\xA0\xBF" ANY, "\xE1\xE1\x80\x99" ANY, "\xE1\xE1\x9B\xBF" ANY,        \
        "\xE3\xE3\x81\xBF" ANY, "\xE4\xEC" ANY ANY, "\xED\xED\x80\x9F" ANY

static const char *const ALPHABETS[MR_N_ALPHABETS][12] = {
    {"az"},
    {"az", "AZ"},
    {"az", "09", "__"},
    {"az", "AZ", "09", "__"},
    {"  ", "az"},
    {"  ", "az", "AZ"},
    {"az", "AZ", BEYOND_ASCII},
    {"  ", "az", "AZ", BEYOND_ASCII},
    /* All the ASCII that a JSON string takes as it is, but for the < that may end a raw one. */
    {" !", "#;", "=[", "]~", BEYOND_ASCII},
};

/* The bytes of the character at `text` if the alphabet has it, or else 0. */
static size_t match_character(const char *const *classes, const uint8_t *text)
{
    for (; *classes; classes++) {
        const uint8_t *range = (const uint8_t *)*classes;
        size_t length = 0;
        for (; *range && text[length] >= range[0] && text[length] <= range[1]; range += 2) length++;
        if (!*range) return length;
    }
    return 0;
}

int mr_alphabet_of(mr_slice text)
{
    for (int alphabet = 0; alphabet < MR_N_ALPHABETS; alphabet++) {
        size_t at = 0;
        for (size_t used = 1; used && at < text.length; at += used)
            used = match_character(ALPHABETS[alphabet], (const uint8_t *)text.data + at);
        if (at == text.length) return alphabet;
    }
    return MR_N_ALPHABETS;
}

enum { MAX_STATES = 256 };

/* A breadth-first search, in which level n has the states that words of n characters reach first.
 */
typedef struct search {
    mr_automaton *automaton;
    int32_t states[MAX_STATES];
    int count, level_end;
    bool took, refused; /* a character, from this level */
    bool looped;        /* to this level or an earlier one */
    bool gave_up;
} search;

static void reach(search *s, int32_t state)
{
    int at = 0;
    while (at < s->count && s->states[at] != state) at++;
    s->took = true;
    s->looped |= at < s->level_end;
    s->gave_up |= at == MAX_STATES;
    if (at == s->count && !s->gave_up) s->states[s->count++] = state;
}

/* Follows every character of a class, from its byte at `range`. */
static void follow(search *s, int32_t state, const uint8_t *range)
{
    int32_t previous = MR_STATE_UNKNOWN;
    for (int byte = range[0]; byte <= range[1] && !s->gave_up; byte++) {
        int32_t next = mr_automaton_step(s->automaton, state, byte);
        if (next == previous) continue;
        previous = next;
        if (next == MR_STATE_REJECT)
            s->refused = true;
        else if (range[2])
            follow(s, next, range + 2);
        else
            reach(s, next);
        /* At the first level, a walk is as quick to find that nothing fits. */
        s->gave_up |= s->refused && (s->took || s->looped || s->level_end == 1);
    }
}

int mr_alphabet_reach(int alphabet, mr_automaton *automaton, int32_t state, size_t most_bytes)
{
    search s = {automaton, {state}, .count = 1};
    for (int level = 0, at = 0; level < MR_MAX_WORD_CHARACTERS && at < s.count; level++) {
        s.took = false;
        for (s.level_end = s.count; at < s.level_end; at++) {
            for (const char *const *class = ALPHABETS[alphabet]; *class; class ++)
                follow(&s, s.states[at], (const uint8_t *)*class);
            if (s.gave_up || mr_automaton_bytes(automaton) > most_bytes) return -1;
        }
        if (s.refused) return level;
    }
    return MR_MAX_WORD_CHARACTERS;
}
