/* A tree-walking interpreter for the AST. Statements and expressions share a file because they are
 * mutually recursive: an expression may call a macro, whose body is statements. */
#include "text/jinja/ast.h"
#include "text/jinja/loop.h"

/* Loops, macros and blocks open a new scope; `if` does not. */
typedef struct jinja_scope {
    py_dict variables;
    struct jinja_scope *parent;
} jinja_scope;

typedef enum jinja_flow { FLOW_ON, FLOW_BREAK, FLOW_CONTINUE } jinja_flow;

static py_value evaluate(jinja_run *run, jinja_scope *scope, const jinja_node *node);
static void assign(jinja_run *run, jinja_scope *scope, const jinja_node *target, py_value value);
static jinja_flow execute(py_writer *out, jinja_scope *scope, const jinja_node *statements);

/* ---- Statements ------------------------------------------------------------------------------ */

static jinja_scope *new_scope(jinja_run *run, jinja_scope *parent)
{
    jinja_scope *scope = mr_jinja_alloc(run, 1, sizeof *scope);
    scope->parent = parent;
    return scope;
}

static void unpack(jinja_run *run, jinja_scope *scope, const jinja_node *targets, py_value value)
{
    py_list items = mr_py_iterate(run, value);
    size_t used = 0;
    for (; targets && used < items.count; targets = targets->next)
        assign(run, scope, targets, items.items[used++]);
    if (targets || used < items.count)
        jinja_raise(run, "too %s values to unpack", targets ? "few" : "many");
}

static void assign(jinja_run *run, jinja_scope *scope, const jinja_node *target, py_value value)
{
    if (target->kind == NODE_TUPLE) {
        unpack(run, scope, target->items, value);
    } else if (target->kind == NODE_ATTRIBUTE) {
        py_value owner = evaluate(run, scope, target->left);
        if (owner.kind != PY_NAMESPACE) mr_py_type_error(run, owner, "a namespace to assign to");
        mr_py_set(run, owner.dict, py_string(target->name), value);
    } else {
        mr_py_set(run, &scope->variables, py_string(target->name), value);
    }
}

static bool passes_loop_test(jinja_run *run, const jinja_loop *loop, py_value item)
{
    assign(run, loop->test_scope, loop->node->left, item);
    return mr_py_truth(evaluate(run, loop->test_scope, loop->node->test));
}

static jinja_flow run_loop(py_writer *out, jinja_scope *outer, const jinja_node *node,
                           py_value iterable, int depth)
{
    jinja_run *run = out->run;
    jinja_loop *loop = mr_jinja_alloc(run, 1, sizeof *loop);
    *loop = (jinja_loop){.node = node, .outer = outer, .accepts = passes_loop_test, .depth = depth};
    *(node->test ? &loop->source : &loop->items) = mr_py_iterate(run, iterable);
    if (node->test) loop->test_scope = new_scope(run, outer);

    jinja_scope *scope = new_scope(run, outer);
    bool completed_one = false; /* as in Jinja, a round that is cut short does not cancel `else` */
    for (size_t index = 0; mr_jinja_loop_has_item(run, loop, index); index++) {
        loop->index = index;
        scope->variables.count = 0;
        assign(run, scope, node->left, loop->items.items[index]);
        mr_py_set(run, &scope->variables, py_word("loop"),
                  (py_value){.kind = PY_LOOP, .loop = loop});
        jinja_flow flow = execute(out, scope, node->body);
        if (flow == FLOW_BREAK) break;
        completed_one |= flow == FLOW_ON;
    }
    if (completed_one) return FLOW_ON;
    return execute(out, new_scope(run, outer), node->otherwise);
}

static py_value recurse_loop(jinja_run *run, py_value loop, const jinja_arguments *arguments)
{
    const jinja_loop *from = loop.loop;
    if (!from->node->recursive) jinja_raise(run, "only a loop marked 'recursive' can be called");
    if (arguments->positional.count != 1) jinja_raise(run, "'loop' takes one argument");
    py_writer out = {.run = run};
    run_loop(&out, from->outer, from->node, arguments->positional.items[0], from->depth + 1);
    return py_string(py_written(&out));
}

static jinja_flow execute_with(py_writer *out, jinja_scope *scope, const jinja_node *node)
{
    jinja_scope *inner = new_scope(out->run, scope);
    for (const jinja_node *set = node->items; set; set = set->next)
        assign(out->run, inner, set->left, evaluate(out->run, scope, set->right));
    return execute(out, inner, node->body);
}

static jinja_flow execute_statement(py_writer *out, jinja_scope *scope, const jinja_node *node)
{
    jinja_run *run = out->run;
    run->line = node->line;
    switch (node->kind) {
    case NODE_IF: {
        bool holds = mr_py_truth(evaluate(run, scope, node->test));
        return execute(out, scope, holds ? node->body : node->otherwise);
    }
    case NODE_FOR: return run_loop(out, scope, node, evaluate(run, scope, node->right), 0);
    case NODE_WITH: return execute_with(out, scope, node);
    case NODE_BREAK: return FLOW_BREAK;
    case NODE_CONTINUE: return FLOW_CONTINUE;
    case NODE_SET:
        assign(run, scope, node->left, evaluate(run, scope, node->right));
        return FLOW_ON;
    default: mr_py_write(out, mr_py_str(run, evaluate(run, scope, node->left))); return FLOW_ON;
    }
}

static jinja_flow execute(py_writer *out, jinja_scope *scope, const jinja_node *statements)
{
    jinja_flow flow = FLOW_ON;
    mr_jinja_enter(out->run);
    for (; statements && flow == FLOW_ON; statements = statements->next)
        flow = execute_statement(out, scope, statements);
    jinja_leave(out->run);
    return flow;
}

static py_value capture(jinja_run *run, jinja_scope *scope, const jinja_node *statements)
{
    py_writer out = {.run = run};
    int line = run->line;
    execute(&out, scope, statements);
    run->line = line;
    return py_string(py_written(&out));
}

/* ---- Macros ---------------------------------------------------------------------------------- */

static void bind_positional(jinja_run *run, py_dict *bound, const jinja_node *macro,
                            const py_list *values)
{
    size_t used = 0;
    for (const jinja_node *at = macro->items; at && used < values->count; at = at->next)
        mr_py_set(run, bound, py_string(at->name), values->items[used++]);
    if (macro->uses & USES_VARARGS) {
        py_value rest = mr_py_new_list(run, PY_TUPLE, 0);
        while (used < values->count) mr_py_push(run, rest.list, values->items[used++]);
        mr_py_set(run, bound, py_word("varargs"), rest);
    } else if (used < values->count) {
        jinja_raise(run, "the macro '%.*s' takes at most %zu arguments", PY_SHOW(macro->name),
                    used);
    }
}

static bool has_parameter(const jinja_node *macro, py_text name)
{
    for (const jinja_node *at = macro->items; at; at = at->next)
        if (py_same(at->name, name)) return true;
    return macro->uses & USES_CALLER && py_is(name, "caller");
}

static void bind_named(jinja_run *run, py_dict *bound, const jinja_node *macro,
                       const py_dict *values)
{
    py_value rest = mr_py_new_dict(run, PY_DICT);
    for (size_t i = 0; i < values->count; i++) {
        py_value key = values->entries[i].key;
        bool wanted =
            has_parameter(macro, key.text) && mr_py_get(run, bound, key).kind == PY_ABSENT;
        if (!wanted && !(macro->uses & USES_KWARGS))
            jinja_raise(run, "the macro '%.*s' does not take the argument '%.*s'",
                        PY_SHOW(macro->name), PY_SHOW(key.text));
        mr_py_set(run, wanted ? bound : rest.dict, key, values->entries[i].value);
    }
    if (macro->uses & USES_KWARGS) mr_py_set(run, bound, py_word("kwargs"), rest);
}

static py_value call_macro(jinja_run *run, py_value macro, const jinja_arguments *arguments)
{
    jinja_scope *scope = new_scope(run, macro.closure);
    bind_positional(run, &scope->variables, macro.macro, &arguments->positional);
    bind_named(run, &scope->variables, macro.macro, &arguments->named);
    for (const jinja_node *at = macro.macro->items; at; at = at->next) {
        if (mr_py_get(run, &scope->variables, py_string(at->name)).kind != PY_ABSENT) continue;
        py_value value = at->left ? evaluate(run, scope, at->left) : py_undefined(at->name);
        mr_py_set(run, &scope->variables, py_string(at->name), value);
    }
    return capture(run, scope, macro.macro->body);
}

/* ---- Expressions ----------------------------------------------------------------------------- */

static py_value look_up(jinja_run *run, const jinja_scope *scope, py_text name)
{
    for (; scope; scope = scope->parent) {
        py_value value = mr_py_get(run, &scope->variables, py_string(name));
        if (value.kind != PY_ABSENT) return value;
    }
    return py_or(mr_jinja_global(name), py_undefined(name));
}

static py_value evaluate_list(jinja_run *run, jinja_scope *scope, const jinja_node *items,
                              py_kind kind)
{
    py_value list = mr_py_new_list(run, kind, 0);
    for (; items; items = items->next) mr_py_push(run, list.list, evaluate(run, scope, items));
    return py_trust_if(mr_py_items_are_trusted(list.list), list);
}

static py_value evaluate_dict(jinja_run *run, jinja_scope *scope, const jinja_node *items)
{
    py_value dict = mr_py_new_dict(run, PY_DICT);
    for (; items; items = items->next->next) {
        py_value key = evaluate(run, scope, items);
        mr_py_set(run, dict.dict, key, evaluate(run, scope, items->next));
    }
    return py_trust_if(mr_py_entries_are_trusted(dict.dict), dict);
}

static jinja_arguments evaluate_arguments(jinja_run *run, jinja_scope *scope,
                                          const jinja_node *call)
{
    jinja_arguments arguments = {0};
    for (const jinja_node *item = call->items; item; item = item->next) {
        bool wrapped = item->kind >= NODE_KEYWORD && item->kind <= NODE_SPREAD_KEYS;
        py_value value = evaluate(run, scope, wrapped ? item->left : item);
        if (item->kind == NODE_KEYWORD) {
            mr_py_set(run, &arguments.named, py_trust(py_string(item->name)), value);
        } else if (item->kind == NODE_SPREAD_KEYS) {
            if (value.kind != PY_DICT) mr_py_type_error(run, value, "a dict after **");
            for (size_t i = 0; i < value.dict->count; i++) {
                const py_entry *entry = &value.dict->entries[i];
                mr_py_set(run, &arguments.named, py_string(mr_py_as_text(run, entry->key)),
                          entry->value);
            }
        } else if (item->kind == NODE_SPREAD) {
            py_list items = mr_py_iterate(run, value);
            for (size_t i = 0; i < items.count; i++)
                mr_py_push(run, &arguments.positional, items.items[i]);
        } else {
            mr_py_push(run, &arguments.positional, value);
        }
    }
    return arguments;
}

static py_value evaluate_call(jinja_run *run, jinja_scope *scope, const jinja_node *node,
                              py_value callee)
{
    jinja_arguments arguments = evaluate_arguments(run, scope, node);
    switch (callee.kind) {
    case PY_MACRO: return call_macro(run, callee, &arguments);
    case PY_LOOP: return recurse_loop(run, callee, &arguments);
    case PY_FUNCTION:
        return mr_jinja_invoke(run, callee.function,
                               callee.self ? *callee.self : py_trust(py_none()), &arguments);
    case PY_UNDEFINED:
        if (mr_jinja_is_mutator(callee.text))
            jinja_raise(run, "'%.*s' is undefined: a template cannot change a list or a dict",
                        PY_SHOW(callee.text));
        /* fall through */
    default: mr_py_type_error(run, callee, "something to call");
    }
}

/* An unknown filter or test is an error only once it is reached, as under an `if` in Jinja. */
static py_value apply_builtin(jinja_run *run, jinja_scope *scope, const jinja_node *node,
                              py_value input)
{
    if (!node->builtin)
        jinja_unsupported(run, "the %s '%.*s' is not supported",
                          node->kind == NODE_TEST ? "test" : "filter", PY_SHOW(node->name));
    jinja_arguments arguments = evaluate_arguments(run, scope, node);
    return mr_jinja_invoke(run, node->builtin, input, &arguments);
}

static py_value filter_block(jinja_run *run, jinja_scope *scope, const jinja_node *filter,
                             py_value text)
{
    if (!filter) return text;
    mr_jinja_enter(run);
    text = apply_builtin(run, scope, filter, filter_block(run, scope, filter->left, text));
    jinja_leave(run);
    return text;
}

static py_value evaluate_chain(jinja_run *run, jinja_scope *scope, const jinja_node *link,
                               py_value left)
{
    for (; link; link = link->next) {
        py_value right = evaluate(run, scope, link->right);
        if (!mr_py_truth(mr_py_operate(run, link->op, left, right))) return py_bool(false);
        left = right;
    }
    return py_bool(true);
}

/* The expressions that begin by evaluating their left side. */
static py_value evaluate_operation(jinja_run *run, jinja_scope *scope, const jinja_node *node)
{
    py_value left = evaluate(run, scope, node->left);
    switch (node->kind) {
    case NODE_ATTRIBUTE: return mr_py_attribute(run, left, node->name);
    case NODE_ITEM: return mr_py_item(run, left, evaluate(run, scope, node->right));
    case NODE_SLICE: {
        const py_value *bounds = evaluate_list(run, scope, node->items, PY_TUPLE).list->items;
        return mr_py_slice(run, left, bounds[0], bounds[1], bounds[2]);
    }
    case NODE_CALL: return evaluate_call(run, scope, node, left);
    case NODE_NOT: return py_bool(!mr_py_truth(left));
    case NODE_SIGN:
        left = mr_py_negate(run, left);
        return node->op == PY_SUBTRACT ? left : mr_py_negate(run, left);
    case NODE_BINARY: return mr_py_operate(run, node->op, left, evaluate(run, scope, node->right));
    case NODE_COMPARE: return evaluate_chain(run, scope, node->items, left);
    case NODE_AND: return mr_py_truth(left) ? evaluate(run, scope, node->right) : left;
    case NODE_OR: return mr_py_truth(left) ? left : evaluate(run, scope, node->right);
    default: return apply_builtin(run, scope, node, left);
    }
}

static py_value evaluate_node(jinja_run *run, jinja_scope *scope, const jinja_node *node)
{
    switch (node->kind) {
    case NODE_LITERAL: return py_trust(node->value);
    case NODE_NAME: return look_up(run, scope, node->name);
    case NODE_LIST: return evaluate_list(run, scope, node->items, PY_LIST);
    case NODE_TUPLE: return evaluate_list(run, scope, node->items, PY_TUPLE);
    case NODE_DICT: return evaluate_dict(run, scope, node->items);
    case NODE_MACRO: return (py_value){.kind = PY_MACRO, .macro = node, .closure = scope};
    case NODE_BLOCK:
        scope = new_scope(run, scope);
        return filter_block(run, scope, node->left, capture(run, scope, node->body));
    case NODE_CONDITIONAL:
        if (mr_py_truth(evaluate(run, scope, node->test))) return evaluate(run, scope, node->left);
        if (node->right) return evaluate(run, scope, node->right);
        return py_undefined(py_text_of("else"));
    default: return evaluate_operation(run, scope, node);
    }
}

static py_value evaluate(jinja_run *run, jinja_scope *scope, const jinja_node *node)
{
    int outer_line = run->line;
    run->line = node->line;
    mr_jinja_enter(run);
    py_value value = evaluate_node(run, scope, node);
    jinja_leave(run);
    run->line = outer_line;
    return value;
}

void mr_jinja_interpret(py_writer *out, const jinja_node *statements, py_dict variables)
{
    jinja_scope *scope = new_scope(out->run, NULL);
    scope->variables = variables;
    execute(out, scope, statements);
}
