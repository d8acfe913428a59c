/* The kernel sources and their headers, which the build embeds in the library for NVRTC. */
#pragma once

typedef struct mr_kernel_source {
    const char *name, *text;
} mr_kernel_source;

extern const mr_kernel_source mr_kernel_sources[]; /* ends with a NULL name */
