/* The input is a step, and also the samples, that an engine sends to a rank. Each byte is a 32-bit
 * word, XORed with '0' so that a seed can spell small numbers as digits; from 0x80 on it is shifted
 * to the word's top. */
#include "parallel/wire.h"

#include "fuzz.h"
#include "runner/packer.h"

enum { SEQUENCES = 4, ROWS = 16, VOCABULARY = 40, PAGES = 10 };
static const mr_limits LIMITS = {.tokens = 16, SEQUENCES, ROWS, .context = 24};

static const mr_program PROGRAM = {.vocabulary = VOCABULARY,
                                   .block_size = 4,
                                   .n_groups = 2,
                                   .groups = {{16, 0}, {16, 5}},
                                   .state_bytes = 16,
                                   .max_drafts = 3,
                                   .drafter.name = "MTP"};

/* Whatever the runner's checks then pass lies in the pages that exist. */
static void read_step(const mr_buffer *message)
{
    mr_step_sequence sequences[SEQUENCES];
    mr_wire_step step;
    mr_error err;
    if (!succeeded(mr_wire_read_step(&step, sequences, message, &PROGRAM, &LIMITS, &err), &err))
        return;
    mr_buffer again = {0};
    mr_wire_write_step(&again, &PROGRAM, step);
    require(again.length == message->length);
    mr_buffer_release(&again);

    mr_packer packer;
    mr_cache_memory pools[MR_MAX_POOLS] = {0};
    for (int p = 0; p < MR_MAX_POOLS; p++) pools[p].n_usable = PAGES;
    require(mr_packer_init(&packer, &PROGRAM, &LIMITS, true, &err) == MR_OK);
    if (succeeded(mr_packer_pack(&packer, sequences, step.n_sequences, step.n_drafts, pools, &err),
                  &err)) {
        mr_batch batch = mr_step_batch(packer.step, packer.step);
        for (int32_t i = 0; i < packer.step->n_pages; i++)
            require(batch.pages[i] >= 0 && batch.pages[i] < PAGES);
    }
    mr_packer_release(&packer);
}

/* Writing them again reads every array. */
static void read_samples(const mr_buffer *message)
{
    mr_sample samples[ROWS];
    int32_t count;
    mr_error err;
    if (!succeeded(mr_wire_read_samples(&count, samples, message, VOCABULARY, &LIMITS, &err), &err))
        return;
    mr_buffer again = {0};
    mr_wire_write_samples(&again, samples, count, VOCABULARY);
    require(again.length <= message->length);
    mr_buffer_release(&again);
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
    uint32_t *words = mr_alloc(size, sizeof *words); /* with no room to spare */
    for (size_t i = 0; i < size; i++)
        words[i] = data[i] < 0x80 ? data[i] ^ '0' : (uint32_t)data[i] << 25 | 0x1FFFFFF;
    const mr_buffer message = {(char *)words, .length = size * sizeof *words};
    read_step(&message);
    read_samples(&message);
    mr_free(words);
    return 0;
}
