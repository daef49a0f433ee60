/* The parts of the region, found from where this code lies. Nothing is relocated or initialised. */
#pragma once
#include <stdbool.h>
#include <stddef.h>

#include "layout.h"
#include "x86_64.h"

extern char __ehdr_start[] __attribute__((visibility("hidden")));

static inline char *region(void)
{
    char *start = __ehdr_start;
    __asm__("" : "+r"(start)); /* the region is far larger than the object that the compiler knows */
    return start;
}

#define CONFIG ((const struct config *)(region() + CONFIG_OFFSET))
#define HOOKS ((const struct hook *)(region() + HOOKS_OFFSET))
#define PRIVATE ((struct private *)(region() + PRIVATE_OFFSET))
#define ALIVE (*(volatile uint64_t *)(region() + ALIVE_OFFSET))
#define SHARED ((struct shared *)(region() + SHARED_OFFSET))
#define EVENTS ((struct event *)(region() + EVENTS_OFFSET))

#define LOAD(place) __atomic_load_n(&(place), __ATOMIC_ACQUIRE)
#define STORE(place, value) __atomic_store_n(&(place), value, __ATOMIC_RELEASE)
#define ADD(place, value) __atomic_fetch_add(&(place), value, __ATOMIC_RELAXED)
#define SWAP_IF(place, expected, value) \
    __atomic_compare_exchange_n(&(place), expected, value, false, __ATOMIC_ACQ_REL, __ATOMIC_ACQUIRE)

static inline bool is_our_code(uint64_t address)
{
    return address - (uint64_t)region() < CONFIG->code_size;
}

enum readability { UNREADABLE, READABLE, UNKNOWN };

/* The kernel reads the mask before it rejects the invalid first argument, and changes nothing. */
static inline enum readability probe(uint64_t address)
{
    enum { EFAULT = 14, EINVAL = 22 };
    long verdict = system_call(SYS_RT_SIGPROCMASK, -1, (long)address, 0, 8);
    return verdict == -EINVAL ? READABLE : verdict == -EFAULT ? UNREADABLE : UNKNOWN;
}
