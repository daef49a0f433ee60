/* Receives numbered real-time signals, the argument's number of microseconds apart. None may be lost,
 * and each must find the thread in code and with registers of its own. */
#include <sys/prctl.h>
#include <ucontext.h>

#include "target.h"

static volatile int *received;
static pid_t sender;

static void count(int number, siginfo_t *info, void *context)
{
    CHECK(number == SIGRTMIN && info->si_code == SI_QUEUE && info->si_pid == sender);
    CHECK(info->si_value.sival_int == (*received)++);
    CHECK(!sigismember(&((ucontext_t *)context)->uc_sigmask, SIGTERM));
}

static void send_for_ever(pid_t parent, int64_t gap_ns)
{
    prctl(PR_SET_PDEATHSIG, SIGKILL);
    close(1);
    raise(SIGSTOP);
    int64_t due = now_ns();
    for (int sent = 0;;) {
        due += gap_ns;
        clock_nanosleep(CLOCK_MONOTONIC, TIMER_ABSTIME, &(struct timespec){due / 1000000000, due % 1000000000}, NULL);
        if (sent - *received < 500 && sigqueue(parent, SIGRTMIN, (union sigval){.sival_int = sent}) == 0)
            sent++;
    }
}

int main(int argc, char **argv)
{
    CHECK(argc == 2);
    received = mmap(NULL, PAGE, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
    on_signal(SIGRTMIN, count, SA_RESTART);
    pid_t parent = getpid();
    if ((sender = fork()) == 0)
        send_for_ever(parent, atoi(argv[1]) * 1000LL);
    CHECK(waitpid(sender, NULL, WUNTRACED) == sender && kill(sender, SIGCONT) == 0);
    say("ready");
    for (;;) {
        next_command();
        for (int before = *received; *received == before;)
            usleep(100);
        answer();
    }
}
