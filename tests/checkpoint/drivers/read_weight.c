/* read_weight FOLDER MODULE ROWS COLUMNS QUANTIZE OUT
 *
 * Loads one matrix, quantises it as that mr_quantize says, writes its values to OUT as f32, and
 * prints how it is held. Without tensors in FOLDER it is random, and filled as a back end would. */
#include <stdio.h>
#include <stdlib.h>

#include "base/error.h"
#include "base/file.h"
#include "checkpoint/dialect.h"

static void fill_randomly(uint8_t *elements, const mr_weight *weight)
{
    for (size_t i = 0; i < weight->elements.size; i++) {
        uint64_t bits = mr_mix(~i);
        float unit = (bits >> 40) * 0x1p-23f - 1;
        elements[i] = weight->code == MR_CODE_E4M3   ? mr_to_e4m3(unit)
                      : weight->code == MR_CODE_E5M2 ? mr_to_e5m2(unit)
                                                     : bits;
    }
}

static mr_status report(mr_weight *weight, mr_arena *arena, const char *path, mr_error *err)
{
    size_t count = (size_t)weight->rows * weight->columns;
    float *values = mr_arena_alloc(arena, count, sizeof *values);
    uint8_t *elements = mr_arena_alloc(arena, weight->elements.size, 1);
    if (!values || !elements) return mr_fail_memory(err);
    bool in_file = weight->elements.file;
    MR_TRY(mr_weight_make_resident(weight, arena, NULL, err));
    if (!weight->elements.data) {
        fill_randomly(elements, weight);
        weight->elements.data = elements;
    }
    for (int32_t row = 0; row < weight->rows; row++)
        mr_weight_read_row(values + (size_t)row * weight->columns, weight, row);

    char format[64];
    mr_weight_format_name(format, weight);
    printf("{\"format\": \"%s\", \"scale_type\": \"%s\", \"in_file\": %d, \"input\": %d}\n", format,
           weight->scales.data ? mr_float_name(weight->scale_type) : "", in_file,
           weight->input.scheme);
    return mr_file_replace(path, values, count * sizeof *values, err);
}

static int number(const char *text)
{
    return strtol(text, NULL, 10);
}

int main(int argc, char **argv)
{
    if (argc != 7) return 2;
    const char *folder = argv[1];
    mr_error err = {0};
    json_t *config = NULL;
    mr_dialect *dialect = NULL;
    mr_checkpoint *checkpoint = NULL;
    mr_arena arena = {0};
    mr_buffer scratch = {0};
    mr_load_context source = {.plain_type = MR_BF16, .arena = &arena, .scratch = &scratch};
    mr_weight weight;
    char *tensors = mr_arena_alloc(&arena, strlen(folder) + 32, 1);
    if (!tensors) return 1;
    sprintf(tensors, "%s/model.safetensors", folder);

    bool failed = mr_json_load_optional(&config, folder, "config.json", &err) ||
                  mr_dialect_open(&dialect, config, folder, &err) ||
                  (mr_is_file(tensors) && mr_checkpoint_open(&checkpoint, folder, config, &err)) ||
                  mr_pool_create(&source.pool, 2, &err);
    source.dialect = dialect;
    source.tensors = checkpoint ? mr_checkpoint_tensors(checkpoint) : NULL;
    failed = failed ||
             mr_weight_load(&weight, &source, argv[2], MR_ROLE_LAYER, number(argv[3]),
                            number(argv[4]), &err) ||
             mr_weight_quantize(&weight, number(argv[5]), &source, &err) ||
             report(&weight, &arena, argv[6], &err);
    if (failed) fprintf(stderr, "%s\n", err.message);

    mr_arena_release(&arena);
    mr_buffer_release(&scratch);
    mr_pool_free(source.pool);
    mr_checkpoint_free(checkpoint);
    mr_dialect_free(dialect);
    json_decref(config);
    return failed;
}
