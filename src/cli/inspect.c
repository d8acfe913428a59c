/* millrace inspect: what a model is, what it needs, how it is tuned, and whether it runs. */
#include <stdio.h>
#include <string.h>

#include "cli/cli.h"

/* ---- The model ------------------------------------------------------------------------------- */

static long long number(const json_t *report, const char *key)
{
    return json_integer_value(json_object_get(report, key));
}

static const char *text(const json_t *report, const char *key)
{
    const char *value = json_string_value(json_object_get(report, key));
    return value ? value : "unknown";
}

typedef struct amount {
    char text[32];
} amount;

/* `units` are the names of 1, step, step squared and so on. */
static amount scaled(double value, double step, const char *const units[5])
{
    amount result;
    int power = 0;
    for (; value >= step && power < 4; power++) value /= step;
    snprintf(result.text, sizeof result.text, "%.*f%s", power ? 2 : 0, value, units[power]);
    return result;
}

static amount bytes(const json_t *report, const char *key)
{
    static const char *const units[] = {" B", " KiB", " MiB", " GiB", " TiB"};
    return scaled((double)number(report, key), 1024, units);
}

static void print_shape(const json_t *report)
{
    static const char *const units[] = {"", " thousand", " million", " billion", " trillion"};
    printf("parameters   %s\n", scaled((double)number(report, "parameters"), 1000, units).text);
    printf("layers       %lld, of width %lld", number(report, "layers"),
           number(report, "hidden_size"));
    if (number(report, "ffn_size")) printf(" and FFN width %lld", number(report, "ffn_size"));
    printf("\n");
    if (number(report, "experts"))
        printf("experts      %lld of width %lld, %lld for each token\n", number(report, "experts"),
               number(report, "expert_size"), number(report, "experts_per_token"));
    if (number(report, "recurrent_layers"))
        printf("recurrence   in %lld layers, with %s of state for each sequence\n",
               number(report, "recurrent_layers"), bytes(report, "state_bytes").text);
    printf("attention    %lld heads and %lld KV heads of %lld, %s RoPE\n", number(report, "heads"),
           number(report, "kv_heads"), number(report, "head_size"), text(report, "rope"));
    if (number(report, "window"))
        printf("window       %lld tokens, in %lld layers\n", number(report, "window"),
               number(report, "windowed_layers"));
    printf("vocabulary   %lld, %s head\n", number(report, "vocabulary"),
           json_is_true(json_object_get(report, "tied_head")) ? "tied" : "separate");
    printf("context      up to %lld tokens\n", number(report, "max_context"));
    if (number(report, "default_context") < number(report, "max_context"))
        printf("               %lld by default; a longer --context takes RoPE's long factors\n",
               number(report, "default_context"));
}

static void print_needs(const json_t *report)
{
    json_t *formats = json_object_get(report, "formats");
    if (strcmp(text(report, "quantization"), "none") != 0)
        printf("quantisation %s\n", text(report, "quantization"));
    printf("weights      %s\n", bytes(report, "weight_bytes").text);
    for (void *at = json_object_iter(formats); at; at = json_object_iter_next(formats, at)) {
        const char *format = json_object_iter_key(at);
        printf("               %s in %s\n", bytes(formats, format).text, format);
    }
    if (number(report, "host_table_bytes"))
        printf("               %s of n-gram table, in host memory\n",
               bytes(report, "host_table_bytes").text);
    if (number(report, "drafter_bytes"))
        printf("drafter      %s, %s\n", text(report, "drafter"),
               bytes(report, "drafter_bytes").text);
    else if (json_is_string(json_object_get(report, "drafter")))
        printf("drafter      %s\n", text(report, "drafter"));
    else if (json_is_string(json_object_get(report, "drafter_reason")))
        printf("drafter      none: %s\n", text(report, "drafter_reason"));
    printf("cache        %s a token in %s\n", bytes(report, "kv_bytes_per_token").text,
           text(report, "kv_dtype"));
    printf("memory       %s for the weights and %lld tokens\n", bytes(report, "memory_bytes").text,
           number(report, "context"));
}

/* A line for each stage, with its largest rank. */
static void print_ranks(const json_t *report)
{
    const json_t *ranks = json_object_get(report, "ranks");
    size_t n_ranks = json_array_size(ranks), width = number(report, "tensor_parallel_size");
    if (!n_ranks || !width) return;
    printf("ranks        %zu: tensor parallel %zu, pipeline parallel %lld\n", n_ranks, width,
           number(report, "pipeline_parallel_size"));
    for (size_t first = 0; first < n_ranks; first += width) {
        const json_t *largest = json_array_get(ranks, first);
        for (size_t i = first + 1; i < first + width; i++)
            if (number(json_array_get(ranks, i), "memory_bytes") > number(largest, "memory_bytes"))
                largest = json_array_get(ranks, i);
        long long first_layer = number(largest, "first_layer");
        printf("               stage %lld, layers %lld to %lld: %s%s a rank, with %s of weights\n",
               number(largest, "stage"), first_layer, first_layer + number(largest, "layers") - 1,
               width > 1 ? "up to " : "", bytes(largest, "memory_bytes").text,
               bytes(largest, "weight_bytes").text);
    }
}

/* For a supported model, whose tokenizer and template are usable if they are there. */
static void print_text_support(const json_t *report)
{
    bool has_tokenizer = json_is_true(json_object_get(report, "has_tokenizer"));
    if (!has_tokenizer && !strcmp(text(report, "quantization"), "gguf"))
        printf("text         token ids only: the file has no tokenizer\n");
    else if (!has_tokenizer)
        printf("text         token ids only: tokenizer.json is missing; download it, or write it\n"
               "               with transformers' AutoTokenizer and save_pretrained()\n");
    else if (!json_is_true(json_object_get(report, "has_chat_template")))
        printf("text         raw prompts only: there is no chat template; see --template of run\n");
    else
        printf("text         chats and raw prompts\n");
}

/* ---- Tuning ---------------------------------------------------------------------------------- */

static void write_subject(char subject[160], const json_t *entry)
{
    if (number(entry, "heads"))
        snprintf(subject, 160, "%s: %s, %lld heads and %lld KV heads of %lld%s",
                 text(entry, "operator"), text(entry, "format"), number(entry, "heads"),
                 number(entry, "kv_heads"), number(entry, "head_size"),
                 number(entry, "window") ? ", windowed" : "");
    else
        snprintf(subject, 160, "%s: %s, %lld x %lld", text(entry, "operator"),
                 text(entry, "format"), number(entry, "rows"), number(entry, "columns"));
}

static void print_choice(const json_t *entry)
{
    long long tokens = number(entry, "tokens") ? number(entry, "tokens") : number(entry, "context");
    printf("    %4lld %-6s  %s, %s\n", tokens, tokens == 1 ? "token" : "tokens",
           text(entry, "winner"), text(entry, "reason"));

    json_t *times = json_object_get(entry, "times_us"), *value;
    const char *name, *before = "                 ";
    size_t i;
    json_object_foreach(times, name, value)
    {
        printf("%s%s %.1f us", before, name, json_number_value(value));
        before = ", ";
    }
    json_array_foreach(json_object_get(entry, "rejected"), i, value)
    {
        if (!json_is_string(value)) continue;
        printf("%s%s failed or disagreed", before, json_string_value(value));
        before = ", ";
    }
    if (*before == ',') printf("\n");
}

static void print_profile(const json_t *profile)
{
    printf("tuning       for %s as sm_%lld, from %s\n", text(profile, "gpu"),
           number(profile, "arch"), text(profile, "file"));
    char subject[160], previous[160] = "";
    size_t i;
    json_t *entry;
    json_array_foreach(json_object_get(profile, "entries"), i, entry)
    {
        write_subject(subject, entry);
        if (strcmp(subject, previous) != 0) printf("  %s\n", subject);
        memcpy(previous, subject, sizeof previous);
        print_choice(entry);
    }
}

static void print_tuning(const json_t *profiles, mr_tuning mode)
{
    if (!json_is_array(profiles))
        printf("tuning       none: the CPU has nothing to tune\n");
    else if (mode == MR_TUNING_OFF)
        printf("tuning       off: every operator takes its default\n");
    else if (!json_array_size(profiles))
        printf("tuning       nothing is tuned yet for this model and these options; on a GPU,\n"
               "               `millrace tune` or the first run measures it\n");
    for (size_t i = 0; i < json_array_size(profiles); i++)
        print_profile(json_array_get(profiles, i));
}

/* ---- The command ----------------------------------------------------------------------------- */

static mr_status print_report(const char *json, mr_tuning tuning, mr_error *err)
{
    json_t *report;
    mr_status status = mr_json_parse(&report, json, strlen(json), "the description", 0, err);
    if (status != MR_OK) return status;
    printf("family       %s\n", text(report, "family"));
    if (json_object_get(report, "layers")) {
        print_shape(report);
        print_needs(report);
        print_ranks(report);
        print_tuning(json_object_get(report, "tuning"), tuning);
    }
    if (json_is_true(json_object_get(report, "supported"))) {
        print_text_support(report);
        printf("supported    yes\n");
    } else {
        printf("supported    no: %s\n", text(report, "reason"));
    }
    json_decref(report);
    return MR_OK;
}

int cli_inspect(int argc, char **argv)
{
    cli_source source = {.without_weights = true};
    bool as_json = false;
    mr_engine_options engine = {.size = sizeof engine, .speculate = MR_SPECULATE_AUTO};
    const cli_option own[] = {{"--json", NULL, "print one JSON object", .flag = &as_json}, {0}};
    const cli_syntax syntax = {
        .summary = "Says what a model is, what it needs and whether it runs.\n"
                   "Needs only its config.json, or else its GGUF file, which `pull` downloads.",
        .operands = {{.name = "MODEL", .text = &source.name}},
        .options = own,
        .engine = &engine,
        .starts_no_engine = true,
        .model = &source,
    };
    cli_parse(&syntax, argc, argv);

    mr_error err;
    mr_model *model;
    char *json = NULL;
    mr_status status = cli_open_with_draft(&model, &engine, source, &err);
    if (status == MR_OK) status = mr_model_describe(&json, model, &engine, &err);
    if (status == MR_OK && as_json) puts(json);
    if (status == MR_OK && !as_json) status = print_report(json, engine.tuning, &err);
    mr_free(json);
    mr_model_free(engine.draft);
    mr_model_free(model);
    return cli_finish(status, &err);
}
