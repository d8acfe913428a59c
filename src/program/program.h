/* A program is a whole model as data: passes of operators over declared values, and the layout of
 * the cache. model/ builds it, and runner/ runs it on a device. */
#pragma once

#include "program/op.h"

#define MR_MAX_VALUES 24
#define MR_MAX_CACHE_GROUPS 4

/* The cache has a pool of pages for each group, and one pool whose pages are recurrent states. */
#define MR_STATE_POOL MR_MAX_CACHE_GROUPS
#define MR_MAX_POOLS (MR_STATE_POOL + 1)

/* What a value has a row for. */
typedef enum mr_extent { MR_TOKEN_ROWS, MR_LOGIT_ROWS } mr_extent;

/* A buffer of activations. Every layer reuses the same few, so there is no liveness analysis. */
typedef struct mr_value {
    const char *name;
    mr_extent rows;
    size_t row_bytes; /* of its widest view */
} mr_value;

typedef enum mr_pass_id {
    MR_PASS_BODY, /* the embedding and the layers */
    MR_PASS_HEAD, /* the LM head, which a step that wants no logits leaves out */
    /* The others are a drafter's, and any of them may be empty. */
    MR_PASS_DRAFT_CONTEXT, /* after those two, on the same batch: fills the drafter's KV cache */
    MR_PASS_DRAFT_STORE,   /* on that batch too, in a round after sampling: see mr_shift_op */
    MR_PASS_DRAFT_START,   /* once before a round's first draft, on the same batch as that */
    MR_PASS_DRAFT,         /* makes the next draft of each sequence, or all of them at once */
    MR_N_PASSES,
} mr_pass_id;

/* Operators `first` to `end - 1` of the program. A drafter's passes may overlap each other. */
typedef struct mr_pass {
    int32_t first, end;
    int32_t output; /* the value that holds its result; the head's and the draft's are f32 logits */
} mr_pass;

/* The attention layers that keep the same tokens for the same time, and so share page tables. */
typedef struct mr_cache_group {
    size_t page_bytes; /* 0 in a pipeline stage that has none of them */
    int32_t window;    /* 0 keeps every token */
} mr_cache_group;

/* A drafter that is part of the program, and the batch that its MR_PASS_DRAFT takes. A sequence has
 * computed n positions, and its *anchor* is the token at position n.
 *
 *   autoregressive   Runs once for each draft. Pass j has one token a sequence, at position n + j:
 *                    the anchor, or the draft before. Every token has a row of logits.
 *   block            Runs once, with the anchor and then mask tokens, from position n on. For k
 *                    drafts, tokens 1 to k have rows of logits. */
typedef struct mr_program_drafter {
    const char *name;     /* such as "MTP"; NULL if the program has no drafter */
    int32_t block_tokens; /* at most 1 + MR_MAX_DRAFTS; 0 if it is autoregressive */
    int32_t mask_token;
    bool holds_position; /* every autoregressive pass is at position n */
    uint64_t parameters, stored_bytes;
} mr_program_drafter;

/* Which part of a model a program is. */
typedef struct mr_place {
    int32_t rank, n_ranks; /* in its stage, for tensor parallelism */
    int32_t stage, n_stages;
    int32_t first_layer, end_layer; /* of the stage; the last one also has the head and drafter */
    bool whole_experts;             /* as mr_engine_options.expert_parallel */
    bool alone;                     /* as mr_engine_options.one_rank */
} mr_place;

static inline bool mr_is_last_stage(const mr_place *place)
{
    return place->stage + 1 >= place->n_stages;
}

/* One rank samples, and tells the others of its stage. */
static inline bool mr_is_sampler(const mr_place *place)
{
    return place->rank == 0 && mr_is_last_stage(place);
}

/* How far the whole model can be divided. */
typedef struct mr_cut_limits {
    int32_t most_ranks; /* in a stage */
    int32_t n_layers;
    int32_t last_layers; /* the fewest in the last stage, as layers that share KV stay together */
} mr_cut_limits;

/* Refuses parallel sizes beyond the limits, and says which would do. */
mr_status mr_check_cut(const mr_cut_limits *limits, int32_t n_ranks, int32_t n_stages,
                       mr_error *err);

/* Matrices of one shape and format, such as a layer's experts. */
typedef struct mr_weight_array {
    const mr_weight *weights;
    int32_t count;
} mr_weight_array;

typedef struct mr_program {
    mr_place place;
    mr_cut_limits cut_limits;
    const mr_op *ops;
    int32_t n_ops;
    mr_pass passes[MR_N_PASSES];
    /* The operators' matrices, each once. Two passes may share some, such as a tied head. */
    mr_weight_array *arrays;
    int32_t n_arrays;
    mr_value values[MR_MAX_VALUES];
    int32_t n_values, vocabulary;

    mr_float_type activation_type, cache_type;
    int32_t block_size, n_groups;
    mr_cache_group groups[MR_MAX_CACHE_GROUPS];
    size_t state_bytes; /* a sequence's recurrent state, over all layers; 0 if it has none */

    int32_t max_drafts; /* of a sequence in a round, whoever makes them; 0 if there are no rounds */
    mr_program_drafter drafter;

    /* The checkpoint's weights, norms and biases included, but not a drafter's. A tied head counts
     * once. */
    uint64_t parameters, stored_bytes;
    uint64_t idle_bytes; /* that decoding one token leaves unread: tables, and unchosen experts */
    bool tied_head;
    mr_arena arena; /* what the operators point to */
} mr_program;

/* The most tokens that a round has over all its sequences. A larger step is compute-bound. */
#define MR_MAX_ROUND_TOKENS 256

void mr_program_free(mr_program *program);

/* Whether any of the operators has this array of matrices. */
bool mr_weights_are_used(const mr_weight *weights, const mr_op *ops, int32_t n_ops);

/* Sets `arrays` from the operators. */
mr_status mr_program_list_weights(mr_program *program, mr_error *err);

/* Visits each of them. */
typedef void mr_weight_visitor(void *user, const mr_weight *weights, int32_t count);
void mr_program_weights(const mr_program *program, mr_weight_visitor *visit, void *user);

/* The bytes of all those matrices, as they are stored. */
size_t mr_program_matrix_bytes(const mr_program *program);

/* The bytes of the tables that stay in host memory. They are no part of `stored_bytes`. Less than
 * is stored is held only if they are random. */
typedef struct mr_host_bytes {
    uint64_t stored, held;
} mr_host_bytes;

mr_host_bytes mr_program_host_bytes(const mr_program *program);
