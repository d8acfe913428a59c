/* The input is what a client sends, or a JSON object that is posted to its own "path". It goes over
 * a private socket to the server, which runs on this thread in front of a real engine. No input may
 * get a 500, and a whole request must get an answer. */
#include <signal.h>
#include <sys/socket.h>
#include <sys/un.h>
#include <unistd.h>

#include "fuzz.h"
#include "server/http/connection.h"
#include "server/page.h"
#include "server/routes.h"
#include "server/state.h"

static api_server server;
static struct event_base *loop;
static struct sockaddr_un address = {AF_UNIX};
static socklen_t address_size = sizeof address;

/* In place of the embedded page, the workers' threads and the log. */
const api_page_file api_page_files[] = {{"index.html", "page"}, {"page.js", ""}, {0}};

mr_status run_at_once(mr_work_queue *queue, mr_work_function *run, const void *payload, size_t size,
                      size_t bytes, mr_error *err)
{
    (void)queue, (void)size, (void)bytes;
    return run((void *)payload, 0, err);
}

void http_log_exchange(http_connection *conn, int status)
{
    (void)conn;
    require(status != 500);
}

static void start_server(void)
{
    static const char *const NAMES[] = {"model"}, *const ORIGINS[] = {"http://page"};
    mr_engine_options options = {sizeof options, "cpu", .threads = 1, .random_weights = true};
    mr_engine_stats stats = {sizeof stats};
    mr_engine *engine;
    require(mr_engine_create(&engine, fuzz_model(), &options, NULL) == MR_OK);
    require(mr_engine_read_stats(&stats, engine, NULL) == MR_OK);
    server = (api_server){
        .options = {.names = NAMES, .n_names = 1, .origins = ORIGINS, .n_origins = 1},
        .model = fuzz_model(),
        .engine = engine,
        .has_tokenizer = true,
        .listener = {.host = "localhost", .is_loopback = true},
        .context = stats.context,
        .vocabulary = stats.vocabulary,
    };

    /* Bound to no name, a socket gets a fresh one. */
    int listener = socket(AF_UNIX, SOCK_STREAM | SOCK_NONBLOCK, 0);
    require(bind(listener, (struct sockaddr *)&address, sizeof address.sun_family) == 0);
    require(getsockname(listener, (struct sockaddr *)&address, &address_size) == 0);
    http_options http = {.max_body = 1 << 16,
                         .client_timeout = 60,
                         .on_head = api_route_head,
                         .on_body = api_route_body,
                         .user = &server,
                         .write_error = api_route_error};
    signal(SIGPIPE, SIG_IGN);
    loop = event_base_new();
    require(http_wakeup_queue_init(&server.wakeups, loop, NULL) == MR_OK);
    require(http_server_create(&server.http, loop, listener, &http, NULL) == MR_OK);
}

static bool is_busy(void)
{
    const http_connection *client = LIST_FIRST(&server.http->connections);
    return client && (client->phase == HTTP_HANDLING || evtimer_pending(client->io_timer, NULL));
}

/* Runs the server until it waits for the client, and gives the number of bytes that it sent. */
static size_t exchange(const mr_buffer *request)
{
    int client = socket(AF_UNIX, SOCK_STREAM | SOCK_NONBLOCK, 0);
    require(connect(client, (struct sockaddr *)&address, address_size) == 0);
    require(write(client, request->data, request->length) == (ssize_t)request->length);
    size_t received = 0;
    char piece[1 << 16];
    for (bool more = true; more;) {
        event_base_loop(loop, is_busy() ? EVLOOP_ONCE : EVLOOP_NONBLOCK);
        more = is_busy();
        for (ssize_t got; (got = read(client, piece, sizeof piece)) > 0; more = true)
            received += got;
    }
    close(client);
    while (server.http->n_connections) event_base_loop(loop, EVLOOP_ONCE);
    return received;
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
    if (!loop) start_server();
    json_t *body = parse_object(data, size);
    const char *path = json_string_value(json_object_get(body, "path"));
    bool posted = path && !strpbrk(path, "\r\n");
    mr_buffer request = {0};
    if (posted)
        mr_buffer_printf(&request, "POST %s HTTP/1.1\r\nContent-Length: %zu\r\n\r\n", path, size);
    mr_buffer_append(&request, data, size);
    require(exchange(&request) > 0 || !posted);
    mr_buffer_release(&request);
    json_decref(body);
    return 0;
}
