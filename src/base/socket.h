/* Whole reads and writes on a blocking stream socket. A peer that has gone is MR_ERR_IO, and never
 * raises SIGPIPE. */
#pragma once

#include "millrace.h"

mr_status mr_socket_write(int socket, const void *bytes, size_t size, mr_error *err);
mr_status mr_socket_read(void *bytes, int socket, size_t size, mr_error *err);
