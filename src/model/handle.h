/* The inside of an mr_model, for the files of this folder and for engine/describe.c. */
#pragma once

#include <pthread.h>
#include <stdatomic.h>

#include "checkpoint/dialect.h"
#include "model/drafters/drafter.h"
#include "model/generation.h"
#include "model/model.h"
#include "text/constraint/masks/cache.h"

/* The tokenizer and the chat template, parsed on a thread of their own while the weights load. */
typedef struct mr_model_text {
    const char *folder;
    const mr_gguf *gguf;       /* if not NULL, `folder` is its path */
    char *template_source;     /* or NULL for the folder's */
    mr_generation *generation; /* gains the tokenizer's end token */
    pthread_t thread;
    struct mr_model_text *next; /* in the list of those whose threads have not been joined */
    atomic_bool ready;          /* what follows may be read */
    bool lacks_tokenizer, lacks_template; /* the folder has none, usable or not */
    mr_tokenizer *tokenizer;
    mr_chat_template *chat_template;
    mr_error tokenizer_fault, template_fault; /* why one is NULL */
} mr_model_text;

mr_status mr_model_text_start(mr_model_text *text, const char *folder, const mr_gguf *gguf,
                              const char *template_source, mr_generation *generation,
                              mr_error *err);
void mr_model_text_release(mr_model_text *text); /* also of a zeroed one */

struct mr_model {
    char *folder; /* or the path of its GGUF file; NULL if it was made from a config */
    mr_gguf *gguf;
    bool from_hub;
    json_t *config; /* NULL if it could not be read */
    mr_model_text text;
    mr_constraint_cache constraints;

    /* Why the model cannot run. What follows is complete only while the status is MR_OK. */
    mr_error load_error;
    mr_drafter drafter; /* if it has a kind, the model is only that, and the next two are empty */
    mr_architecture architecture;
    mr_generation generation;
    mr_dialect *dialect;
    mr_checkpoint *checkpoint; /* NULL if opened without weights */
    mr_arena arena;
};

mr_status mr_model_open_checkpoint(mr_checkpoint **out, const mr_model *model, mr_error *err);

/* Fails, with the reason, for a model that cannot be an engine's target. */
mr_status mr_model_check_runs(const mr_model *model, mr_error *err);
