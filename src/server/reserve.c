#include "server/reserve.h"

#include <event2/event.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

/* In pieces, so that a fragmented heap can fill it again. Their pages are never touched. */
enum { PIECES = 128, PIECE_BYTES = 64 << 10 };

static void *pieces[PIECES];
static size_t n_pieces;

bool http_reserve_refill(void)
{
    while (n_pieces < PIECES && (pieces[n_pieces] = malloc(PIECE_BYTES))) n_pieces++;
    return n_pieces == PIECES;
}

void http_reserve_release(void)
{
    while (n_pieces) free(pieces[--n_pieces]);
}

static void *reallocate(void *block, size_t size)
{
    for (;; free(pieces[--n_pieces])) {
        void *moved = realloc(block, size);
        if (moved || !size) return moved;
        if (n_pieces) continue;
        fputs("millrace: out of host memory\n", stderr);
        _exit(1);
    }
}

static void *allocate(size_t size)
{
    return reallocate(NULL, size);
}

bool http_reserve_install(void)
{
    event_set_mem_functions(allocate, reallocate, free);
    return http_reserve_refill();
}
