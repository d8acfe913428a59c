/* The functions that every template can call: Jinja's, and the two that transformers adds. */
#include <inttypes.h>
#include <time.h>

#include "text/jinja/builtins/builtins.h"

#define MAX_RANGE 100000 /* the sandbox's own limit */

static py_value range(jinja_run *run, const jinja_call *call)
{
    bool has_start = call->arg[1].kind != PY_ABSENT;
    int64_t start = has_start ? mr_py_as_integer(run, call->arg[0]) : 0;
    int64_t stop = mr_py_as_integer(run, call->arg[has_start]);
    int64_t step = mr_py_as_integer(run, py_or(call->arg[2], py_int(1)));
    if (!step) jinja_raise(run, "a range's step cannot be zero");
    __int128 count = ((__int128)stop - start + step - (step > 0 ? 1 : -1)) / step;
    if (count > MAX_RANGE) jinja_raise(run, "a range is longer than the limit of %d", MAX_RANGE);

    py_value result = mr_py_new_list(run, PY_RANGE, count > 0 ? (size_t)count : 0);
    for (__int128 i = 0; i < count; i++)
        mr_py_push(run, result.list,
                   py_trust_if(call->trusted, py_int((int64_t)(start + i * step))));
    py_writer label = {.run = run};
    mr_py_printf(&label, "range(%" PRId64 ", %" PRId64, start, stop);
    mr_py_printf(&label, step == 1 ? ")" : ", %" PRId64 ")", step);
    result.list->label = label.data;
    return result;
}

/* dict() and namespace(). */
static py_value make_dict(jinja_run *run, const jinja_call *call)
{
    py_value result = mr_py_new_dict(run, call->variant);
    const jinja_arguments *all = call->all;
    if (all->positional.count > 1) jinja_raise(run, "a dict is made from one argument at most");
    if (all->positional.count) {
        py_value source = all->positional.items[0];
        py_list pairs = mr_py_iterate(
            run, source.kind == PY_DICT ? mr_py_pairs(run, PY_LIST, source.dict) : source);
        for (size_t i = 0; i < pairs.count; i++) {
            py_list pair = mr_py_iterate(run, pairs.items[i]);
            if (pair.count != 2) jinja_raise(run, "a dict is made from pairs");
            mr_py_set(run, result.dict, pair.items[0], pair.items[1]);
        }
    }
    for (size_t i = 0; i < all->named.count; i++)
        mr_py_set(run, result.dict, all->named.entries[i].key, all->named.entries[i].value);
    return result;
}

enum { CYCLER_RESET, CYCLER_NEXT };

static py_value move_cycler(jinja_run *run, const jinja_call *call)
{
    py_dict *state = call->self.dict;
    const py_list *items = mr_py_get(run, state, py_word("items")).list;
    py_value current = py_none();
    size_t position = 0;
    if (call->variant == CYCLER_NEXT) {
        current = mr_py_get(run, state, py_word("current"));
        position = (mr_py_get(run, state, py_word("pos")).integer + 1) % items->count;
    }
    mr_py_set(run, state, py_word("pos"), py_int((int64_t)position));
    mr_py_set(run, state, py_word("current"), items->items[position]);
    return current;
}

static py_value cycler(jinja_run *run, const jinja_call *call)
{
    static const jinja_builtin reset = {"reset", move_cycler, "", CYCLER_RESET};
    static const jinja_builtin next = {"next", move_cycler, "", CYCLER_NEXT};
    if (!call->all->positional.count) jinja_raise(run, "'cycler' needs something to cycle through");
    py_value self = mr_py_new_dict(run, PY_CYCLER);
    mr_py_set(run, self.dict, py_word("items"),
              mr_py_copy_list(run, PY_TUPLE, &call->all->positional));
    mr_py_set(run, self.dict, py_word("reset"), mr_jinja_bind(run, &reset, self));
    mr_py_set(run, self.dict, py_word("next"), mr_jinja_bind(run, &next, self));
    mr_jinja_invoke(run, &reset, self, &(jinja_arguments){0});
    return self;
}

/* A joiner's state is a pair: the result of this call, and the result of every later call. */
static py_value call_joiner(jinja_run *run, const jinja_call *call)
{
    (void)run;
    py_value *pair = call->self.list->items, now = pair[0];
    pair[0] = pair[1];
    return now;
}

static py_value joiner(jinja_run *run, const jinja_call *call)
{
    static const jinja_builtin next = {"joiner", call_joiner, "", 0};
    return mr_jinja_bind(run, &next,
                         mr_py_pair(run, py_word(""), py_or(call->arg[0], py_word(", "))));
}

static py_value raise_exception(jinja_run *run, const jinja_call *call)
{
    py_text message = mr_py_str(run, call->arg[0]);
    jinja_raise(run, "%.*s", PY_SHOW(message));
}

/* Python's naive local time: it knows microseconds, and has no zone. */
static py_value strftime_now(jinja_run *run, const jinja_call *call)
{
    struct timespec now;
    struct tm local;
    clock_gettime(CLOCK_REALTIME, &now);
    localtime_r(&now.tv_sec, &local);
    py_writer out = {.run = run};
    const char *at = mr_py_c_string(run, mr_py_as_text(run, call->arg[0]));
    for (size_t length; *at; at += length) {
        length = strcspn(at, "%");
        if (length) {
            mr_py_write(&out, (py_text){.data = at, .length = length});
            continue;
        }
        length = 1 + strspn(at + 1, "_-^#EO0123456789");
        char letter = at[length], field[256];
        length += letter > 0 && letter <= '~';
        const char *directive = mr_py_c_string(run, (py_text){.data = at, .length = length});
        if (letter == 'f')
            mr_py_printf(&out, "%06ld", now.tv_nsec / 1000);
        else if (letter != 'z' && letter != 'Z')
            mr_py_write(&out,
                        (py_text){.data = field,
                                  .length = strftime(field, sizeof field, directive, &local)});
    }
    return py_string(py_written(&out));
}

static py_value lipsum(jinja_run *run, const jinja_call *call)
{
    (void)call;
    jinja_unsupported(run, "the function 'lipsum' is not supported");
}

py_value mr_jinja_global(py_text name)
{
    static const jinja_builtin globals[] = {
        {"range", range, "start stop? step?", 0},
        {"dict", make_dict, "*", PY_DICT},
        {"namespace", make_dict, "*", PY_NAMESPACE},
        {"cycler", cycler, "*", 0},
        {"joiner", joiner, "sep?", 0},
        {"lipsum", lipsum, "*", 0},
        {"raise_exception", raise_exception, "message", 0},
        {"strftime_now", strftime_now, "format", 0},
        {0},
    };
    const jinja_builtin *function = mr_jinja_find(globals, name);
    return (py_value){.kind = function ? PY_FUNCTION : PY_ABSENT, .function = function};
}
