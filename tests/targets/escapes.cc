// Leaves a hooked call by "throw", "longjmp" or "cancel", or takes a "backtrace" through it.
// Two threads do so without a break. "enter" parks a third inside the call, and "leave" lets it escape.
#include <semaphore.h>
#include <setjmp.h>
#include <unwind.h>

#include "target.h"

static const char *how;
static volatile long progress[2];
static sem_t parked, released;
static thread_local jmp_buf landing;
static thread_local void *outer_return;

struct Counted {
    volatile bool &destroyed;
    ~Counted() { destroyed = true; }
};

static _Unwind_Reason_Code look_for_outer(_Unwind_Context *context, void *found)
{
    *(bool *)found |= (void *)_Unwind_GetIP(context) == outer_return;
    return _URC_NO_REASON;
}

static long escape(long parks)
{
    if (parks) {
        sem_post(&parked);
        sem_wait(&released);
    }
    if (!strcmp(how, "throw"))
        throw 42;
    if (!strcmp(how, "longjmp"))
        longjmp(landing, 1);
    if (!strcmp(how, "cancel")) {
        pthread_cancel(pthread_self());
        pthread_testcancel();
    }
    bool found = false;
    _Unwind_Backtrace(look_for_outer, &found);
    return found;
}

// Deep down, so that nothing that the thread does afterwards overwrites the abandoned frame.
KEPT static void descend(long parks)
{
    volatile char depth[32 * 1024];
    depth[0] = 0;
    outer_return = __builtin_return_address(0);
    CHECK(hooked_call(escape, parks) == 1 + depth[0] && !strcmp(how, "backtrace"));
}

KEPT static void attempt(long parks, volatile bool &destroyed)
{
    Counted counted{destroyed};
    try {
        if (!setjmp(landing))
            descend(parks);
    } catch (int thrown) {
        CHECK(thrown == 42);
    }
}

static volatile bool destroyed_in[3];

static void *attempt_in_thread(void *index)
{
    attempt((long)index == 2, destroyed_in[(long)index]);
    return nullptr;
}

static void once(long index)
{
    destroyed_in[index] = false;
    void *result;
    if (!strcmp(how, "cancel"))
        CHECK(pthread_join(start_thread(attempt_in_thread, index), &result) == 0 && result == PTHREAD_CANCELED);
    else
        attempt_in_thread((void *)index);
    CHECK(destroyed_in[index]);
}

static void *storm(void *index)
{
    for (;; progress[(long)index] += 1)
        once((long)index);
}

static sem_t ordered;

static void *park_on_request(void *)
{
    for (;; sem_post(&parked)) {
        sem_wait(&ordered);
        once(2);
    }
}

int main(int, char **argv)
{
    how = argv[1];
    sem_t *semaphores[] = {&parked, &released, &ordered};
    for (sem_t *semaphore : semaphores)
        sem_init(semaphore, 0, 0);
    start_thread(storm, 0);
    start_thread(storm, 1);
    start_thread(park_on_request, 0);
    say("ready");
    for (;; answer()) {
        const char *line = next_command();
        if (is_command(line, "enter") || is_command(line, "leave")) {
            sem_post(line[0] == 'e' ? &ordered : &released);
            sem_wait(&parked);
        }
        await_progress(progress, 2);
    }
}
