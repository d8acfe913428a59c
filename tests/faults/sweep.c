/* fault_sweep < SETTINGS
 *
 * Runs the "scenario" of that JSON object again and again, with each occasion of the "fault" that
 * it names failing in turn: first alone, and then with all that follow it. A run must give the
 * usual results or the right error, and leak nothing. Then the same model, engine and "scratch"
 * folder must give the usual results again, unless the engine's GPU has failed.
 *
 * Without "exhaustive", it passes over an occasion that comes by the same calls as an earlier one,
 * and makes only every eighth fault last. It prints how many were tried, and how many runs ended in
 * an error. */
#include <dlfcn.h>
#include <ftw.h>
#include <stdio.h>
#include <stdlib.h>

#include "base/memory.h"
#include "inject.h"
#include "scenarios.h"

enum { MOST_COMPLAINTS = 5 };

static const struct {
    const char *name;
    mr_status status;
} KINDS[] = {
    [FAULT_MEMORY] = {"memory", MR_ERR_MEMORY},
    [FAULT_CUDA] = {"cuda", MR_ERR_DEVICE},
    [FAULT_DISK] = {"disk", MR_ERR_IO},
};

typedef struct sweep {
    const json_t *settings;
    const scenario *scenario;
    fault_kind kind;
    const char *scratch; /* or NULL; removed before each run */
    uint64_t digest;     /* of a run without faults */
    size_t occasion, n_refusals, n_complaints;
} sweep;

static void complain(sweep *s, const char *what, const char *detail)
{
    fprintf(stderr, "fault %zu: %s%s\n", s->occasion, what, detail);
    faults_print_stack();
    if (++s->n_complaints == MOST_COMPLAINTS) exit(1);
}

static void judge(sweep *s, const trial *t, mr_status status, const mr_error *err)
{
    s->n_refusals += status != MR_OK;
    if (status == MR_OK && t->digest != s->digest) complain(s, "the results differ", "");
    if (status != MR_OK && (status != KINDS[s->kind].status || err->status != status))
        complain(s, "the error is wrong: ", err->message);
}

static void check_recovery(sweep *s, trial *t)
{
    mr_error err;
    if (s->scenario->run(t, &err) != MR_OK)
        complain(s, "it fails from then on: ", err.message);
    else if (t->digest != s->digest)
        complain(s, "the results differ from then on", "");
}

static int remove_entry(const char *path, const struct stat *facts, int type, struct FTW *place)
{
    (void)facts, (void)type, (void)place;
    return remove(path);
}

/* Gives the number of occasions that the run had. Occasion 0 is a survey, without a fault. */
static size_t run_once(sweep *s, bool lasting)
{
    trial t = {.settings = s->settings};
    ground base = s->scenario->ground;
    mr_error err = {0};
    if (s->scratch) nftw(s->scratch, remove_entry, 8, FTW_DEPTH | FTW_PHYS);
    if (lay_ground(&t, base, &err) != MR_OK) complain(s, "cannot begin: ", err.message);

    if (s->occasion)
        faults_arm(s->kind, s->occasion, lasting ? SIZE_MAX : s->occasion);
    else
        faults_survey(s->kind);
    mr_status status = s->scenario->run(&t, &err);
    trial outcome = t;
    clear_trial(&t, base);
    size_t count = faults_disarm();

    if (!s->occasion) s->digest = outcome.digest;
    if (status != MR_OK && (!s->occasion || count < s->occasion))
        complain(s, "there was none: ", err.message);
    judge(s, &outcome, status, &err);
    if (base == ON_ENGINE ? s->kind != FAULT_CUDA : base == ON_MODEL || s->scratch)
        check_recovery(s, &t);
    clear_trial(&t, ON_NOTHING);
    return count;
}

static void try_fault(sweep *s, bool lasting)
{
    holdings before = count_holdings();
    run_once(s, lasting);
    holdings after = count_holdings();
    if (after.heap_bytes > before.heap_bytes) complain(s, "memory leaks", "");
    if (after.mappings != before.mappings) complain(s, "a mapping leaks", "");
    if (after.descriptors != before.descriptors) complain(s, "a descriptor leaks", "");
}

int main(void)
{
    json_t *settings = json_loadf(stdin, 0, NULL);
    sweep s = {.settings = settings,
               .scenario = find_scenario(settings),
               .scratch = json_string_value(json_object_get(settings, "scratch"))};
    const char *fault = json_string_value(json_object_get(settings, "fault"));
    for (fault_kind kind = FAULT_MEMORY; fault && kind < MR_COUNT(KINDS); kind++)
        if (!strcmp(fault, KINDS[kind].name)) s.kind = kind;
    if (!s.scenario || !s.kind) return 2;
    bool exhaustive = json_is_true(json_object_get(settings, "exhaustive"));
    faults_init();
    run_once(&s, false); /* which loads the libraries that stay */
    /* This one stays too, but a run may need it only when a kernel fails to compile. */
    if (s.kind == FAULT_CUDA) dlopen("libcublasLt.so.13", RTLD_LAZY);
    size_t count = run_once(&s, false), n_tried = 0;
    if (s.n_complaints) return 1;
    for (s.occasion = 1; s.occasion <= count; s.occasion++) {
        if (!exhaustive && !faults_is_novel(s.occasion)) continue;
        try_fault(&s, false);
        if (n_tried++ % 8 == 0 || exhaustive) try_fault(&s, true);
    }
    printf("{\"faults\": %zu, \"refusals\": %zu}\n", n_tried, s.n_refusals);
    json_decref(settings);
    return s.n_complaints > 0;
}
