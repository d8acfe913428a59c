/* The two hashes by which the hub names a file: SHA-256, and for small files Git's SHA-1. */
#pragma once

#include <stddef.h>
#include <stdint.h>

typedef enum mr_digest_kind { MR_DIGEST_SHA1, MR_DIGEST_SHA256 } mr_digest_kind;

typedef struct mr_digest {
    mr_digest_kind kind;
    uint32_t state[8];
    uint8_t block[64];
    uint64_t length; /* in bytes; the last length % 64 of them wait in `block` */
} mr_digest;

mr_digest mr_digest_start(mr_digest_kind kind);
void mr_digest_add(mr_digest *digest, const void *data, size_t size);

/* Writes the hash in lower-case hexadecimal, and spends the digest. */
void mr_digest_finish(char hex[65], mr_digest *digest);
