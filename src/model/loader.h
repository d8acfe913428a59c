/* Reads named vectors and matrices, or makes random ones, and keeps account of them. */
#pragma once

#include "base/error.h"
#include "model/weights.h"

/* Names are made of our own parts, so they are never cut. */
typedef struct mr_name {
    char text[160];
} mr_name;

mr_name mr_make_name(const char *format, ...) __attribute__((format(printf, 1, 2)));

typedef struct mr_loader {
    const mr_architecture *architecture;
    const mr_weights_request *request;
    const mr_tensor_table *tensors; /* NULL for random weights */
    mr_arena *arena;
    const char *prefix, *head; /* of every name but the head's; and the head's */
    float norm_offset;         /* what is added to a norm's stored weights */
    bool *used;                /* for each tensor */
    size_t n_made_up;          /* values of vectors, for random weights */
    mr_model_weights *weights;
    mr_error *err;
} mr_loader;

/* Finds out how the checkpoint spells its names. */
mr_status mr_loader_start(mr_loader *load, mr_model_weights *weights,
                          const mr_architecture *architecture, const mr_weights_request *request,
                          mr_error *err);

/* Refuses a parameter that nothing has claimed. */
mr_status mr_loader_finish(const mr_loader *load);

/* Whether any tensor's name starts so; and the same, noting that those tensors have a use. */
bool mr_loader_has(const mr_loader *load, mr_name opening);
void mr_loader_claim(mr_loader *load, mr_name opening);

/* Reads [rows][columns] floats. Random ones, where there is no checkpoint, lie around `centre`. */
mr_status mr_read_floats(float *values, mr_loader *load, mr_name full, int32_t rows,
                         int32_t columns, float centre);
/* The same, into new memory. */
mr_status mr_load_floats(float **out, mr_loader *load, mr_name full, int32_t rows, int32_t columns,
                         float centre);
mr_status mr_load_norm(const float **out, mr_loader *load, mr_name parent, const char *module,
                       int32_t count);

/* Reads a matrix as it is stored. It is still to be finished. */
mr_status mr_read_matrix(mr_weight *weight, mr_loader *load, mr_name module, mr_weight_role role,
                         int32_t rows, int32_t columns);
/* Quantises a layer's matrix if that was asked for, and counts it. */
mr_status mr_finish_matrix(mr_weight *weight, mr_loader *load, mr_weight_role role);
/* Does both. */
mr_status mr_load_matrix(mr_weight *weight, mr_loader *load, mr_name module, mr_weight_role role,
                         int32_t rows, int32_t columns);

/* A random matrix's values come from its name. */
mr_status mr_rename_matrix(mr_weight *weight, mr_loader *load, mr_name name);

/* Reads a layer's experts and their router, in whichever way they are stored. */
mr_status mr_load_moe(mr_ffn_weights *out, mr_loader *load, mr_name path, const mr_layer *layer);
