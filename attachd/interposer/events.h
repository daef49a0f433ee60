/* Turns a call into an event. */
#pragma once
#include "region.h"
#include "rings.h"

/* From the caller's own stack, because the callee may have changed the copy that it was given. */
static inline uint64_t argument(const struct frame *frame, unsigned position)
{
    return position < 6 ? frame->registers[position] : frame->stack_arguments[position - 6];
}

static inline uint64_t captured_value(const struct capture *capture, const struct frame *frame, int64_t result)
{
    uint64_t value = argument(frame, capture->source);
    if (capture->op == VALUE)
        return capture->source_size == 4 ? (uint32_t)value : value;
    if (result != 0 || value == 0)
        return 0;
    if (capture->op == READ) {
        value += capture->member;
        return capture->source_size == 4 ? *(const uint32_t *)value : *(const uint64_t *)value;
    }
    uint64_t sum = 0;
    for (uint64_t index = argument(frame, capture->length_source); index--;)
        sum += ((const uint64_t *)value)[index];
    return sum;
}

static inline void capture_arguments(struct event *event, const struct frame *frame, int64_t result)
{
    const struct hook *hook = &HOOKS[frame->hook];
    for (const struct capture *capture = hook->captures; capture < hook->captures + hook->capture_count; capture++) {
        uint64_t value = captured_value(capture, frame, result);
        uint8_t *place = event->arguments + capture->offset;
        if (capture->size == 8)
            __builtin_memcpy(place, &value, 8);
        else if (capture->size == 4)
            __builtin_memcpy(place, &value, 4);
        else
            __builtin_memcpy(place, &value, 2);
    }
}

static inline void fill_event(struct event *event, uint32_t thread, uint32_t hook, uint64_t start, uint64_t site,
                              uint16_t flags)
{
    event->start = start;
    event->duration = 0;
    event->result = 0;
    event->site = site;
    event->thread = thread;
    event->hook = (uint16_t)hook;
    event->flags = flags;
    __builtin_memset(event->arguments, 0, sizeof event->arguments);
}

__attribute__((always_inline)) static inline void record_call(uint32_t thread, const struct frame *frame,
                                                              int64_t result, uint64_t end)
{
    uint32_t sequence;
    struct event *event = reserve_event(thread, &sequence);
    if (!event)
        return;
    fill_event(event, thread, (uint32_t)frame->hook, frame->start, frame->site, 0);
    event->duration = end > frame->start ? end - frame->start : 0;
    event->result = result;
    capture_arguments(event, frame, result);
    publish_event(event, sequence);
}

/* For a call whose end we do not see. `frame`, if it is still there, has the arguments. */
__attribute__((noinline)) static void record_without_result(uint32_t thread, uint32_t hook, uint64_t start,
                                                            uint64_t site, uint16_t flags, const struct frame *frame)
{
    enum { NOT_SUCCESS = -1 };
    uint32_t sequence;
    struct event *event = reserve_event(thread, &sequence);
    if (!event)
        return;
    fill_event(event, thread, hook, start, site, flags);
    if (frame)
        capture_arguments(event, frame, NOT_SUCCESS);
    publish_event(event, sequence);
}
