/* Choosing, preparing and running the cases of a program. */
#include "trial.h"

#include <fnmatch.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

#include "base/threads.h"

/* What the program tells itself when it starts again. */
#define RESUME_AT "MILLRACE_TEST_RESUME_AT"
#define APART "MILLRACE_TEST_PREPARE_APART"

typedef struct rig {
    char **argv;
    mr_device *devices[MAX_SIDES];
    bool absent;  /* there is no GPU */
    bool apart;   /* each case prepares alone, to find the one whose kernel does not compile */
    bool spoiled; /* the device cannot be trusted with another case */
} rig;

typedef struct entry {
    rig *rig;
    const case_list *list;
    size_t number;
    trial trial;
} entry;

static const char *tested_device(void)
{
    const char *name = getenv("MILLRACE_TEST_DEVICE");
    return name && *name ? name : "cuda";
}

static bool is_chosen(const char *name)
{
    const char *filter = getenv("MILLRACE_TEST_FILTER");
    if (!filter || !*filter) return true;
    char patterns[1024], *rest = patterns;
    snprintf(patterns, sizeof patterns, "%s", filter);
    while (rest)
        if (fnmatch(strsep(&rest, ","), name, 0) == 0) return true;
    return false;
}

static mr_device *device_for(rig *r, int place)
{
    if (r->devices[place]) return r->devices[place];
    const char *arch = getenv("MILLRACE_TEST_CUDA_ARCH");
    mr_device_config config = {.name = "cpu", .tuning = MR_TUNING_OFF};
    if (place != REFERENCE) {
        config.name = tested_device();
        config.cuda_arch = arch ? (int32_t)strtol(arch, NULL, 10) : 0;
    }
    if (place == TESTED_DIRECT) config.attention = MR_ATTENTION_DIRECT;
    if (place == TESTED_SPLIT) {
        config.attention = MR_ATTENTION_SPLIT;
        config.attention_partition = SPLIT_PARTITION;
        config.attention_threshold = SPLIT_PARTITION + 1;
    }
    mr_error err = {0};
    if (mr_device_open(&r->devices[place], &config, &err) != MR_OK) {
        print_error("cannot open %s: %s\n", config.name, err.message);
        exit(1);
    }
    return r->devices[place];
}

static void prepare_entry(entry *e)
{
    static const char *const names[MAX_SIDES] = {"reference", "tested", "direct", "split"};
    trial *t = &e->trial;
    t->seed = mr_hash(0, t->name, strlen(t->name));
    t->n_sides = e->list->every_form ? MAX_SIDES : TESTED + 1;
    for (int i = 0; i < t->n_sides; i++)
        t->sides[i] = (side){.trial = t, .device = device_for(e->rig, i), .name = names[i]};
    e->list->prepare(t);
}

static bool finish_preparing(rig *r, mr_error *err)
{
    for (int i = 0; i < MAX_SIDES; i++) {
        mr_device *device = r->devices[i];
        if (device && device->backend->finish_preparing(device, err) != MR_OK) return false;
    }
    return true;
}

/* A CUDA fault lasts as long as the process. */
static _Noreturn void start_again(rig *r, size_t number)
{
    char text[32];
    snprintf(text, sizeof text, "%zu", number);
    setenv(RESUME_AT, text, 1);
    fflush(NULL);
    execv("/proc/self/exe", r->argv);
    exit(1);
}

void complain(trial *t, const char *format, ...)
{
    char text[2048];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(text, sizeof text, format, arguments);
    va_end(arguments);
    print_error("[ MISMATCH ] %s: %s\n", t->name, text);
    t->n_complaints++;
}

void abandon(side *s, const char *call, const mr_error *err)
{
    complain(s->trial, "%s: %.*s: %s", s->name, (int)strcspn(call, "("), call, err->message);
    fail_test(s->trial->name, "the device refused a call");
}

static void run_entry(void **state)
{
    entry *e = *state;
    trial *t = &e->trial;
    if (e->rig->absent) skip();
    if (e->rig->apart) {
        prepare_entry(e);
        e->rig->spoiled = !finish_preparing(e->rig, &t->refusal);
    }
    if (t->refusal.status != MR_OK) complain(t, "preparing: %s", t->refusal.message);
    if (!t->n_complaints) e->list->check(t);
    if (t->n_complaints) fail_msg("%d failures, listed above", t->n_complaints);
}

static int end_entry(void **state)
{
    entry *e = *state;
    trial *t = &e->trial;
    for (int i = 0; i < t->n_sides; i++) {
        mr_device *device = t->sides[i].device;
        if (e->rig->spoiled || device->backend->wait(device, NULL) != MR_OK) {
            print_error("[  FAILED  ] %s, and the device with it; starting again\n", t->name);
            start_again(e->rig, e->number + 1);
        }
        release_holdings(&t->sides[i]);
    }
    mr_arena_release(&t->arena);
    return 0;
}

static size_t choose_entries(entry *entries, rig *r, const case_list *lists, size_t n_lists)
{
    const char *resume = getenv(RESUME_AT);
    size_t first = resume ? strtoul(resume, NULL, 10) : 0, number = 0, count = 0;
    for (const case_list *list = lists; list < lists + n_lists; list++)
        for (size_t i = 0; i < list->count; i++, number++) {
            const void *spec = (const char *)list->specs + i * list->stride;
            const char *name = *(const char *const *)spec;
            if (number >= first && is_chosen(name))
                entries[count++] = (entry){r, list, number, {.name = name, .spec = spec}};
        }
    return count;
}

static void prepare_together(rig *r, entry *entries, size_t count)
{
    double start = mr_now();
    mr_error err = {0};
    for (size_t i = 0; i < count; i++) prepare_entry(&entries[i]);
    if (!finish_preparing(r, &err)) {
        print_error("preparing failed, so each case will prepare alone: %s\n", err.message);
        setenv(APART, "1", 1);
        start_again(r, entries[0].number);
    }
    print_message("prepared %zu cases for %s in %.1f s\n", count, r->devices[TESTED]->name,
                  mr_now() - start);
}

int run_trials(char **argv, const case_list *lists, size_t n_lists)
{
    mr_error why = {0};
    rig r = {.argv = argv, .apart = getenv(APART) != NULL};
    r.absent = strcmp(tested_device(), "cpu") != 0 &&
               mr_cuda_find(&(int){0}, &(mr_device_config){0}, &why) != MR_OK;
    if (r.absent) print_message("skipping every case: %s\n", why.message);

    size_t most = 0;
    for (size_t i = 0; i < n_lists; i++) most += lists[i].count;
    entry *entries = mr_alloc(most, sizeof *entries);
    struct CMUnitTest *tests = mr_alloc(most, sizeof *tests);
    if (!entries || !tests) abort();
    size_t count = choose_entries(entries, &r, lists, n_lists);
    for (size_t i = 0; i < count; i++)
        tests[i] = (struct CMUnitTest){.name = entries[i].trial.name,
                                       .test_func = run_entry,
                                       .teardown_func = end_entry,
                                       .initial_state = &entries[i]};

    if (count && !r.absent && !r.apart) prepare_together(&r, entries, count);
    int failures = _cmocka_run_group_tests(argv[0], tests, count, NULL, NULL);

    for (int i = 0; i < MAX_SIDES; i++)
        if (r.devices[i]) r.devices[i]->backend->close(r.devices[i]);
    mr_free(tests);
    mr_free(entries);
    if (getenv(RESUME_AT))
        print_error("[  FAILED  ] before the program started again; see above\n");
    return failures || getenv(RESUME_AT);
}
