/* The "post_processor", which for a single text comes down to the ids that go around it. */
#pragma once

#include "text/tokenizer/bpe.h"

/* It starts zeroed, and is released even after a failure. */
typedef struct mr_post_processor {
    mr_id_list before, after;
} mr_post_processor;

mr_status mr_post_processor_load(mr_post_processor *post, const json_t *settings, mr_error *err);
void mr_post_processor_release(mr_post_processor *post);
