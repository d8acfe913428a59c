#include "backend/cuda/weights/format.h"

#include "backend/cuda/runtime/compiler.h"

/* A scale group stores its scale, then any zero point, then any offset. Three fields are padded to
 * four, so that the size is a power of two. */
static int32_t group_fields(const mr_matrix_format *format)
{
    return format->zeros && format->offsets ? 4 : 1 + format->zeros + format->offsets;
}

static void plan_one_level(mr_matrix_format *format, const mr_weight *weight)
{
    /* The device's scale groups are powers of two up to a record's width. Take the widest that lies
     * within one of the checkpoint's groups; those that are wider repeat their scale. */
    int32_t edge =
        weight->group_columns < weight->columns ? weight->group_columns : MR_RECORD_COLUMNS;
    format->group = MR_MIN(edge & -edge, MR_RECORD_COLUMNS);
    if (format->code == MR_CODE_E4M3 && group_fields(format) == 1 &&
        (weight->group_rows | weight->rows) % MR_BLOCK_SCALE_ROWS == 0)
        format->scale_rows = MR_BLOCK_SCALE_ROWS;
    /* The fields have the type of the checkpoint's scales. They are f32 if there are no scales, if
     * rows share them, or if a one-byte type would also have to hold zero points or offsets. */
    bool holds_all = mr_span_exists(weight->scales) && format->scale_rows == 1 &&
                     (mr_float_size(weight->scale_type) > 1 || group_fields(format) == 1);
    format->scale_type = holds_all ? weight->scale_type : MR_F32;
    format->group_bytes = group_fields(format) * (int32_t)mr_float_size(format->scale_type);
}

static void plan_two_levels(mr_matrix_format *format, const mr_weight *weight)
{
    format->scale_type = weight->scale_type;
    format->subscale_type = weight->subscale_type;
    format->group = weight->subgroup_columns;
    format->group_bytes = (int32_t)mr_subscale_size(weight->subscale_type);
    format->super_group = MR_MIN(weight->group_columns, MR_RECORD_COLUMNS);
}

static void plan_records(mr_matrix_format *format)
{
    format->groups_at = MR_RECORD_COLUMNS / 8 * format->high_bits +
                        (format->code == MR_CODE_IQ3 ? MR_RECORD_COLUMNS / 32 : 0);
    int32_t size = format->groups_at + MR_RECORD_COLUMNS / format->group * format->group_bytes;
    if (format->subscale_type) {
        format->super_groups_at = MR_ROUND_UP(size, 4);
        size = format->super_groups_at + MR_RECORD_COLUMNS / format->super_group *
                                             group_fields(format) *
                                             (int32_t)mr_float_size(format->scale_type);
    }
    bool scales_only = !format->high_bits && !format->subscale_type;
    if (!scales_only) size = MR_ROUND_UP(size, 4);
    /* Records are copied 16 bytes at a time, if padding them costs less than a twentieth. */
    int32_t padding = -size & 15, whole = MR_RECORD_COLUMNS / 8 * format->bits + size;
    format->record_bytes = size + (format->high_bits && 20 * padding < whole ? padding : 0);
    /* A short row of a K-quant has nothing to spare for more padding. */
    int32_t n_records = MR_DIVIDE_UP(mr_padded_columns(format), MR_RECORD_COLUMNS);
    int32_t alignment = format->subscale_type ? 8 : 16;
    format->scale_pitch = MR_ROUND_UP(n_records * format->record_bytes, alignment);
}

mr_matrix_format mr_matrix_format_of(const mr_weight *weight, mr_float_type activation_type)
{
    mr_code plain = activation_type == MR_F16 ? MR_CODE_F16 : MR_CODE_BF16;
    mr_matrix_format format = {
        .columns = weight->columns,
        .code = mr_code_is_quantized(weight->code) ? weight->code : plain,
        .activation_type = activation_type,
        .scale_rows = 1,
        .zero = weight->zeros ? 0 : weight->zero,
        .zeros = weight->zeros != NULL,
        .offsets = mr_span_exists(weight->offsets),
        .permuted = weight->permutation != NULL,
    };
    int32_t bits = mr_code_bits(format.code);
    format.bits = bits >= 8 ? bits : bits >= 4 ? 4 : 2;
    format.high_bits = bits - format.bits;
    format.pitch = (int32_t)MR_DIVIDE_UP((int64_t)weight->columns * format.bits, 128) * 16;
    if (mr_code_has_table(weight->code)) memcpy(format.table, weight->table, sizeof format.table);
    if (!weight->group_rows) return format;
    (weight->subscale_type ? plan_two_levels : plan_one_level)(&format, weight);
    plan_records(&format);
    return format;
}

/* ---- For the kernels ------------------------------------------------------------------------- */

/* Defines a lookup table, such as NF4's, in two forms: TABLE as f32 bits, and TABLE_PLANES as the
 * low bytes and then the high bytes of its 16-bit values, for pairs_from_table() in codes.cuh. */
static void define_table(mr_buffer *defines, const mr_matrix_format *format)
{
    uint16_t entries[16];
    uint32_t planes[8] = {0};
    mr_narrow(entries, format->activation_type, format->table, 16);
    mr_buffer_append_string(defines, "TABLE=");
    for (int i = 0; i < 16; i++) {
        planes[i / 4] |= (uint32_t)(entries[i] & 0xFF) << i % 4 * 8;
        planes[4 + i / 4] |= (uint32_t)(entries[i] >> 8) << i % 4 * 8;
        /* Printed as bits, since %a would use the decimal point of the caller's locale. */
        mr_buffer_printf(defines, "%#x,", mr_f32_bits(format->table[i]));
    }
    mr_buffer_append_string(defines, " TABLE_PLANES=");
    for (int i = 0; i < 8; i++) mr_buffer_printf(defines, "%#x,", planes[i]);
    mr_buffer_append_byte(defines, ' ');
}

static void define_codebook(mr_buffer *defines, const mr_matrix_format *format)
{
    bool has_one = format->code == MR_CODE_IQ3;
    mr_buffer_printf(defines, "HAS_CODEBOOK=%d CODEBOOK=%s", has_one, has_one ? "" : "0");
    for (size_t i = 0; has_one && i < MR_COUNT(mr_iq3_codebook); i++)
        mr_buffer_printf(defines, "%#x,", mr_iq3_codebook[i]);
    mr_buffer_append_byte(defines, ' ');
}

void mr_matrix_define(mr_buffer *defines, const mr_matrix_format *format)
{
    /* Once a kernel has joined its planes, a code has one of these forms. */
    static const char *const CODES[] = {
        [MR_CODE_BF16] = "PLAIN",     [MR_CODE_F16] = "PLAIN",   [MR_CODE_E4M3] = "CODE_E4M3",
        [MR_CODE_E5M2] = "CODE_E5M2", [MR_CODE_INT8] = "INT8",   [MR_CODE_UINT8] = "UINT8",
        [MR_CODE_UINT6] = "UINT6",    [MR_CODE_UINT5] = "UINT6", [MR_CODE_UINT4] = "UINT4",
        [MR_CODE_UINT3] = "UINT4",    [MR_CODE_UINT2] = "UINT4", [MR_CODE_E2M1] = "E2M1",
        [MR_CODE_TABLE4] = "TABLE4",  [MR_CODE_IQ3] = "TABLE4",
    };
    mr_buffer_printf(defines, "ACTIVATION=%s ROWS=%d COLUMNS=%d CODE=%s PITCH=%d ROW_FACTORS=%d ",
                     mr_type_define(format->activation_type), format->rows, format->columns,
                     CODES[format->code], format->pitch, format->row_factors);
    mr_buffer_printf(defines, "GROUP=%d SCALE_TYPE=%s SCALE_PITCH=%d ZEROS=%d OFFSETS=%d ZERO=%d ",
                     format->group, mr_type_define(format->scale_type), format->scale_pitch,
                     format->zeros, format->offsets, format->zero);
    mr_buffer_printf(defines, "SCALE_ROWS=%d BITS=%d HIGH_BITS=%d SUPER_GROUP=%d GROUP_BYTES=%d ",
                     format->scale_rows, format->bits, format->high_bits, format->super_group,
                     MR_MAX(format->group_bytes, 1));
    mr_buffer_printf(defines, "GROUPS_AT=%d SUPER_GROUPS_AT=%d RECORD_BYTES=%d ", format->groups_at,
                     format->super_groups_at, format->record_bytes);
    define_table(defines, format);
    define_codebook(defines, format);
}
