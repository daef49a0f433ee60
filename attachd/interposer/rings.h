/* The job's end of the rings. Nothing here waits, so a signal handler may enter at any point. */
#pragma once
#include "region.h"

static inline void count_drop(uint32_t thread)
{
    ADD(SHARED->rings[thread % RING_COUNT].dropped, 1);
}

/* A thread starts at its own ring and spills into the others, so one busy thread can use them all. */
static inline struct event *reserve_event(uint32_t thread, uint32_t *sequence)
{
    uint64_t capacity = CONFIG->ring_events;
    for (unsigned step = 0; step < RING_COUNT; step++) {
        unsigned index = (thread + step) % RING_COUNT;
        struct ring *ring = &SHARED->rings[index];
        uint64_t head = LOAD(ring->head);
        /* Signed, because the tail may have passed a head that was read a while ago. */
        while ((int64_t)(head - LOAD(ring->tail)) < (int64_t)capacity) {
            if (SWAP_IF(ring->head, &head, head + 1)) {
                *sequence = (uint32_t)head + 1;
                return &EVENTS[index * capacity + (head & (capacity - 1))];
            }
        }
    }
    return NULL;
}

static inline void publish_event(struct event *event, uint32_t sequence)
{
    STORE(event->sequence, sequence);
}
