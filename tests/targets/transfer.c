/* On "begin", one thread gets half-way through a large write or recv, and finishes some time later.
 * On "stall" it finishes only at the next line. */
#include <semaphore.h>
#include <sys/ioctl.h>
#include <sys/socket.h>

#include "target.h"

enum { SIZE = 1 << 17 };
static char data[SIZE];
static int ends[2];
static bool receiving;
static sem_t begun, ended;

static void *transfer(void *unused)
{
    for (;;) {
        CHECK(sem_wait(&begun) == 0);
        CHECK((receiving ? recv(ends[0], data, 2, MSG_WAITALL) == 2 : write(ends[1], data, SIZE) == SIZE));
        sem_post(&ended);
    }
    return unused;
}

static bool is_half_way(void)
{
    int queued;
    CHECK(ioctl(ends[0], FIONREAD, &queued) == 0);
    return receiving ? queued == 0 : queued > 0;
}

int main(int argc, char **argv)
{
    receiving = argc > 1 && !strcmp(argv[1], "recv");
    CHECK((receiving ? socketpair(AF_UNIX, SOCK_STREAM, 0, ends) : pipe(ends)) == 0);
    sem_init(&begun, 0, 0);
    sem_init(&ended, 0, 0);
    start_thread(transfer, 0);
    say("ready");
    for (;;) {
        const char *line = next_command();
        bool stalls = is_command(line, "stall");
        if (stalls || is_command(line, "begin")) {
            CHECK(!receiving || write(ends[1], "a", 1) == 1);
            sem_post(&begun);
            do
                usleep(1000);
            while (!is_half_way());
            answer();
            stalls ? (void)next_command() : (void)usleep(40000);
            static char sink[SIZE];
            for (ssize_t left = receiving ? 0 : SIZE, got; left; left -= got)
                CHECK((got = read(ends[0], sink, left)) > 0);
            CHECK((!receiving || write(ends[1], "b", 1) == 1) && sem_wait(&ended) == 0);
            if (!stalls)
                continue;
        }
        answer();
    }
}
