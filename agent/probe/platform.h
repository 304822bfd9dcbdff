/* Included first by every file: glibc's settings, and the few helpers that all of them need. */
#pragma once

#ifndef _GNU_SOURCE
#define _GNU_SOURCE
#endif

#include <stdatomic.h>
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>
#include <string.h>
#include <time.h>

/* A probe built on the host is loaded in containers with an older glibc. These functions moved into
 * libc in 2.32 and 2.34 under new versions, so ask for the versions that every release has. */
#if defined(__GLIBC__) && defined(__x86_64__)
#define OLDEST(name) __asm__(".symver " #name "," #name "@GLIBC_2.2.5")
#elif defined(__GLIBC__) && defined(__aarch64__)
#define OLDEST(name) __asm__(".symver " #name "," #name "@GLIBC_2.17")
#else
#error "The probe needs glibc on x86-64 or aarch64."
#endif
OLDEST(dladdr);
OLDEST(dlclose);
OLDEST(dlopen);
OLDEST(dlsym);
OLDEST(pthread_create);
OLDEST(pthread_detach);
OLDEST(pthread_sigmask);

#define EXPORTED __attribute__((visibility("default")))
#define COUNT(array) (sizeof(array) / sizeof(array)[0])
#define NS_PER_MS UINT64_C(1000000)
#ifndef SECOND_MS /* Tests shorten the long waits. */
#define SECOND_MS 1000
#endif

static inline uint64_t clock_ns(clockid_t clock) {
    struct timespec now;
    clock_gettime(clock, &now);
    return (uint64_t)now.tv_sec * 1000 * NS_PER_MS + (uint64_t)now.tv_nsec;
}

static inline uint64_t deadline_in_ms(uint64_t ms) {
    return clock_ns(CLOCK_MONOTONIC) + ms * NS_PER_MS;
}

static inline bool passed(uint64_t deadline_ns) {
    return clock_ns(CLOCK_MONOTONIC) >= deadline_ns;
}

static inline void sleep_ms(long ms) {
    nanosleep(&(struct timespec){ms / 1000, ms % 1000 * (long)NS_PER_MS}, NULL);
}

static inline bool starts_with(const char *text, const char *prefix) {
    return strncmp(text, prefix, strlen(prefix)) == 0;
}

/* Moves past the digits. strtoul would need glibc 2.38 wherever it was built with that. */
static inline uint64_t read_digits(const char **text) {
    uint64_t number = 0;
    for (; **text >= '0' && **text <= '9' && number <= UINT32_MAX; ++*text)
        number = number * 10 + (uint64_t)(**text - '0');
    return number;
}

/* Names a text by its content. 0 is kept for "no text". */
static inline uint64_t hash_text(const char *text, size_t length) {
    uint64_t hash = length;
    for (size_t at = 0; at < length; at += 8) {
        uint64_t word = 0;
        if (length - at >= 8)
            memcpy(&word, text + at, 8);
        else
            memcpy(&word, text + at, length - at);
        hash = (hash ^ word) * UINT64_C(0x9e3779b97f4a7c15);
        hash ^= hash >> 29;
    }
    hash *= UINT64_C(0x9e3779b97f4a7c15);
    hash ^= hash >> 32;
    return hash ? hash : 1;
}
