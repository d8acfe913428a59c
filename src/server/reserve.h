/* libevent does not survive a failed allocation: it loses a header or a piece of a stream without a
 * word, or crashes. So it never sees one. It draws on a reserve, while the server turns requests
 * away; and if that runs out too, the program exits. */
#pragma once

#include <stdbool.h>

/* Before any other call on libevent. False if there is no memory for the reserve. */
bool http_reserve_install(void);
void http_reserve_release(void);

/* Whether the reserve is whole, or can be made so. */
bool http_reserve_refill(void);
