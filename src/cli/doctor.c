/* millrace doctor: what this machine has, and what it lacks. A missing GPU is not a failure. */
#include <stdio.h>

#include "base/error.h"
#include "cli/cli.h"

#define GIB 0x1p30

/* Prints `before` and a string or a number, if the object has it. */
static void print_field(const char *before, const json_t *object, const char *key)
{
    const json_t *value = json_object_get(object, key);
    if (json_is_string(value)) printf("%s%s", before, json_string_value(value));
    if (json_is_number(value)) printf("%s%g", before, json_number_value(value));
}

static void print_memory(const json_t *object)
{
    printf(", %.1f GiB\n", json_number_value(json_object_get(object, "memory")) / GIB);
}

static void print_library(const char *title, const json_t *library)
{
    printf("%-11s%s", title, json_is_true(json_object_get(library, "found")) ? "found" : "missing");
    print_field(", version ", library, "version");
    print_field(", at ", library, "path");
    print_field(": ", library, "problem");
    putchar('\n');
}

static void print_windows(const json_t *nccl)
{
    const json_t *windows = json_object_get(nccl, "symmetric_windows");
    if (!windows) return;
    printf("%-11ssymmetric windows: %s", "", json_is_true(windows) ? "yes" : "no");
    print_field(", because ", nccl, "no_windows_reason");
    putchar('\n');
}

static void print_peers(const json_t *peers)
{
    fputs(json_array_size(peers) ? ", peer access to" : ", no peer access", stdout);
    for (size_t i = 0; i < json_array_size(peers); i++)
        printf(" %d", (int)json_integer_value(json_array_get(peers, i)));
}

static void print_report(const json_t *system)
{
    const json_t *cpu = json_object_get(system, "cpu"), *cuda = json_object_get(system, "cuda");
    print_field("Millrace   ", system, "version");
    print_field(" on ", system, "system");
    print_field("\nCPU        ", cpu, "name");
    print_field(", ", cpu, "cores");
    fputs(" cores", stdout);
    print_memory(cpu);

    print_library("Driver", json_object_get(cuda, "driver"));
    print_library("NVRTC", json_object_get(cuda, "nvrtc"));
    print_library("cuBLASLt", json_object_get(cuda, "cublaslt"));
    print_library("NCCL", json_object_get(cuda, "nccl"));
    print_windows(json_object_get(cuda, "nccl"));
    const json_t *gpus = json_object_get(cuda, "gpus");
    if (json_array_size(gpus) == 0) puts("GPU        none");
    for (size_t i = 0; i < json_array_size(gpus); i++) {
        const json_t *gpu = json_array_get(gpus, i);
        printf("GPU %-7zu", i);
        print_field("", gpu, "name");
        print_field(", architecture ", gpu, "arch");
        if (json_array_size(gpus) > 1) print_peers(json_object_get(gpu, "peers"));
        print_memory(gpu);
    }
    fputs("Cache     ", stdout);
    print_field(" ", cuda, "cache_dir");
    print_field("\nDefault    --device ", system, "default_device");
    print_field(", because ", system, "cpu_reason");
    putchar('\n');
}

static void print_self_test(const json_t *test)
{
    print_field("Self-test  on ", test, "device");
    putchar('\n');
    const json_t *cases = json_object_get(test, "cases");
    for (size_t i = 0; i < json_array_size(cases); i++) {
        const json_t *one = json_array_get(cases, i), *error = json_object_get(one, "error");
        printf("  %-9s", json_is_true(json_object_get(one, "passed")) ? "ok" : "FAILED");
        print_field("", one, "name");
        if (json_is_number(error)) {
            printf(": error %.2g", json_number_value(error));
            print_field(", tolerance ", one, "tolerance");
        }
        print_field("; ", one, "problem");
        print_field("; a slower kernel stood in, because ", one, "kernel_fallback");
        putchar('\n');
    }
}

static mr_status add_self_test(json_t *system, const mr_engine_options *engine, mr_error *err)
{
    char *text;
    json_t *test;
    MR_TRY(mr_system_self_test(&text, engine, err));
    MR_TRY(cli_take_json(&test, text, err));
    return json_object_set_new(system, "self_test", test) ? mr_fail_memory(err) : MR_OK;
}

static mr_status examine(json_t *system, const mr_engine_options *engine, bool self_test, bool json,
                         mr_error *err)
{
    if (!json) print_report(system);
    fflush(stdout); /* the self-test takes a while */
    if (self_test) MR_TRY(add_self_test(system, engine, err));
    const json_t *test = json_object_get(system, "self_test");
    if (json)
        MR_TRY(cli_print_json(json_incref(system), err));
    else if (test)
        print_self_test(test);
    fflush(stdout);
    if (!json_is_false(json_object_get(test, "passed"))) return MR_OK;
    return mr_fail(err, MR_ERR_DEVICE,
                   "the self-test failed, so do not trust this device's results; --device cpu "
                   "avoids its kernels");
}

int cli_doctor(int argc, char **argv)
{
    bool json = false, self_test = false;
    mr_engine_options engine = {0};
    const cli_option options[] = {
        {"--self-test", NULL, "check the GPU's kernels against the CPU", .flag = &self_test},
        {"--json", NULL, "print one JSON object", .flag = &json},
        {0},
    };
    const cli_syntax syntax = {
        .summary = "Says what was found on this machine, and what is missing to run on a GPU.",
        .options = options,
        .engine = &engine,
        .device_only = true,
    };
    cli_parse(&syntax, argc, argv);

    mr_error err;
    json_t *system;
    mr_status status = cli_describe_system(&system, &engine, &err);
    if (status == MR_OK) status = examine(system, &engine, self_test, json, &err);
    json_decref(system);
    return cli_finish(status, &err);
}
