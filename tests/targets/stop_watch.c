/* Has as many threads as its argument says. Between "begin" and "end" one of them spins, and times its own stops. */
#include <semaphore.h>
#include <sys/resource.h>

#include "target.h"

static sem_t never, begun, ended;
static volatile bool watching;
static volatile long spinner;
static int64_t longest;

static void *idle(__attribute__((unused)) void *nothing)
{
    sem_wait(&never);
    return NULL;
}

/* A stop counts as a voluntary switch; losing the CPU to another program does not. */
static long voluntary_switches(void)
{
    struct rusage usage;
    getrusage(RUSAGE_THREAD, &usage);
    return usage.ru_nvcsw;
}

static void *spin(__attribute__((unused)) void *nothing)
{
    spinner = syscall(SYS_gettid);
    for (sem_post(&ended); sem_wait(&begun) == 0; sem_post(&ended)) {
        long switches = voluntary_switches();
        int64_t before = now_ns(), earlier = before;
        longest = 0;
        say("ok");
        for (bool last = false; !last;) {
            last = !watching;
            long switches_now = voluntary_switches();
            int64_t now = now_ns();
            if (switches_now != switches && now - earlier > longest)
                longest = now - earlier;
            switches = switches_now, earlier = before, before = now;
        }
    }
    return NULL;
}

int main(int argc, char **argv)
{
    CHECK(argc == 2);
    sem_init(&never, 0, 0), sem_init(&begun, 0, 0), sem_init(&ended, 0, 0);
    start_thread(spin, 0);
    sem_wait(&ended);
    for (long count = 2; count < atol(argv[1]); count++)
        start_thread(idle, 0);
    say("ready %ld", spinner);
    for (;;) {
        watching = is_command(next_command(), "begin");
        if (watching) {
            sem_post(&begun);
        } else {
            sem_wait(&ended);
            say("ok %ld", longest);
        }
    }
}
