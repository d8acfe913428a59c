/* The attributes and methods of the `loop` variable. */
#include "text/jinja/loop.h"

bool mr_jinja_loop_has_item(jinja_run *run, jinja_loop *loop, size_t index)
{
    while (index >= loop->items.count && loop->tested < loop->source.count) {
        py_value item = loop->source.items[loop->tested++];
        if (loop->accepts(run, loop, item)) mr_py_push(run, &loop->items, item);
    }
    return index < loop->items.count;
}

static py_value cycle(jinja_run *run, const jinja_call *call)
{
    const py_list *choices = &call->all->positional;
    if (!choices->count) jinja_raise(run, "'cycle' needs something to cycle through");
    return choices->items[call->self.loop->index % choices->count];
}

static py_value changed(jinja_run *run, const jinja_call *call)
{
    py_value before = call->self.loop->changed;
    call->self.loop->changed = mr_py_copy_list(run, PY_TUPLE, &call->all->positional);
    return py_bool(!mr_py_equal(run, before, call->self.loop->changed));
}

py_value mr_jinja_loop_attribute(jinja_run *run, py_value loop, py_text name)
{
    static const jinja_builtin methods[] = {
        {"cycle", cycle, "*", 0}, {"changed", changed, "*", 0}, {0}};
    jinja_loop *state = loop.loop;
    int64_t index = (int64_t)state->index;
    if (py_is(name, "index0")) return py_trust(py_int(index));
    if (py_is(name, "index")) return py_trust(py_int(index + 1));
    if (py_is(name, "first")) return py_bool(index == 0);
    if (py_is(name, "last")) return py_bool(!mr_jinja_loop_has_item(run, state, index + 1));
    if (py_is(name, "previtem") && index) return state->items.items[index - 1];
    if (py_is(name, "nextitem") && mr_jinja_loop_has_item(run, state, index + 1))
        return state->items.items[index + 1];
    if (py_is(name, "depth0")) return py_int(state->depth);
    if (py_is(name, "depth")) return py_int(state->depth + 1);
    if (py_is(name, "length") || py_is(name, "revindex") || py_is(name, "revindex0")) {
        mr_jinja_loop_has_item(run, state, SIZE_MAX);
        int64_t length = (int64_t)state->items.count;
        return py_int(py_is(name, "length") ? length : length - index - py_is(name, "revindex0"));
    }
    return mr_jinja_bind(run, mr_jinja_find(methods, name), loop);
}
