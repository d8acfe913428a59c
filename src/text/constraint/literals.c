#include "text/constraint/literals.h"

#include <stdlib.h>

#include "text/constraint/masks/trie.h"

enum { MAX_DEPTH = 256 }; /* of recursion; further branches share nothing */

static int compare_literals(const void *a, const void *b)
{
    return mr_compare_texts(((const mr_literal *)a)->text, ((const mr_literal *)b)->text);
}

/* The length of the common prefix of two literals, which is at least `at`. */
static size_t shared_length(const mr_literal *a, const mr_literal *b, size_t at)
{
    while (at < a->text.length && at < b->text.length && a->text.data[at] == b->text.data[at]) at++;
    return at;
}

/* The literals from `first` to before `end` are sorted, and their first `at` bytes are matched. */
static int32_t write_branches(mr_grammar *g, const mr_literal *first, const mr_literal *end,
                              size_t at, int depth)
{
    int32_t start = MR_DEAD;
    for (const mr_literal *last; first < end && !mr_grammar_failed(g); first = last + 1) {
        last = first;
        while (depth < MAX_DEPTH && first->text.length > at && last + 1 < end &&
               last[1].text.data[at] == first->text.data[at])
            last++;
        size_t shared = shared_length(first, last, at);
        int32_t rest =
            first == last ? first->next : write_branches(g, first, last + 1, shared, depth + 1);
        start = mr_grammar_either(g, start,
                                  mr_grammar_bytes(g, first->text.data + at, shared - at, rest));
    }
    return start;
}

int32_t mr_grammar_literals(mr_grammar *grammar, mr_literal *literals, size_t count)
{
    qsort(literals, count, sizeof *literals, compare_literals);
    return write_branches(grammar, literals, literals + count, 0, 0);
}
