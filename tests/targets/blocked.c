/* Blocks in the call that the argument names, which only the signal for a new line of input may end.
 * Without an argument, blocks in every call at once, a thread each, and nothing may end them. */
#include <linux/futex.h>
#include <sys/epoll.h>
#include <sys/select.h>
#include <sys/socket.h>
#include <sys/un.h>

#include "target.h"

static const char *const calls[] = {
    "read",       "poll",      "ppoll", "select", "epoll_wait", "epoll_pwait", "nanosleep",    "clock_nanosleep",
    "futex",      "futex_timed", "pause", "sigsuspend", "sigtimedwait", "recv_timed", "accept_timed", "waitpid",
};
static int silent[2], sockets[2], listener, epoll;
static pid_t sleeper;
static volatile long lines;

static long block_in(const char *call)
{
    struct timespec day = {86400, 0};
    struct epoll_event event;
    sigset_t mask, never;
    int word = 0;
    pthread_sigmask(SIG_SETMASK, NULL, &mask);
    sigemptyset(&never);
    sigaddset(&never, SIGUSR2);
#define CALL(name, expression) if (!strcmp(call, name)) return expression
    CALL("read", read(silent[0], &word, 1));
    CALL("poll", poll(&(struct pollfd){silent[0], POLLIN, 0}, 1, 86400000));
    CALL("ppoll", ppoll(&(struct pollfd){silent[0], POLLIN, 0}, 1, &day, &mask));
    CALL("select", select(0, NULL, NULL, NULL, &(struct timeval){86400, 0}));
    CALL("epoll_wait", epoll_wait(epoll, &event, 1, -1));
    CALL("epoll_pwait", epoll_pwait(epoll, &event, 1, 86400000, &mask));
    CALL("nanosleep", syscall(SYS_nanosleep, &day, NULL));
    CALL("clock_nanosleep", syscall(SYS_clock_nanosleep, CLOCK_MONOTONIC, 0, &day, &day));
    CALL("futex", syscall(SYS_futex, &word, FUTEX_WAIT_PRIVATE, 0, NULL));
    CALL("futex_timed", syscall(SYS_futex, &word, FUTEX_WAIT_PRIVATE, 0, &day));
    CALL("pause", pause());
    CALL("sigsuspend", sigsuspend(&mask));
    CALL("sigtimedwait", syscall(SYS_rt_sigtimedwait, &never, NULL, &day, 8));
    CALL("recv_timed", recv(sockets[0], &word, 1, 0));
    CALL("accept_timed", accept(listener, NULL, NULL));
    CALL("waitpid", waitpid(sleeper, NULL, 0));
    return 0;
}

static void *block_for_ever(void *index)
{
    long result = block_in(calls[(long)index]);
    say("FAILED %s returned %ld, errno %d", calls[(long)index], result, errno);
    _exit(1);
}

static void on_input(int number, siginfo_t *info, void *context)
{
    (void)number, (void)info, (void)context;
    lines++;
    answer_if_asked();
}

int main(int argc, char **argv)
{
    struct timeval day = {86400, 0};
    CHECK(pipe(silent) == 0 && socketpair(AF_UNIX, SOCK_STREAM, 0, sockets) == 0 && (epoll = epoll_create1(0)) >= 0);
    listener = socket(AF_UNIX, SOCK_STREAM, 0);
    CHECK(bind(listener, &(struct sockaddr){.sa_family = AF_UNIX}, sizeof(sa_family_t)) == 0 && listen(listener, 1) == 0);
    setsockopt(sockets[0], SOL_SOCKET, SO_RCVTIMEO, &day, sizeof day);
    setsockopt(listener, SOL_SOCKET, SO_RCVTIMEO, &day, sizeof day);
    if ((sleeper = fork()) == 0) {
        close(1);
        _exit(pause());
    }
    if (argc == 1) {
        for (size_t index = 0; index < sizeof calls / sizeof *calls; index++)
            start_thread(block_for_ever, index);
        answer_for(NULL, 0);
    }
    sigset_t blocked, now;
    sigemptyset(&blocked);
    sigaddset(&blocked, SIGUSR1);
    sigprocmask(SIG_SETMASK, &blocked, NULL);
    on_signal(SIGIO, on_input, 0);
    CHECK(fcntl(0, F_SETOWN, getpid()) == 0 && fcntl(0, F_SETFL, O_ASYNC) == 0);
    say("ready");
    for (;;) {
        long before = lines;
        CHECK(block_in(argv[1]) == -1 && errno == EINTR && lines != before);
        sigprocmask(SIG_SETMASK, NULL, &now);
        CHECK(sigismember(&now, SIGUSR1) && !sigismember(&now, SIGTERM));
    }
}
