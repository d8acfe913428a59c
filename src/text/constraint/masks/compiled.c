#include "text/constraint/masks/compiled.h"

#include <pthread.h>
#include <stdatomic.h>

/* One generation of the cache of DFA states and token masks, which a grammar's requests share.
 * When it outgrows its budget, a new epoch begins. Each cursor migrates at its next call, and the
 * last one to leave frees the old epoch. */
typedef struct mr_epoch {
    atomic_int references; /* so that releasing a cursor never waits for another's mask */
    mr_automaton automaton;
    mr_interner masks; /* deduplicated, since many states allow the same tokens */
} epoch;

struct mr_compiled_grammar {
    atomic_int references;
    atomic_size_t epoch_bytes; /* of `current` */
    mr_grammar grammar;
    const mr_vocabulary *vocabulary;
    pthread_mutex_t lock; /* guards all epochs and the scratch mask */
    epoch *current;       /* or NULL */
    uint32_t scratch[];
};

static size_t mask_bytes(const mr_vocabulary *vocabulary)
{
    return mr_vocabulary_mask_words(vocabulary) * sizeof(uint32_t);
}

static void release_epoch(epoch *old)
{
    if (!old || atomic_fetch_sub(&old->references, 1) > 1) return;
    mr_automaton_release(&old->automaton);
    mr_interner_release(&old->masks);
    mr_free(old);
}

mr_status mr_compiled_grammar_create(mr_compiled_grammar **out, mr_grammar *grammar,
                                     const mr_vocabulary *vocabulary, mr_error *err)
{
    mr_compiled_grammar *compiled = *out = mr_alloc(1, sizeof **out + mask_bytes(vocabulary));
    if (!compiled) return mr_fail_memory(err);
    atomic_init(&compiled->references, 1);
    compiled->grammar = *grammar;
    compiled->vocabulary = vocabulary;
    pthread_mutex_init(&compiled->lock, NULL);
    *grammar = (mr_grammar){0};
    return MR_OK;
}

mr_compiled_grammar *mr_compiled_grammar_retain(mr_compiled_grammar *compiled)
{
    atomic_fetch_add(&compiled->references, 1);
    return compiled;
}

void mr_compiled_grammar_free(mr_compiled_grammar *compiled)
{
    if (!compiled || atomic_fetch_sub(&compiled->references, 1) > 1) return;
    release_epoch(compiled->current);
    pthread_mutex_destroy(&compiled->lock);
    mr_grammar_release(&compiled->grammar);
    mr_free(compiled);
}

size_t mr_compiled_grammar_bytes(const mr_compiled_grammar *compiled)
{
    return compiled->grammar.capacity * sizeof(mr_node) + mask_bytes(compiled->vocabulary) +
           atomic_load(&compiled->epoch_bytes);
}

static bool is_exhausted(const epoch *old)
{
    return old->automaton.closure.failed || mr_automaton_is_full(&old->automaton, old->masks.bytes);
}

static void move_to(mr_grammar_cursor *cursor, int32_t state)
{
    cursor->state = state;
    cursor->in_free_text = mr_automaton_summarize(&cursor->epoch->automaton, state).free_text;
}

static mr_status join_current_epoch(mr_grammar_cursor *cursor, mr_error *err)
{
    mr_compiled_grammar *compiled = cursor->compiled;
    if (!compiled->current || is_exhausted(compiled->current)) {
        epoch *fresh = mr_alloc(1, sizeof *fresh);
        if (!fresh) return mr_fail_memory(err);
        atomic_init(&fresh->references, 1);
        mr_automaton_init(&fresh->automaton, &compiled->grammar);
        release_epoch(compiled->current);
        compiled->current = fresh;
    }
    epoch *current = compiled->current, *old = cursor->epoch;
    mr_automaton *automaton = &current->automaton;
    automaton->closure.steps = 0;
    if (old == current) return MR_OK;

    int32_t state = old ? cursor->state : mr_automaton_start(automaton);
    if (old) mr_automaton_import(&state, 1, automaton, &old->automaton);
    MR_TRY(mr_closure_check(&automaton->closure, err));
    release_epoch(old);
    atomic_fetch_add(&current->references, 1);
    cursor->epoch = current;
    move_to(cursor, state);
    return MR_OK;
}

static void unlock(mr_compiled_grammar *compiled)
{
    const epoch *current = compiled->current;
    if (current)
        atomic_store(&compiled->epoch_bytes,
                     mr_automaton_bytes(&current->automaton) + current->masks.bytes);
    pthread_mutex_unlock(&compiled->lock);
}

static mr_status find_mask(const uint32_t **mask, mr_grammar_cursor *cursor, mr_error *err)
{
    MR_TRY(join_current_epoch(cursor, err));
    mr_compiled_grammar *compiled = cursor->compiled;
    mr_automaton *automaton = &cursor->epoch->automaton;
    mr_interner *masks = &cursor->epoch->masks;
    *mask = automaton->states[cursor->state].mask;
    if (*mask) return MR_OK;
    int32_t state = mr_automaton_representative(automaton, cursor->state,
                                                mr_vocabulary_most_bytes(compiled->vocabulary));
    MR_TRY(mr_closure_check(&automaton->closure, err));
    if (!automaton->states[state].mask) {
        MR_TRY(mr_vocabulary_fill_mask(compiled->scratch, compiled->vocabulary, automaton, state,
                                       err));
        int32_t number = mr_intern(masks, compiled->scratch, mask_bytes(compiled->vocabulary));
        if (number < 0) return mr_fail_memory(err);
        automaton->states[state].mask = masks->items[number].key;
    }
    *mask = automaton->states[cursor->state].mask = automaton->states[state].mask;
    return MR_OK;
}

mr_status mr_grammar_cursor_mask(const uint32_t **mask, mr_grammar_cursor *cursor, mr_error *err)
{
    pthread_mutex_lock(&cursor->compiled->lock);
    mr_status status = find_mask(mask, cursor, err);
    unlock(cursor->compiled);
    return status;
}

static mr_status advance(mr_grammar_cursor *cursor, int32_t token, mr_error *err)
{
    MR_TRY(join_current_epoch(cursor, err));
    mr_automaton *automaton = &cursor->epoch->automaton;
    int32_t state =
        mr_vocabulary_advance(cursor->compiled->vocabulary, automaton, cursor->state, token);
    MR_TRY(mr_closure_check(&automaton->closure, err));
    if (state == MR_STATE_REJECT)
        return mr_fail(err, MR_ERR_ARGUMENT, "the constraint does not allow token %d here", token);
    move_to(cursor, state);
    return MR_OK;
}

mr_status mr_grammar_cursor_accept(mr_grammar_cursor *cursor, int32_t token, mr_error *err)
{
    pthread_mutex_lock(&cursor->compiled->lock);
    mr_status status = advance(cursor, token, err);
    unlock(cursor->compiled);
    return status;
}

void mr_grammar_cursor_copy(mr_grammar_cursor *to, const mr_grammar_cursor *from)
{
    if (from->epoch) atomic_fetch_add(&from->epoch->references, 1);
    release_epoch(to->epoch);
    *to = *from;
}

void mr_grammar_cursor_release(mr_grammar_cursor *cursor)
{
    release_epoch(cursor->epoch);
}
