#include "checkpoint/hub/http.h"

#include <curl/curl.h>
#include <inttypes.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "base/error.h"
#include "base/memory.h"

enum { MAX_REDIRECTS = 10, MAX_TRIES = 3, CONNECT_SECONDS = 15, SILENCE_SECONDS = 60 };
enum { LONGEST_WAIT_SECONDS = 300 }; /* the window of the hub's rate limits */

struct mr_http {
    CURL *curl;
    char *endpoint;                   /* without a trailing slash */
    struct curl_slist *authorization; /* or NULL */
    bool patient;
    char problem[CURL_ERROR_SIZE];
};

/* One request, as libcurl's callbacks see it. */
typedef struct exchange {
    CURL *curl;
    const mr_http_request *request;
    mr_http_reply *reply;
    bool linked;     /* X-Linked-ETag was seen, and overrides the ETag of the CDN behind it */
    uint64_t offset; /* of the body's next byte */
    mr_status sink_status;
    mr_error *err;
} exchange;

/* ---- Callbacks ------------------------------------------------------------------------------- */

/* The value, if the line is this header. */
static const char *value_of(const char *line, const char *header)
{
    size_t length = strlen(header);
    if (strncasecmp(line, header, length) != 0 || line[length] != ':') return NULL;
    return line + length + 1 + strspn(line + length + 1, " \t");
}

static void copy_word(char *to, size_t size, const char *value)
{
    if (strncmp(value, "W/", 2) == 0) value += 2;
    if (*value == '"') value++;
    snprintf(to, size, "%.*s", (int)strcspn(value, "\" \t\r\n"), value);
}

static size_t on_header(char *data, size_t one, size_t size, void *context)
{
    exchange *talk = context;
    mr_http_reply *reply = talk->reply;
    char line[512];
    const char *value;
    snprintf(line, sizeof line, "%.*s", (int)(one * size), data);

    if ((value = value_of(line, "X-Repo-Commit")))
        copy_word(reply->commit, sizeof reply->commit, value);
    if ((value = value_of(line, "X-Error-Code")))
        copy_word(reply->error_code, sizeof reply->error_code, value);
    if ((value = value_of(line, "X-Linked-Size"))) reply->size = strtoll(value, NULL, 10);
    if ((value = value_of(line, "X-Linked-ETag"))) talk->linked = true;
    if (value || (!talk->linked && (value = value_of(line, "ETag"))))
        copy_word(reply->etag, sizeof reply->etag, value);
    if ((value = value_of(line, "Retry-After"))) reply->retry_seconds = strtol(value, NULL, 10);
    if ((value = value_of(line, "RateLimit")) && (value = strstr(value, ";r=0;t=")))
        reply->retry_seconds = strtol(value + strlen(";r=0;t="), NULL, 10);
    if ((value = value_of(line, "Content-Range")))
        talk->offset = strtoull(value + strcspn(value, "0123456789"), NULL, 10);
    return one * size;
}

static size_t on_body(char *data, size_t one, size_t size, void *context)
{
    exchange *talk = context;
    long status = 0;
    curl_easy_getinfo(talk->curl, CURLINFO_RESPONSE_CODE, &status);
    if (status != 200 && status != 206) return one * size; /* a page about an error or a redirect */
    talk->sink_status =
        talk->request->sink(talk->request->context, talk->offset, data, one * size, talk->err);
    talk->offset += one * size;
    return talk->sink_status == MR_OK ? one * size : 0;
}

/* ---- Requests -------------------------------------------------------------------------------- */

static bool is_web_address(const char *url)
{
    return strncasecmp(url, "https://", 8) == 0 || strncasecmp(url, "http://", 7) == 0;
}

/* Whether the scheme, host and port are the endpoint's. */
static bool is_own_origin(const mr_http *http, const char *url)
{
    const char *host = strstr(http->endpoint, "://") + 3;
    size_t length = host - http->endpoint + strcspn(host, "/");
    return strncasecmp(url, http->endpoint, length) == 0 && url[length] == '/';
}

/* One round trip. We follow redirects ourselves, to decide who sees the token. */
static mr_status perform(mr_http *http, exchange *talk, const char *url)
{
    char range[32];
    CURL *curl = http->curl;
    snprintf(range, sizeof range, "%" PRIu64 "-", talk->request->from);
    curl_easy_setopt(curl, CURLOPT_URL, url);
    curl_easy_setopt(curl, talk->request->sink ? CURLOPT_HTTPGET : CURLOPT_NOBODY, 1L);
    curl_easy_setopt(curl, CURLOPT_RANGE, talk->request->from ? range : NULL);
    curl_easy_setopt(curl, CURLOPT_HTTPHEADER,
                     is_own_origin(http, url) ? http->authorization : NULL);
    curl_easy_setopt(curl, CURLOPT_HEADERDATA, talk);
    curl_easy_setopt(curl, CURLOPT_WRITEDATA, talk);

    talk->offset = 0;
    CURLcode code = curl_easy_perform(curl);
    curl_easy_getinfo(curl, CURLINFO_RESPONSE_CODE, &talk->reply->status);
    MR_TRY(talk->sink_status);
    if (code == CURLE_OK) return MR_OK;
    return mr_fail(talk->err, MR_ERR_IO, "the connection to %s failed (%s)", http->endpoint,
                   *http->problem ? http->problem : curl_easy_strerror(code));
}

/* Gives the address to go on to, for mr_free(), or NULL at the end of the way. */
static mr_status find_next(char **url, exchange *talk)
{
    mr_http_reply *reply = talk->reply;
    const char *location = NULL;
    curl_off_t length = -1;
    curl_easy_getinfo(talk->curl, CURLINFO_REDIRECT_URL, &location);
    curl_easy_getinfo(talk->curl, CURLINFO_CONTENT_LENGTH_DOWNLOAD_T, &length);
    *url = NULL;
    if (!location) {
        if (reply->size < 0) reply->size = length;
        return MR_OK;
    }
    if (!talk->request->sink && talk->linked && reply->size >= 0) {
        reply->status = 200; /* no need to ask the CDN too */
        return MR_OK;
    }
    if (!is_web_address(location))
        return mr_fail(talk->err, MR_ERR_IO, "the hub redirects to %s, which is not HTTP",
                       location);
    *url = mr_copy_string(location);
    return *url ? MR_OK : mr_fail_memory(talk->err);
}

static mr_status follow(mr_http_reply *reply, mr_http *http, const mr_http_request *request,
                        mr_error *err)
{
    *reply = (mr_http_reply){.size = -1};
    exchange talk = {.curl = http->curl, .request = request, .reply = reply, .err = err};
    char *url = mr_format("%s/%s", http->endpoint, request->path);
    if (!url) return mr_fail_memory(err);
    for (int hop = 0; hop <= MAX_REDIRECTS; hop++) {
        mr_status status = perform(http, &talk, url);
        mr_free(url);
        MR_TRY(status);
        MR_TRY(find_next(&url, &talk));
        if (!url) return MR_OK;
    }
    mr_free(url);
    return mr_fail(err, MR_ERR_IO, "%s redirects without end", http->endpoint);
}

mr_status mr_http_get(mr_http_reply *reply, mr_http *http, const mr_http_request *request,
                      mr_error *err)
{
    for (int tries = 1;; tries++) {
        MR_TRY(follow(reply, http, request, err));
        bool passing = reply->status == 429 || (reply->status >= 500 && reply->status != 501);
        if (!passing || !http->patient || tries == MAX_TRIES ||
            reply->retry_seconds > LONGEST_WAIT_SECONDS)
            return MR_OK;
        if (reply->retry_seconds > 0) sleep(reply->retry_seconds);
        usleep(tries * 400000);
    }
}

void mr_http_escape(mr_buffer *path, const char *text, bool slashes)
{
    for (const unsigned char *at = (const unsigned char *)text; *at; at++) {
        bool letter = (*at | 0x20) >= 'a' && (*at | 0x20) <= 'z';
        if (letter || strchr("0123456789-._~", *at) || (*at == '/' && !slashes))
            mr_buffer_append_byte(path, (char)*at);
        else
            mr_buffer_printf(path, "%%%02X", *at);
    }
}

/* ---- The connection -------------------------------------------------------------------------- */

static void configure(mr_http *http)
{
    CURL *curl = http->curl;
    const char *bundle = mr_hub_setting("SSL_CERT_FILE");
    if (!bundle) bundle = mr_hub_setting("CURL_CA_BUNDLE");
    if (!bundle) bundle = mr_hub_setting("REQUESTS_CA_BUNDLE");
    if (bundle) curl_easy_setopt(curl, CURLOPT_CAINFO, bundle);
    const char *patience = mr_hub_setting("HF_HUB_DOWNLOAD_TIMEOUT");
    long seconds = patience ? strtol(patience, NULL, 10) : 0;

    curl_easy_setopt(curl, CURLOPT_USERAGENT, "millrace/" MR_VERSION);
    curl_easy_setopt(curl, CURLOPT_NOSIGNAL, 1L);
    curl_easy_setopt(curl, CURLOPT_CONNECTTIMEOUT, (long)CONNECT_SECONDS);
    curl_easy_setopt(curl, CURLOPT_LOW_SPEED_LIMIT, 1L);
    curl_easy_setopt(curl, CURLOPT_LOW_SPEED_TIME, seconds > 0 ? seconds : (long)SILENCE_SECONDS);
    curl_easy_setopt(curl, CURLOPT_BUFFERSIZE, 512L << 10);
    curl_easy_setopt(curl, CURLOPT_ERRORBUFFER, http->problem);
    curl_easy_setopt(curl, CURLOPT_HEADERFUNCTION, on_header);
    curl_easy_setopt(curl, CURLOPT_WRITEFUNCTION, on_body);
}

static bool add_token(mr_http *http)
{
    mr_word token = mr_hub_token();
    if (!*token.text) return true;
    char *header = mr_format("Authorization: Bearer %s", token.text);
    if (header) http->authorization = curl_slist_append(NULL, header);
    mr_free(header);
    return http->authorization;
}

mr_status mr_http_open(mr_http **out, bool patient, mr_error *err)
{
    *out = NULL;
    const char *endpoint = mr_hub_setting("HF_ENDPOINT");
    if (!endpoint) endpoint = "https://huggingface.co";
    size_t length = strlen(endpoint);
    while (length > 0 && endpoint[length - 1] == '/') length--;
    if (!is_web_address(endpoint) || length <= strlen("https://"))
        return mr_fail(err, MR_ERR_ARGUMENT,
                       "HF_ENDPOINT is %s, but should be an http:// or https:// address", endpoint);

    mr_http *http = mr_alloc(1, sizeof *http);
    if (!http) return mr_fail_memory(err);
    http->endpoint = mr_copy(endpoint, length);
    http->patient = patient;
    http->curl = curl_easy_init();
    if (!http->endpoint || !http->curl || !add_token(http)) {
        mr_http_free(http);
        return mr_fail_memory(err);
    }
    configure(http);
    *out = http;
    return MR_OK;
}

void mr_http_free(mr_http *http)
{
    if (!http) return;
    curl_easy_cleanup(http->curl);
    curl_slist_free_all(http->authorization);
    mr_free(http->endpoint);
    mr_free(http);
}

const char *mr_http_endpoint(const mr_http *http)
{
    return http->endpoint;
}

bool mr_http_has_token(const mr_http *http)
{
    return http->authorization;
}
