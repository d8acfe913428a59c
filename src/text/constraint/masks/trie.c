#include "text/constraint/masks/trie.h"

#include <stdlib.h>

#include "base/memory.h"
#include "base/numbers.h"

int mr_compare_texts(mr_slice a, mr_slice b)
{
    int order = memcmp(a.data, b.data, MR_MIN(a.length, b.length));
    return order ? order : (a.length > b.length) - (a.length < b.length);
}

static int compare_spellings(const void *a, const void *b)
{
    return mr_compare_texts(((const mr_spelling *)a)->text, ((const mr_spelling *)b)->text);
}

bool mr_trie_build(mr_trie *out, mr_spelling *spellings, size_t count)
{
    uint32_t path[MR_MAX_TOKEN_BYTES]; /* the nodes of the previous token */
    size_t depth = 0, capacity = 0;
    qsort(spellings, count, sizeof *spellings, compare_spellings);
    for (size_t i = 0; i < count; i++) {
        mr_slice now = spellings[i].text;
        /* The last byte is never shared, so two tokens of one spelling become siblings. */
        size_t shared = 0;
        while (shared < depth && shared + 1 < now.length &&
               spellings[i - 1].text.data[shared] == now.data[shared])
            shared++;
        while (depth > shared) out->nodes[path[--depth]].skip = out->count;
        if (!mr_reserve(&out->nodes, &capacity, out->count + now.length)) return false;
        for (; depth < now.length; depth++) {
            int32_t token = depth + 1 == now.length ? spellings[i].token : -1;
            path[depth] = out->count;
            out->nodes[out->count++] = (mr_trie_node){now.data[depth], depth, token, 0};
        }
    }
    while (depth) out->nodes[path[--depth]].skip = out->count;
    return true;
}

const mr_trie_node *mr_trie_longest_match(const mr_trie *trie, mr_slice text)
{
    const mr_trie_node *found = NULL;
    for (size_t i = 0; i < trie->count;) {
        const mr_trie_node *node = &trie->nodes[i];
        bool fits = node->depth < text.length && node->byte == (uint8_t)text.data[node->depth];
        if (fits && node->token >= 0) found = node;
        i = fits ? i + 1 : node->skip;
    }
    return found;
}
