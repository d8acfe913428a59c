/* Statements and macros. */
#include "text/jinja/evaluate.h"

jinja_scope *mr_jinja_new_scope(jinja_run *run, jinja_scope *parent)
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
        mr_jinja_assign(run, scope, targets, items.items[used++]);
    if (targets || used < items.count)
        jinja_raise(run, "too %s values to unpack", targets ? "few" : "many");
}

void mr_jinja_assign(jinja_run *run, jinja_scope *scope, const jinja_node *target, py_value value)
{
    if (target->kind == NODE_TUPLE) {
        unpack(run, scope, target->items, value);
    } else if (target->kind == NODE_ATTRIBUTE) {
        py_value owner = mr_jinja_evaluate(run, scope, target->left);
        if (owner.kind != PY_NAMESPACE) mr_py_mismatch(run, owner, "a namespace to assign to");
        mr_py_set(run, owner.dict, py_string(target->name), value);
    } else {
        mr_py_set(run, &scope->variables, py_string(target->name), value);
    }
}

static jinja_flow execute_with(py_writer *out, jinja_scope *scope, const jinja_node *node)
{
    jinja_scope *inner = mr_jinja_new_scope(out->run, scope);
    for (const jinja_node *set = node->items; set; set = set->next)
        mr_jinja_assign(out->run, inner, set->left, mr_jinja_evaluate(out->run, scope, set->right));
    return mr_jinja_execute(out, inner, node->body);
}

static jinja_flow execute(py_writer *out, jinja_scope *scope, const jinja_node *node)
{
    jinja_run *run = out->run;
    run->line = node->line;
    switch (node->kind) {
    case NODE_IF: {
        bool holds = mr_py_truth(mr_jinja_evaluate(run, scope, node->test));
        return mr_jinja_execute(out, scope, holds ? node->body : node->otherwise);
    }
    case NODE_FOR: return mr_jinja_run_loop(out, scope, node);
    case NODE_WITH: return execute_with(out, scope, node);
    case NODE_BREAK: return FLOW_BREAK;
    case NODE_CONTINUE: return FLOW_CONTINUE;
    case NODE_SET:
        mr_jinja_assign(run, scope, node->left, mr_jinja_evaluate(run, scope, node->right));
        return FLOW_ON;
    default:
        mr_py_write(out, mr_py_str(run, mr_jinja_evaluate(run, scope, node->left)));
        return FLOW_ON;
    }
}

jinja_flow mr_jinja_execute(py_writer *out, jinja_scope *scope, const jinja_node *statements)
{
    jinja_flow flow = FLOW_ON;
    mr_jinja_enter(out->run);
    for (; statements && flow == FLOW_ON; statements = statements->next)
        flow = execute(out, scope, statements);
    jinja_leave(out->run);
    return flow;
}

py_value mr_jinja_capture(jinja_run *run, jinja_scope *scope, const jinja_node *statements)
{
    py_writer out = {.run = run};
    int line = run->line;
    mr_jinja_execute(&out, scope, statements);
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

py_value mr_jinja_call_macro(jinja_run *run, py_value macro, const jinja_arguments *arguments)
{
    jinja_scope *scope = mr_jinja_new_scope(run, macro.closure);
    bind_positional(run, &scope->variables, macro.macro, &arguments->positional);
    bind_named(run, &scope->variables, macro.macro, &arguments->named);
    for (const jinja_node *at = macro.macro->items; at; at = at->next) {
        if (mr_py_get(run, &scope->variables, py_string(at->name)).kind != PY_ABSENT) continue;
        py_value value =
            at->left ? mr_jinja_evaluate(run, scope, at->left) : py_undefined(at->name);
        mr_py_set(run, &scope->variables, py_string(at->name), value);
    }
    return mr_jinja_capture(run, scope, macro.macro->body);
}
