/* As FIPS 180-4 defines them. The two share their blocks and their padding. */
#include "checkpoint/hub/digest.h"

#include <stdio.h>

#include "base/numbers.h"

enum { BLOCK_BYTES = 64, LENGTH_BYTES = 8 };

/* The fractions of the cube roots of the first 64 primes. */
static const uint32_t ROUND_CONSTANTS[64] = {
    0x428A2F98, 0x71374491, 0xB5C0FBCF, 0xE9B5DBA5, 0x3956C25B, 0x59F111F1, 0x923F82A4, 0xAB1C5ED5,
    0xD807AA98, 0x12835B01, 0x243185BE, 0x550C7DC3, 0x72BE5D74, 0x80DEB1FE, 0x9BDC06A7, 0xC19BF174,
    0xE49B69C1, 0xEFBE4786, 0x0FC19DC6, 0x240CA1CC, 0x2DE92C6F, 0x4A7484AA, 0x5CB0A9DC, 0x76F988DA,
    0x983E5152, 0xA831C66D, 0xB00327C8, 0xBF597FC7, 0xC6E00BF3, 0xD5A79147, 0x06CA6351, 0x14292967,
    0x27B70A85, 0x2E1B2138, 0x4D2C6DFC, 0x53380D13, 0x650A7354, 0x766A0ABB, 0x81C2C92E, 0x92722C85,
    0xA2BFE8A1, 0xA81A664B, 0xC24B8B70, 0xC76C51A3, 0xD192E819, 0xD6990624, 0xF40E3585, 0x106AA070,
    0x19A4C116, 0x1E376C08, 0x2748774C, 0x34B0BCB5, 0x391C0CB3, 0x4ED8AA4A, 0x5B9CCA4F, 0x682E6FF3,
    0x748F82EE, 0x78A5636F, 0x84C87814, 0x8CC70208, 0x90BEFFFA, 0xA4506CEB, 0xBEF9A3F7, 0xC67178F2,
};

static uint32_t rotate_right(uint32_t word, int bits)
{
    return word >> bits | word << (32 - bits);
}

static void read_words(uint32_t words[16], const uint8_t *block)
{
    for (int i = 0; i < 16; i++, block += 4)
        words[i] = (uint32_t)block[0] << 24 | block[1] << 16 | block[2] << 8 | block[3];
}

static void sha1_block(uint32_t state[8], const uint8_t *block)
{
    uint32_t w[80];
    read_words(w, block);
    for (int i = 16; i < 80; i++)
        w[i] = rotate_right(w[i - 3] ^ w[i - 8] ^ w[i - 14] ^ w[i - 16], 31);

    uint32_t a = state[0], b = state[1], c = state[2], d = state[3], e = state[4];
    for (int i = 0; i < 80; i++) {
        uint32_t sum = rotate_right(a, 27) + e + w[i];
        switch (i / 20) {
        case 0: sum += ((b & c) | (~b & d)) + 0x5A827999; break;
        case 1: sum += (b ^ c ^ d) + 0x6ED9EBA1; break;
        case 2: sum += ((b & c) | (b & d) | (c & d)) + 0x8F1BBCDC; break;
        default: sum += (b ^ c ^ d) + 0xCA62C1D6; break;
        }
        e = d, d = c, c = rotate_right(b, 2), b = a, a = sum;
    }
    state[0] += a, state[1] += b, state[2] += c, state[3] += d, state[4] += e;
}

static void sha256_block(uint32_t state[8], const uint8_t *block)
{
    uint32_t w[64];
    read_words(w, block);
    for (int i = 16; i < 64; i++) {
        uint32_t far = rotate_right(w[i - 15], 7) ^ rotate_right(w[i - 15], 18) ^ w[i - 15] >> 3;
        uint32_t near = rotate_right(w[i - 2], 17) ^ rotate_right(w[i - 2], 19) ^ w[i - 2] >> 10;
        w[i] = w[i - 16] + far + w[i - 7] + near;
    }

    uint32_t a = state[0], b = state[1], c = state[2], d = state[3];
    uint32_t e = state[4], f = state[5], g = state[6], h = state[7];
#pragma GCC unroll 8 /* which turns the shuffle below into a renaming */
    for (int i = 0; i < 64; i++) {
        uint32_t first = h + (rotate_right(e, 6) ^ rotate_right(e, 11) ^ rotate_right(e, 25)) +
                         ((e & f) ^ (~e & g)) + ROUND_CONSTANTS[i] + w[i];
        uint32_t second = (rotate_right(a, 2) ^ rotate_right(a, 13) ^ rotate_right(a, 22)) +
                          ((a & b) ^ (a & c) ^ (b & c));
        h = g, g = f, f = e, e = d + first, d = c, c = b, b = a, a = first + second;
    }
    state[0] += a, state[1] += b, state[2] += c, state[3] += d;
    state[4] += e, state[5] += f, state[6] += g, state[7] += h;
}

mr_digest mr_digest_start(mr_digest_kind kind)
{
    if (kind == MR_DIGEST_SHA1)
        return (mr_digest){kind,
                           .state = {0x67452301, 0xEFCDAB89, 0x98BADCFE, 0x10325476, 0xC3D2E1F0}};
    return (mr_digest){kind, .state = {0x6A09E667, 0xBB67AE85, 0x3C6EF372, 0xA54FF53A, 0x510E527F,
                                       0x9B05688C, 0x1F83D9AB, 0x5BE0CD19}};
}

void mr_digest_add(mr_digest *digest, const void *data, size_t size)
{
    for (const uint8_t *bytes = data; size > 0;) {
        size_t waiting = digest->length % BLOCK_BYTES, taken = MR_MIN(size, BLOCK_BYTES - waiting);
        memcpy(digest->block + waiting, bytes, taken);
        if (waiting + taken == BLOCK_BYTES)
            (digest->kind == MR_DIGEST_SHA1 ? sha1_block : sha256_block)(digest->state,
                                                                         digest->block);
        digest->length += taken;
        bytes += taken;
        size -= taken;
    }
}

void mr_digest_finish(char hex[65], mr_digest *digest)
{
    uint8_t bits[LENGTH_BYTES];
    for (int i = 0; i < LENGTH_BYTES; i++) bits[i] = digest->length * 8 >> (56 - 8 * i);
    mr_digest_add(digest, "\x80", 1);
    while (digest->length % BLOCK_BYTES != BLOCK_BYTES - LENGTH_BYTES) mr_digest_add(digest, "", 1);
    mr_digest_add(digest, bits, sizeof bits);

    int n_words = digest->kind == MR_DIGEST_SHA1 ? 5 : 8;
    for (int i = 0; i < n_words; i++) snprintf(hex + 8 * i, 9, "%08x", digest->state[i]);
}
