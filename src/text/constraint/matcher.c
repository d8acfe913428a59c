#include "text/constraint/matcher.h"

#include <pthread.h>
#include <stdatomic.h>

#include "text/constraint.h"
#include "text/constraint/ambiguity.h"

/* One generation of the cache of DFA states and token masks, which a constraint's requests share.
 * When it outgrows its budget, a new epoch begins. Each matcher migrates at its next call, and the
 * last one to leave frees the old epoch. */
typedef struct epoch {
    atomic_int references; /* so that freeing a matcher never waits for another's mask */
    mr_automaton automaton;
    mr_interner masks; /* deduplicated, since many states allow the same tokens */
} epoch;

struct mr_constraint {
    atomic_int references;
    mr_grammar grammar;
    const mr_vocabulary *vocabulary;
    pthread_mutex_t lock; /* guards all epochs and the scratch mask */
    epoch *current;       /* or NULL */
    uint32_t *scratch;
};

struct mr_matcher {
    mr_constraint *constraint;
    epoch *epoch; /* NULL until the first call */
    int32_t state;
    bool is_free;
};

static void release_epoch(epoch *old)
{
    if (!old || atomic_fetch_sub(&old->references, 1) > 1) return;
    mr_automaton_release(&old->automaton);
    mr_interner_release(&old->masks);
    mr_free(old);
}

mr_status mr_constraint_create(mr_constraint **out, mr_grammar *grammar,
                               const mr_vocabulary *vocabulary, mr_error *err)
{
    mr_constraint *constraint = mr_alloc(1, sizeof *constraint);
    uint32_t *scratch = mr_alloc(mr_vocabulary_mask_words(vocabulary), sizeof *scratch);
    *out = NULL;
    mr_status status =
        constraint && scratch ? mr_ambiguity_check(grammar, err) : mr_fail_memory(err);
    if (status != MR_OK) {
        mr_free(constraint);
        mr_free(scratch);
        mr_grammar_release(grammar);
        return status;
    }
    atomic_init(&constraint->references, 1);
    constraint->grammar = *grammar;
    constraint->vocabulary = vocabulary;
    constraint->scratch = scratch;
    pthread_mutex_init(&constraint->lock, NULL);
    *grammar = (mr_grammar){0};
    *out = constraint;
    return MR_OK;
}

mr_constraint *mr_constraint_retain(const mr_constraint *constraint)
{
    mr_constraint *shared = (mr_constraint *)constraint; /* its meaning never changes */
    atomic_fetch_add(&shared->references, 1);
    return shared;
}

void mr_constraint_free(mr_constraint *constraint)
{
    if (!constraint || atomic_fetch_sub(&constraint->references, 1) > 1) return;
    release_epoch(constraint->current);
    pthread_mutex_destroy(&constraint->lock);
    mr_grammar_release(&constraint->grammar);
    mr_free(constraint->scratch);
    mr_free(constraint);
}

mr_status mr_matcher_create(mr_matcher **out, const mr_constraint *constraint, mr_error *err)
{
    *out = mr_alloc(1, sizeof **out);
    if (!*out) return mr_fail_memory(err);
    (*out)->constraint = mr_constraint_retain(constraint);
    return MR_OK;
}

void mr_matcher_free(mr_matcher *matcher)
{
    if (!matcher) return;
    release_epoch(matcher->epoch);
    mr_constraint_free(matcher->constraint);
    mr_free(matcher);
}

static bool is_exhausted(const epoch *old)
{
    return old->automaton.closure.failed || mr_automaton_is_full(&old->automaton, old->masks.bytes);
}

static void move_to(mr_matcher *matcher, int32_t state)
{
    matcher->state = state;
    matcher->is_free = mr_automaton_summarize(&matcher->epoch->automaton, state).free_text;
}

static mr_status join_current_epoch(mr_matcher *matcher, mr_error *err)
{
    mr_constraint *constraint = matcher->constraint;
    if (!constraint->current || is_exhausted(constraint->current)) {
        epoch *fresh = mr_alloc(1, sizeof *fresh);
        if (!fresh) return mr_fail_memory(err);
        atomic_init(&fresh->references, 1);
        mr_automaton_init(&fresh->automaton, &constraint->grammar);
        release_epoch(constraint->current);
        constraint->current = fresh;
    }
    epoch *current = constraint->current, *old = matcher->epoch;
    if (old == current) return MR_OK;

    mr_automaton *automaton = &current->automaton;
    int32_t state = old ? matcher->state : mr_automaton_start(automaton);
    if (old) mr_automaton_import(&state, 1, automaton, &old->automaton);
    if (automaton->closure.failed) return mr_fail_memory(err);
    release_epoch(old);
    atomic_fetch_add(&current->references, 1);
    matcher->epoch = current;
    move_to(matcher, state);
    return MR_OK;
}

static mr_status find_mask(const uint32_t **mask, mr_matcher *matcher, mr_error *err)
{
    MR_TRY(join_current_epoch(matcher, err));
    mr_constraint *constraint = matcher->constraint;
    mr_automaton *automaton = &matcher->epoch->automaton;
    if (!automaton->states[matcher->state].mask) {
        size_t size = mr_vocabulary_mask_words(constraint->vocabulary) * sizeof **mask;
        if (!mr_vocabulary_fill_mask(constraint->scratch, constraint->vocabulary, automaton,
                                     matcher->state))
            return mr_fail_memory(err);
        int32_t number = mr_intern(&matcher->epoch->masks, constraint->scratch, size);
        if (number < 0) return mr_fail_memory(err);
        automaton->states[matcher->state].mask = matcher->epoch->masks.items[number].key;
    }
    *mask = automaton->states[matcher->state].mask;
    return MR_OK;
}

mr_status mr_matcher_mask(const uint32_t **mask, mr_matcher *matcher, mr_error *err)
{
    *mask = NULL;
    pthread_mutex_lock(&matcher->constraint->lock);
    mr_status status = find_mask(mask, matcher, err);
    pthread_mutex_unlock(&matcher->constraint->lock);
    return status;
}

static mr_status advance(mr_matcher *matcher, int32_t token, mr_error *err)
{
    MR_TRY(join_current_epoch(matcher, err));
    mr_automaton *automaton = &matcher->epoch->automaton;
    int32_t state =
        mr_vocabulary_advance(matcher->constraint->vocabulary, automaton, matcher->state, token);
    if (automaton->closure.failed) return mr_fail_memory(err);
    if (state == MR_STATE_REJECT)
        return mr_fail(err, MR_ERR_ARGUMENT, "the constraint does not allow token %d here", token);
    move_to(matcher, state);
    return MR_OK;
}

mr_status mr_matcher_accept(mr_matcher *matcher, int32_t token, mr_error *err)
{
    pthread_mutex_lock(&matcher->constraint->lock);
    mr_status status = advance(matcher, token, err);
    pthread_mutex_unlock(&matcher->constraint->lock);
    return status;
}

bool mr_matcher_is_free(const mr_matcher *matcher)
{
    return matcher->is_free;
}
