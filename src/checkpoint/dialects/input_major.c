/* Reads the input-major tensors that AWQ and GPTQ share. */
#include "checkpoint/dialects/dialects.h"
#include "checkpoint/dialects/groups.h"
#include "checkpoint/dialects/repack.h"

mr_storage mr_input_major_storage(const mr_module *module, const mr_input_major *layout)
{
    return (mr_storage){
        .code = layout->bits == 4 ? MR_CODE_UINT4 : MR_CODE_UINT8,
        .group_rows = 1,
        .group_columns = layout->group > 0 ? layout->group : module->weight->columns,
        .scale_type = MR_F16,
        .zeros = !layout->symmetric,
    };
}

mr_status mr_read_input_major(mr_module *module, const mr_input_major *layout)
{
    mr_weight *weight = module->weight;
    mr_storage storage = mr_input_major_storage(module, layout);
    weight->code = storage.code;
    weight->group_rows = 1;
    weight->group_columns = storage.group_columns;

    int64_t rows = weight->rows, columns = weight->columns, fields = 32 / layout->bits;
    int64_t n_groups = mr_weight_grid_columns(weight), row_words = MR_DIVIDE_UP(rows, fields);
    const mr_tensor *words, *zeros, *scales;
    MR_TRY(layout->interleaved
               ? mr_module_matrix(&words, module, ".qweight", "I32", columns, row_words)
               : mr_module_matrix(&words, module, ".qweight", "I32", MR_DIVIDE_UP(columns, fields),
                                  rows));
    MR_TRY(mr_module_matrix(&scales, module, ".scales", NULL, n_groups, rows));
    MR_TRY(mr_module_matrix(&zeros, module, ".qzeros", "I32", n_groups, row_words));

    const int32_t *groups = NULL;
    if (!layout->interleaved) MR_TRY(mr_sort_groups(&groups, module, ".g_idx"));
    MR_TRY(layout->interleaved ? mr_repack_awq(module, words) : mr_repack_gptq(module, words));

    weight->scale_type = mr_tensor_type(scales);
    MR_TRY(mr_gather_grid(&weight->scales, module, (mr_group_array){scales->bytes, 1, rows},
                          mr_float_size(weight->scale_type), groups));
    /* GPTQ v1 subtracted 1 from all fields of a word in one subtraction, so a zero point of 0
     * borrowed from its neighbour. One addition to the whole word undoes that. */
    uint32_t ones = layout->bits == 4 ? 0x11111111 : 0x01010101;
    mr_packed_zeros packed = {.words = {zeros->bytes, 1, row_words},
                              .interleaved = layout->interleaved,
                              .added = layout->zeros_less_1 ? ones : 0};
    MR_TRY(mr_unpack_zeros(module, packed, groups));
    return mr_module_simplify(module);
}

bool mr_input_major_is_mislabelled(const mr_weight *weight, const mr_input_major *layout)
{
    int middle = 1 << (layout->bits - 1);
    return layout->symmetric && !weight->zeros &&
           weight->zero == (layout->zeros_less_1 ? middle + 1 : middle - 1);
}
