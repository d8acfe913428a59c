#include "base/socket.h"

#include <errno.h>
#include <sys/socket.h>

#include "base/error.h"
#include "base/file.h"

static mr_status fail_closed(mr_error *err)
{
    return mr_fail(err, MR_ERR_IO, "the peer closed the connection");
}

static mr_status fail_transfer(const char *verb, mr_error *err)
{
    if (errno == EPIPE || errno == ECONNRESET) return fail_closed(err);
    return mr_fail_system(err, verb, "a socket");
}

mr_status mr_socket_write(int socket, const void *bytes, size_t size, mr_error *err)
{
    for (size_t done = 0; done < size;) {
        ssize_t count = send(socket, (const char *)bytes + done, size - done, MSG_NOSIGNAL);
        if (count < 0 && errno != EINTR) return fail_transfer("write to", err);
        if (count > 0) done += count;
    }
    return MR_OK;
}

mr_status mr_socket_read(void *bytes, int socket, size_t size, mr_error *err)
{
    for (size_t done = 0; done < size;) {
        ssize_t count = recv(socket, (char *)bytes + done, size - done, MSG_WAITALL);
        if (count == 0) return fail_closed(err);
        if (count < 0 && errno != EINTR) return fail_transfer("read from", err);
        if (count > 0) done += count;
    }
    return MR_OK;
}
