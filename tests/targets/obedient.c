/* Does nothing until told, so that tests know exactly which calls it made. */
#include <sys/prctl.h>

#include "target.h"

static long nap(long ms)
{
    CHECK(usleep(1000 * ms) == 0);
    return ms;
}

static long wait_inside(long value)
{
    say("ok inside");
    while (!is_command(next_command(), "return"))
        answer();
    return value;
}

static void *idle(void *argument)
{
    for (;;)
        pause();
    return argument;
}

static void *call_with_tid(void *argument)
{
    call_hooked(syscall(SYS_gettid));
    return argument;
}

static void *burst(void *count)
{
    for (long index = 0; index < (long)count; index++)
        call_hooked(index);
    return NULL;
}

static void threads(void *(*function)(void *), long count, long argument)
{
    static pthread_t started[4096];
    for (long index = 0; index < count; index++)
        started[index] = start_thread(function, argument);
    for (long index = 0; index < count; index++)
        pthread_join(started[index], NULL);
}

static void scribble(long seed)
{
    char line[512];
    unsigned long start, end;
    FILE *maps = fopen("/proc/self/maps", "r");
    srandom(seed);
    while (fgets(line, sizeof line, maps))
        if (strstr(line, "rw-s") && strstr(line, "attachd") && sscanf(line, "%lx-%lx", &start, &end) == 2)
            /* An odd seed spares the header, so that the daemon takes the junk for events. */
            for (long *word = (long *)(start + (seed & 1) * PAGE); word < (long *)end; word++)
                *word = random() << 33 ^ random();
    fclose(maps);
}

static long fork_idler(bool orphan)
{
    int channel[2];
    CHECK(pipe(channel) == 0);
    pid_t child = fork();
    if (child == 0) {
        if (orphan && fork())
            _exit(0);
        prctl(0x59616d61, -1L, 0, 0, 0); /* Yama: anyone may trace this one too */
        call_hooked(-1);
        child = getpid();
        CHECK(write(channel[1], &child, sizeof child) == sizeof child);
        sigset_t poke;
        sigemptyset(&poke);
        sigaddset(&poke, SIGUSR1);
        for (int number; sigwait(&poke, &number) == 0;)
            answer();
        _exit(1);
    }
    CHECK(!orphan || waitpid(child, NULL, 0) == child);
    CHECK(read(channel[0], &child, sizeof child) == sizeof child);
    close(channel[0]);
    close(channel[1]);
    return child;
}

/* The parent of a vfork sleeps uninterruptibly, here until the next line comes. */
static void stall(bool then_undumpable)
{
    pid_t child = vfork();
    if (child == 0) {
        say("ok stalled");
        next_command();
        _exit(then_undumpable ? prctl(PR_SET_DUMPABLE, 0) : 0); /* which holds for the shared memory */
    }
    CHECK(waitpid(child, NULL, 0) == child);
}

int main(int argc, char **argv)
{
    (void)argc;
    sigset_t poke;
    sigemptyset(&poke);
    sigaddset(&poke, SIGUSR1);
    sigprocmask(SIG_BLOCK, &poke, NULL);
    say("ready");
    for (;;) {
        const char *line = next_command(), *space = strchr(line, ' ');
        long number = space ? atol(space) : 0, result = 0;
        if (is_command(line, "call"))
            burst((void *)number);
        else if (is_command(line, "burst"))
            threads(burst, 4, number);
        else if (is_command(line, "threads"))
            threads(call_with_tid, number, 0);
        else if (is_command(line, "idlers"))
            while (number--)
                start_thread(idle, 0);
        else if (is_command(line, "map"))
            map_and_unmap(number);
        else if (is_command(line, "badmap"))
            result = mmap(NULL, 0, PROT_READ, MAP_PRIVATE, -1, 0) == MAP_FAILED ? errno : 0;
        else if (is_command(line, "malloc")) {
            void *volatile block = malloc(number);
            free(block);
        } else if (is_command(line, "nap"))
            hooked_call(nap, number);
        else if (is_command(line, "enter"))
            CHECK(hooked_call(wait_inside, 7) == 7);
        else if (is_command(line, "open"))
            result = open("/dev/null", O_RDONLY);
        else if (is_command(line, "reuse"))
            result = dup2(1, number);
        else if (is_command(line, "scribble"))
            scribble(number);
        else if (is_command(line, "fork") || is_command(line, "orphan"))
            result = fork_idler(line[0] == 'o');
        else if (is_command(line, "stall"))
            stall(space);
        else if (is_command(line, "name"))
            prctl(PR_SET_NAME, space + 1);
        else if (is_command(line, "undumpable"))
            prctl(PR_SET_DUMPABLE, 0);
        else if (is_command(line, "inherit"))
            result = fcntl(number, F_SETFD, 0);
        else if (is_command(line, "become"))
            execl(space + 1, space + 1, NULL);
        else if (is_command(line, "exec"))
            execv("/proc/self/exe", argv);
        else if (is_command(line, "exit"))
            _exit(number);
        else
            call_hooked(1);
        say("ok %ld", result);
    }
}
