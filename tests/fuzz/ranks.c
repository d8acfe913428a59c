/* The input is a JSON object that changes a rank's setup and a machine's greeting, both of which
 * start as valid ones. It is also read as each of them whole. */
#include "fuzz.h"
#include "model/handle.h"
#include "model/options.h"
#include "parallel/cluster/hello.h"
#include "parallel/ranks/setup.h"

static json_t *hello;
static mr_buffer valid_setup;

static void make_valid_ones(void)
{
    mr_setup setup = {.n_sharing = 1,
                      .parent = 1,
                      .links = {.n_ranks = 2},
                      .model = {"/model", fuzz_model()->config, .files = ""}};
    const mr_engine_options given = {.size = sizeof given,
                                     .device = "cpu",
                                     .tensor_parallel_size = 2,
                                     .n_nodes = 2,
                                     .node_rank = 1};
    require(mr_read_engine_options(&setup.options, &given, NULL) == MR_OK);
    require(mr_setup_write(&valid_setup, &setup, NULL) == MR_OK);
    require(mr_hello_create(&hello, fuzz_model(), &setup.options, false, NULL) == MR_OK);
}

static bool read_setup(const char *text, size_t length)
{
    mr_setup setup;
    mr_error err;
    bool read = succeeded(mr_setup_read(&setup, text, length, &err), &err);
    if (read)
        require(setup.index < mr_count_ranks(&setup.options) && setup.links.rank >= 0 &&
                setup.links.rank < setup.links.n_ranks && setup.links.n_ranks <= MR_MAX_RANKS &&
                json_is_object(setup.model.config) && setup.options.device);
    json_decref(setup.document);
    return read;
}

static bool read_hello(const char *text, size_t length)
{
    int32_t node;
    mr_error err;
    bool read = succeeded(mr_hello_check(&node, hello, text, length, &err), &err);
    require(!read || node == 1);
    return read;
}

/* Releases `valid`. */
static void print_changed(mr_buffer *text, json_t *valid, json_t *changes)
{
    json_object_update_recursive(valid, changes);
    char *printed = mr_json_print(valid, JSON_COMPACT);
    require(printed);
    mr_buffer_truncate(text, 0);
    mr_buffer_append_string(text, printed);
    mr_free(printed);
    json_decref(valid);
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
    if (!hello) make_valid_ones();
    read_setup((const char *)data, size);
    read_hello((const char *)data, size);
    json_t *changes = parse_object(data, size);
    if (!changes) return 0;

    mr_buffer text = {0};
    print_changed(&text, json_deep_copy(hello), changes);
    require(read_hello(text.data, text.length) || json_object_size(changes));
    size_t length = strlen(valid_setup.data);
    print_changed(&text, json_loads(valid_setup.data, 0, NULL), changes);
    mr_buffer_append(&text, valid_setup.data + length, valid_setup.length - length);
    require(read_setup(text.data, text.length) || json_object_size(changes));
    mr_buffer_release(&text);
    json_decref(changes);
    return 0;
}
