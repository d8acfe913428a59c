/* Calls a built-in function: finds it in a table, and binds the arguments to its parameters. */
#include "text/jinja/builtins/builtins.h"

const jinja_builtin *mr_jinja_find(const jinja_builtin *table, py_text name)
{
    for (; table->name && name.length; table++)
        if (table->name[0] == name.data[0] && py_is(name, table->name)) return table;
    return NULL;
}

py_value mr_jinja_bind(jinja_run *run, const jinja_builtin *method, py_value self)
{
    if (!method) return (py_value){0};
    py_value bound = {.kind = PY_FUNCTION, .function = method};
    bound.self = mr_jinja_alloc(run, 1, sizeof self);
    *bound.self = self;
    return bound;
}

static void match_arguments(jinja_run *run, jinja_call *call, const jinja_builtin *builtin)
{
    const jinja_arguments *all = call->all;
    size_t count = 0, named = 0;
    for (const char *at = builtin->parameters; *at; at += strspn(at, "? "), count++) {
        py_text name = {.data = at, .length = strcspn(at, "? ")};
        at += name.length;
        if (count < all->positional.count) {
            call->arg[count] = all->positional.items[count];
            continue;
        }
        call->arg[count] = mr_py_get(run, &all->named, py_string(name));
        if (call->arg[count].kind != PY_ABSENT)
            named++;
        else if (*at != '?')
            jinja_raise(run, "'%s' needs its argument '%.*s'", builtin->name, PY_SHOW(name));
    }
    if (all->positional.count > count || named < all->named.count)
        jinja_raise(run, "'%s' takes only the arguments (%s)", builtin->name, builtin->parameters);
}

py_value mr_jinja_invoke(jinja_run *run, const jinja_builtin *builtin, py_value self,
                         const jinja_arguments *arguments)
{
    jinja_call call = {.self = self, .all = arguments, .variant = builtin->variant};
    call.trusted = py_is_trusted(self) && mr_py_items_are_trusted(&arguments->positional) &&
                   mr_py_entries_are_trusted(&arguments->named);
    if (builtin->parameters[0] != '*') match_arguments(run, &call, builtin);
    if (self.kind == PY_STRING) mr_jinja_count_steps(run, self.text.length / 64);
    mr_jinja_enter(run);
    py_value result = builtin->function(run, &call);
    jinja_leave(run);
    return py_trust_if(call.trusted, result);
}
