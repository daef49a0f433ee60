/* One thread's children keep exiting. Their SIGCHLD, which is ignored, must wake none of those in epoll_wait. */
#include <sys/epoll.h>

#include "target.h"

static volatile long progress[1];

static void *wait_for_ever(void *unused)
{
    struct epoll_event event;
    CHECK(epoll_wait(epoll_create1(0), &event, 1, -1) == 1);
    return unused;
}

static void *fork_for_ever(void *unused)
{
    for (;; progress[0]++) {
        pid_t child = fork();
        if (child == 0)
            _exit(usleep(now_ns() % 4000));
        if (progress[0] > 8)
            CHECK(wait(NULL) > 0);
    }
    return unused;
}

int main(void)
{
    for (int count = 0; count < 32; count++)
        start_thread(count == 16 ? fork_for_ever : wait_for_ever, 0);
    answer_for(progress, 1);
}
