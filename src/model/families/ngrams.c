/* Reads the sizes of a layer's n-gram embeddings. */
#include "model/families/reader.h"

#define LAYERS_KEY "ple_layer_ids"

enum { MAX_TABLES = 8, MAX_HEADS_PER_NGRAM = 32, MAX_BASE_ROWS = 1 << 30 };

/* The tables in the layers before this one. The list counts layers from 1. */
static int32_t count_earlier_tables(const mr_layer_reader *read)
{
    const json_t *list = mr_config_get(read->config, LAYERS_KEY);
    for (size_t i = 0; i < json_array_size(list); i++) {
        json_int_t id = json_integer_value(json_array_get(list, i));
        if (id < 1 || id > read->architecture->n_layers)
            mr_config_reject(read->config, LAYERS_KEY, "a list of layers, counted from 1");
    }
    if (json_array_size(list) > MAX_TABLES) {
        mr_config_refuse(read->config, LAYERS_KEY, "it may list at most 8 layers");
        return 0;
    }
    int32_t count = 0;
    for (int32_t id = 1; id <= read->index; id++)
        count += mr_config_lists(read->config, LAYERS_KEY, id, false);
    return count;
}

/* The first that the text model's own config names, which need not be the chat's. */
static int32_t read_end_token(const mr_layer_reader *read)
{
    const char *key = "eos_token_id";
    const json_t *value = mr_config_get(read->config, key);
    if (json_is_array(value)) value = json_array_get(value, 0);
    json_int_t id = json_is_integer(value) ? json_integer_value(value) : -1;
    if (id >= 0 && id < read->architecture->vocabulary) return (int32_t)id;
    mr_config_reject(read->config, key, "a token, at which n-grams end");
    return 0;
}

mr_ngram_shape mr_read_ngrams(const mr_layer_reader *read)
{
    mr_config config = read->config;
    int32_t earlier = count_earlier_tables(read);
    if (!mr_config_lists(config, LAYERS_KEY, read->index + 1, false)) return (mr_ngram_shape){0};
    mr_ngram_shape shape = {
        .ngram_size = mr_config_integer(config, "ngram_size", 3, 2, MR_MAX_NGRAM),
        .heads_per_ngram = mr_config_integer(config, "heads_per_ngram", 8, 1, MAX_HEADS_PER_NGRAM),
        .width =
            mr_config_integer(config, "ple_embed_dim", read->architecture->width, 1, MR_MAX_WIDTH),
        .taps = mr_config_integer(config, "ple_conv_kernel_size", 4, 2, MR_MAX_TAPS),
        .end_token = read_end_token(read),
        .number = earlier,
        .base_rows = mr_config_integer(config, "ngram_vocab_size_base", 20000000, 1, MAX_BASE_ROWS),
        .row_unit =
            mr_config_integer(config, "make_ngram_vocab_size_divisible_by", 128, 1, MAX_BASE_ROWS),
        .seed = mr_config_integer(config, "seed", 1234, 0, INT32_MAX),
    };
    if (shape.width % mr_ngram_heads(&shape) != 0)
        mr_config_reject(config, "ple_embed_dim",
                         "a multiple of heads_per_ngram * (ngram_size - 1)");
    return shape;
}
