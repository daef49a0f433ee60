/* Cases that are about one moment, each named by the argument. */
#include <link.h>
#include <sched.h>
#include <sys/epoll.h>

#include "target.h"

static int share_memory(void *unused)
{
    for (;;)
        call_hooked(2);
    return unused != NULL;
}

static void ignore(int number, siginfo_t *info, void *context)
{
    (void)number, (void)info, (void)context;
}

static void *wait_for_ever(void *unused)
{
    struct epoll_event event;
    say("ready %ld", syscall(SYS_gettid));
    CHECK(epoll_wait(epoll_create1(0), &event, 1, -1) == 1);
    return unused;
}

static int count_object(struct dl_phdr_info *info, size_t size, void *count)
{
    (void)info, (void)size;
    ++*(long *)count;
    return 0;
}

KEPT static long objects_seen_from(long depth)
{
    volatile long *stack = __builtin_alloca(8 * depth + 32);
    stack[0] = stack[1] = stack[2] = 0;
    dl_iterate_phdr(count_object, (void *)stack);
    return stack[0];
}

int main(int argc, char **argv)
{
    CHECK(argc == 2);
    long objects = objects_seen_from(0);
    sigset_t held;
    sigemptyset(&held);
    sigaddset(&held, SIGUSR1);
    if (is_command(argv[1], "shared-memory"))
        CHECK(clone(share_memory, guarded(16 * PAGE) + 16 * PAGE, CLONE_VM | SIGCHLD, NULL) > 0);
    on_signal(SIGUSR1, ignore, 0);
    if (is_command(argv[1], "starved"))
        start_thread(wait_for_ever, 0);
    else
        say("ready");
    for (;; answer()) {
        if (is_command(argv[1], "held-signal")) {
            CHECK(ppoll(&(struct pollfd){0, POLLIN, 0}, 1, NULL, &held) == 1);
        }
        next_command();
        for (long depth = 0; depth < 512; depth++)
            CHECK(objects_seen_from(depth) == objects);
    }
}
