#include "server/http/listener.h"

#include <arpa/inet.h>
#include <errno.h>
#include <netdb.h>
#include <stdio.h>
#include <string.h>
#include <unistd.h>

#include "base/error.h"

static int bind_to(const struct addrinfo *address)
{
    int descriptor = socket(address->ai_family, SOCK_STREAM | SOCK_NONBLOCK | SOCK_CLOEXEC, 0);
    if (descriptor < 0) return -1;
    setsockopt(descriptor, SOL_SOCKET, SO_REUSEADDR, &(int){1}, sizeof(int));
    if (bind(descriptor, address->ai_addr, address->ai_addrlen) == 0) return descriptor;
    int cause = errno;
    close(descriptor);
    errno = cause;
    return -1;
}

bool http_is_loopback(const char *address)
{
    struct in6_addr ip;
    if (inet_pton(AF_INET, address, &ip) == 1) return ip.s6_addr[0] == IN_LOOPBACKNET;
    return inet_pton(AF_INET6, address, &ip) == 1 &&
           (IN6_IS_ADDR_LOOPBACK(&ip) ||
            (IN6_IS_ADDR_V4MAPPED(&ip) && ip.s6_addr[12] == IN_LOOPBACKNET));
}

static void describe(http_listener *listener)
{
    struct sockaddr_storage address = {0};
    socklen_t size = sizeof address;
    char host[64] = "", port[8] = "";
    getsockname(listener->descriptor, (struct sockaddr *)&address, &size);
    getnameinfo((struct sockaddr *)&address, size, host, sizeof host, port, sizeof port,
                NI_NUMERICHOST | NI_NUMERICSERV);
    listener->is_loopback = http_is_loopback(host);
    snprintf(listener->url, sizeof listener->url,
             address.ss_family == AF_INET6 ? "http://[%s]:%s" : "http://%s:%s", host, port);
}

mr_status http_listener_bind(http_listener *out, const char *host, int port, mr_error *err)
{
    *out = (http_listener){.descriptor = -1, .host = host};
    char service[16];
    snprintf(service, sizeof service, "%d", port);
    struct addrinfo hints = {.ai_socktype = SOCK_STREAM, .ai_flags = AI_NUMERICSERV}, *found;
    int fault = getaddrinfo(host, service, &hints, &found);
    if (fault) return mr_fail(err, MR_ERR_IO, "cannot listen on %s: %s", host, gai_strerror(fault));

    for (struct addrinfo *at = found; at && out->descriptor < 0; at = at->ai_next)
        out->descriptor = bind_to(at);
    int cause = errno;
    freeaddrinfo(found);
    if (out->descriptor < 0)
        return mr_fail(err, MR_ERR_IO, "cannot listen on %s port %d: %s", host, port,
                       strerror(cause));
    describe(out);
    return MR_OK;
}
