/* Starts children without a break, by "fork", "vfork" or "spawn". They call hooked(-1), which no recording may hold. */
#include <spawn.h>
#include <sys/prctl.h>

#include "target.h"

static void live(long microseconds)
{
    call_hooked(-1);
    for (int64_t until = now_ns() + 1000 * microseconds; now_ns() < until; call_hooked(-1))
        CHECK(usleep(1000) == 0);
    _exit(5);
}

static long fork_inside_hook(long unused)
{
    (void)unused;
    return fork();
}

static pid_t start_child(const char *how, long number, char *program)
{
    pid_t child;
    if (!strcmp(how, "spawn")) {
        CHECK(posix_spawn(&child, program, NULL, NULL, (char *[]){program, NULL}, environ) == 0);
    } else if (!strcmp(how, "vfork")) {
        if ((child = vfork()) == 0)
            live(0);
    } else if ((child = number % 2 ? fork() : hooked_call(fork_inside_hook, 0)) == 0) {
        prctl(0x59616d61, -1L, 0, 0, 0); /* Yama: anyone may trace this one too */
        live(number % 8 ? 0 : 60000);
    }
    CHECK(child > 0);
    return child;
}

int main(int argc, char **argv)
{
    if (argc == 1)
        live(0);
    say("ready");
    for (long number = 0, alive = 0;; number++, answer_if_asked()) {
        start_child(argv[1], number, argv[0]);
        int status;
        if (++alive > 3) {
            CHECK(wait(&status) > 0 && WIFEXITED(status) && WEXITSTATUS(status) == 5);
            alive--;
        }
    }
}
