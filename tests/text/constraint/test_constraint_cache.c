/* The cache of compiled grammars evicts the least recently used, by count and by size. */
#include <stdio.h>

#include "check.h"
#include "text/constraint/masks/cache.h"

enum { MOST_ENTRIES = 1024 };

static mr_slice key_of(char *text, int number)
{
    return (mr_slice){text, snprintf(text, 16, "%d", number)};
}

/* The grammar claims `bytes`, which it need not have allocated. */
static void keep(mr_constraint_cache *cache, int number, size_t bytes)
{
    mr_grammar grammar = {.capacity = bytes / sizeof(mr_node)};
    mr_compiled_grammar *compiled;
    assert_ok(mr_compiled_grammar_create(&compiled, &grammar, cache->vocabulary, &err));
    mr_constraint_cache_keep(cache, key_of((char[16]){0}, number), compiled);
    mr_compiled_grammar_free(compiled);
}

static bool has(mr_constraint_cache *cache, int number)
{
    mr_compiled_grammar *compiled = mr_constraint_cache_find(cache, key_of((char[16]){0}, number));
    bool found = compiled;
    mr_compiled_grammar_free(compiled);
    return found;
}

/* A vocabulary of one end token needs no tokenizer. */
static void open_cache(mr_constraint_cache *cache)
{
    mr_constraint_cache_init(cache);
    assert_ok(mr_vocabulary_create(&cache->vocabulary, NULL, 1, (int32_t[]){0}, 1, &err));
}

static void one_too_many_evicts_the_least_recently_used(void **state)
{
    (void)state;
    mr_constraint_cache cache;
    open_cache(&cache);
    for (int i = 0; i < MOST_ENTRIES; i++) keep(&cache, i, 0);
    assert_true(has(&cache, 0));
    keep(&cache, MOST_ENTRIES, 0);
    for (int i = 0; i <= MOST_ENTRIES; i++) assert_int_equal(has(&cache, i), i != 1);
    mr_constraint_cache_release(&cache);
}

static void an_evicted_grammar_lasts_while_it_is_used(void **state)
{
    (void)state;
    mr_constraint_cache cache;
    open_cache(&cache);
    keep(&cache, 0, 200 << 20);
    mr_compiled_grammar *used = mr_constraint_cache_find(&cache, mr_slice_of("0"));
    keep(&cache, 1, 200 << 20);
    keep(&cache, 2, 200 << 20);
    for (int i = 0; i < 3; i++) assert_int_equal(has(&cache, i), i != 0);
    assert_in_range(mr_compiled_grammar_bytes(used), 199 << 20, 201 << 20);
    mr_compiled_grammar_free(used);
    mr_constraint_cache_release(&cache);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(one_too_many_evicts_the_least_recently_used),
        cmocka_unit_test(an_evicted_grammar_lasts_while_it_is_used),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
