/* Takes short sleeps of several kinds, none of which may end early. */
#include <sys/epoll.h>

#include "target.h"

int main(void)
{
    int epoll = epoll_create1(0);
    struct epoll_event event;
    say("ready");
    for (int round = 0;; round++, answer_if_asked()) {
        int64_t began = now_ns();
        int result = round % 3 == 0 ? usleep(3000) : round % 3 == 1 ? poll(NULL, 0, 3) : epoll_wait(epoll, &event, 1, 3);
        CHECK(result == 0 && now_ns() - began >= 3000000);
    }
}
