#include "text/constraint/grammar.h"

#include <stdarg.h>
#include <stdio.h>
#include <string.h>

#include "base/memory.h"
#include "base/utf8.h"

typedef struct mr_requirement {
    int32_t node;
    const char *tool;
} mr_requirement;

void mr_grammar_init(mr_grammar *grammar)
{
    *grammar = (mr_grammar){
        .subject = "schema", .max_nodes = MR_GRAMMAR_MAX_NODES, .max_steps = MR_GRAMMAR_MAX_STEPS};
    mr_grammar_add(grammar, (mr_node){.kind = MR_NODE_DEAD});
    mr_grammar_add(grammar, (mr_node){.kind = MR_NODE_RETURN});
}

void mr_grammar_release(mr_grammar *grammar)
{
    mr_free(grammar->nodes);
    mr_free(grammar->requirements);
    *grammar = (mr_grammar){0};
}

int32_t mr_grammar_fail(mr_grammar *grammar, mr_status status, const char *format, ...)
{
    if (mr_grammar_failed(grammar)) return MR_DEAD;
    char *message = grammar->failure.message;
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(message, sizeof grammar->failure.message, format, arguments);
    va_end(arguments);
    message[mr_utf8_valid_length(message, strlen(message))] = '\0';
    grammar->failure.status = status;
    return MR_DEAD;
}

bool mr_grammar_count_steps(mr_grammar *grammar, size_t steps)
{
    grammar->steps += steps;
    if (grammar->steps > grammar->max_steps)
        mr_grammar_fail(grammar, MR_ERR_UNSUPPORTED,
                        "the %s is too large: it takes more than %zu steps to compile",
                        grammar->subject, grammar->max_steps);
    return !mr_grammar_failed(grammar);
}

int32_t mr_grammar_add(mr_grammar *grammar, mr_node node)
{
    if (mr_grammar_failed(grammar)) return MR_DEAD;
    if (grammar->count == grammar->max_nodes)
        return mr_grammar_fail(grammar, MR_ERR_UNSUPPORTED,
                               "the %s is too large: it needs more than %zu states",
                               grammar->subject, grammar->max_nodes);
    if (!mr_reserve(&grammar->nodes, &grammar->capacity, grammar->count + 1))
        return mr_grammar_fail_memory(grammar);
    grammar->nodes[grammar->count] = node;
    return grammar->count++;
}

int32_t mr_grammar_either(mr_grammar *grammar, int32_t first, int32_t second)
{
    if (first == MR_DEAD) return second;
    if (second == MR_DEAD) return first;
    return mr_grammar_add(grammar, (mr_node){.kind = MR_NODE_FORK, .next = first, .other = second});
}

int32_t mr_grammar_range(mr_grammar *grammar, int low, int high, int32_t next)
{
    if (next == MR_DEAD || low > high) return MR_DEAD;
    return mr_grammar_add(grammar, (mr_node){MR_NODE_BYTE, low, high, next, MR_DEAD});
}

static int32_t add_literal(mr_grammar *grammar, mr_node_kind kind, const char *bytes, size_t length,
                           int32_t next)
{
    while (length-- && next != MR_DEAD) {
        uint8_t byte = bytes[length];
        next = mr_grammar_add(grammar, (mr_node){kind, byte, byte, next, MR_DEAD});
    }
    return next;
}

int32_t mr_grammar_bytes(mr_grammar *grammar, const char *bytes, size_t length, int32_t next)
{
    return add_literal(grammar, MR_NODE_BYTE, bytes, length, next);
}

int32_t mr_grammar_text(mr_grammar *grammar, const char *text, int32_t next)
{
    return add_literal(grammar, MR_NODE_BYTE, text, strlen(text), next);
}

int32_t mr_grammar_marker(mr_grammar *grammar, const char *text, int32_t next)
{
    return add_literal(grammar, MR_NODE_MARKER, text, strlen(text), next);
}

int32_t mr_grammar_one_of(mr_grammar *grammar, const char *bytes, int32_t next)
{
    int32_t start = MR_DEAD;
    for (; *bytes; bytes++)
        start = mr_grammar_either(grammar, start, mr_grammar_bytes(grammar, bytes, 1, next));
    return start;
}

size_t mr_marker_matched_after(const char *marker, size_t matched, int byte)
{
    for (size_t kept = matched + 1; kept--;)
        if ((uint8_t)marker[kept] == byte && !memcmp(marker, marker + matched - kept, kept))
            return kept + 1;
    return 0;
}

int32_t mr_grammar_repeat(mr_grammar *grammar, int32_t rule, int32_t low, int32_t high,
                          int32_t next)
{
    if (next == MR_DEAD || low > high) return MR_DEAD;
    return mr_grammar_add(grammar, (mr_node){MR_NODE_REPEAT, low, high, next, rule});
}

int32_t mr_grammar_call(mr_grammar *grammar, int32_t rule, int32_t next)
{
    return mr_grammar_repeat(grammar, rule, 1, 1, next);
}

int32_t mr_grammar_cut(mr_grammar *grammar, int32_t next)
{
    return mr_grammar_add(grammar, (mr_node){MR_NODE_CUT, .next = next});
}

int32_t mr_grammar_register(mr_grammar *grammar, mr_node node)
{
    if (node.kind == MR_NODE_COUNT && node.low > grammar->most_room) grammar->most_room = node.low;
    return node.next == MR_DEAD ? MR_DEAD : mr_grammar_add(grammar, node);
}

int32_t mr_grammar_label(mr_grammar *grammar)
{
    return mr_grammar_add(grammar, (mr_node){.kind = MR_NODE_FORK});
}

void mr_grammar_link(mr_grammar *grammar, int32_t label, int32_t target)
{
    if (mr_grammar_failed(grammar)) return;
    int32_t both = mr_grammar_either(grammar, grammar->nodes[label].next, target);
    grammar->nodes[label].next = both;
}

int32_t mr_grammar_require(mr_grammar *grammar, int32_t node, const char *tool)
{
    if (!mr_reserve(&grammar->requirements, &grammar->requirements_capacity,
                    grammar->n_requirements + 1))
        return mr_grammar_fail_memory(grammar);
    grammar->requirements[grammar->n_requirements++] = (mr_requirement){node, tool};
    return node;
}

static bool can_finish(const mr_node *node, const bool *alive)
{
    if (node->kind == MR_NODE_FORK) return alive[node->next] || alive[node->other];
    bool needs_other = node->kind == MR_NODE_REGISTER || node->kind == MR_NODE_TEST_BIT ||
                       (mr_node_calls(node) && node->low > 0);
    return alive[node->next] && (!needs_other || alive[node->other]);
}

/* Finds the live nodes by a breadth-first search backwards from MR_RETURN, and marks the rest dead.
 * Edge 2n is node n's `next`, and edge 2n + 1 its `other`. */
static void prune(mr_grammar *grammar)
{
    mr_node *nodes = grammar->nodes;
    bool *alive = mr_alloc(grammar->count, sizeof *alive);
    int32_t *first_edge_to = mr_alloc(4 * grammar->count, sizeof(int32_t));
    if (!alive || !first_edge_to) {
        mr_grammar_fail_memory(grammar);
        goto done;
    }
    int32_t *queue = first_edge_to + grammar->count, *next_edge = queue + grammar->count;
    for (size_t edge = 2; edge < 2 * grammar->count; edge++) {
        int32_t target = edge % 2 ? nodes[edge / 2].other : nodes[edge / 2].next;
        next_edge[edge] = first_edge_to[target];
        first_edge_to[target] = edge;
    }

    size_t n_queued = 0;
    queue[n_queued++] = MR_RETURN;
    alive[MR_RETURN] = true;
    for (size_t i = 0; i < n_queued; i++) {
        for (int32_t edge = first_edge_to[queue[i]]; edge; edge = next_edge[edge]) {
            int32_t source = edge / 2;
            if (alive[source] || !can_finish(&nodes[source], alive)) continue;
            alive[source] = true;
            queue[n_queued++] = source;
        }
    }
    for (size_t i = 0; i < grammar->count; i++)
        if (!alive[i]) nodes[i].kind = MR_NODE_DEAD;
done:
    mr_free(alive);
    mr_free(first_edge_to);
}

mr_status mr_grammar_finish(mr_grammar *grammar, int32_t start, mr_error *err)
{
    grammar->start = mr_grammar_require(grammar, start, NULL);
    if (!mr_grammar_failed(grammar)) prune(grammar);
    if (mr_grammar_failed(grammar)) return mr_fail_again(err, &grammar->failure);
    for (size_t i = 0; i < grammar->n_requirements; i++) {
        mr_requirement part = grammar->requirements[i];
        if (grammar->nodes[part.node].kind != MR_NODE_DEAD) continue;
        return part.tool
                   ? mr_fail(err, MR_ERR_ARGUMENT, "%s: no value can satisfy the schema", part.tool)
                   : mr_fail(err, MR_ERR_ARGUMENT, "no value can satisfy the %s", grammar->subject);
    }
    return MR_OK;
}
