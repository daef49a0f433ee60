/* Times a burst of what passes our tracepoints: "pread N", "getppid N", "touch N" pages, "switch N" threads. */
#include <sched.h>
#include <semaphore.h>

#include "target.h"

static sem_t there, back;

static void *echo(void *unused)
{
    while (!sem_wait(&there))
        sem_post(&back);
    return unused;
}

int main(void)
{
    cpu_set_t one;
    CPU_ZERO(&one);
    CPU_SET(sched_getcpu(), &one);
    CHECK(sched_setaffinity(0, sizeof one, &one) == 0);
    start_thread(echo, 0);
    int fd = open("/proc/self/exe", O_RDONLY);
    say("ready");
    for (char byte;;) {
        const char *line = next_command();
        long count = atol(strchr(line, ' '));
        char *pages = guarded(count * PAGE);
        madvise(pages, count * PAGE, MADV_NOHUGEPAGE);
        int64_t began = now_ns();
        for (long index = 0; index < count; index++) {
            if (*line == 'p')
                CHECK(pread(fd, &byte, 1, 0) == 1);
            else if (*line == 'g')
                syscall(SYS_getppid);
            else if (*line == 't')
                pages[index * PAGE] = 1;
            else if (index % 2) /* there and back are two */
                CHECK(!sem_post(&there) && !sem_wait(&back));
        }
        say("ok %ld", now_ns() - began);
        munmap(pages - PAGE, (count + 2) * PAGE);
    }
}
