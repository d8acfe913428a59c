/* A dialect is one library's format for quantised checkpoints, such as GPTQ, AWQ or
 * compressed-tensors. The config's quant_method picks the dialect. Each module's own tensors then
 * decide whether and how it is quantised. The config's lists of modules decide only when there are
 * no tensors, as for random weights. */
#pragma once

#include "checkpoint/dialects/module.h"

typedef struct mr_dialect_reader {
    const char *name;
    /* Refuses the variants that we do not run, and malformed settings. May be NULL. */
    mr_status (*check)(const json_t *settings, mr_error *err);
    /* Adds an index to the checked settings, which are the dialect's own copy. May be NULL. */
    mr_status (*prepare)(json_t *settings, mr_error *err);
    /* Infers a module's format from the checked settings alone. `storage` starts as unquantised. */
    void (*imply)(mr_storage *storage, const mr_module *module);
    /* Reads a quantised module. */
    mr_status (*read)(mr_module *module);
    /* Suffixes of tensors to ignore beside an unquantised weight, up to a NULL. May be NULL. */
    const char *const *unused;
    /* If the checked settings ask for an activation quantisation that we do not implement, names
     * it; otherwise gives NULL. Those activations stay in 16 bits. May be NULL. */
    const char *(*unsupported_activations)(const json_t *settings);
} mr_dialect_reader;

extern const mr_dialect_reader mr_auto_round_reader, mr_awq_reader, mr_bitsandbytes_reader,
    mr_compressed_tensors_reader, mr_fbgemm_reader, mr_fp8_reader, mr_gptq_reader, mr_mlx_reader,
    mr_modelopt_reader, mr_mxfp4_reader;

/* ---- Formats that several dialects store alike ---------------------------------------------- */

/* `.weight` as E4M3 or E5M2, without its scales. */
mr_status mr_read_fp8_elements(mr_module *module);

/* The same where there is no config, which is right only for E5M2 cast without any scale. */
mr_status mr_read_bare_fp8(mr_module *module);

/* NVFP4: packed E2M1 in `suffix`, E4M3 group scales in `.weight_scale`, and a per-tensor scale in
 * `global`. */
mr_status mr_read_nvfp4(mr_module *module, const char *suffix, const char *global,
                        mr_scale_use use);
mr_storage mr_nvfp4_storage(mr_input_scheme input);

/* MXFP4: packed E2M1, with an E8M0 scale for each group of 32. */
mr_status mr_read_mxfp4(mr_module *module, const char *elements, const char *scales);
mr_storage mr_mxfp4_storage(void);

/* `.qweight`, `.qzeros`, `.scales` and `.g_idx`. AWQ and GPTQ store them input-major, [K, N], which
 * is the transpose of our layout. */
typedef struct mr_input_major {
    int bits;
    int32_t group;     /* group size along K; -1 for per-channel */
    bool interleaved;  /* AWQ: words run along the outputs, in the order 0 2 4 6 1 3 5 7 */
    bool zeros_less_1; /* GPTQ v1 stores each zero point minus 1 */
    bool symmetric;    /* every zero point is the middle code */
} mr_input_major;

mr_status mr_read_input_major(mr_module *module, const mr_input_major *layout);
mr_storage mr_input_major_storage(const mr_module *module, const mr_input_major *layout);

/* Whether a weight that has been read shows `zeros_less_1` to be wrong. A symmetric scheme's zero
 * point is known, so an off-by-one gives that away. */
bool mr_input_major_is_mislabelled(const mr_weight *weight, const mr_input_major *layout);
