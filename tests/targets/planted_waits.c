/* Makes its main thread wait in known ways, beside a pool that has nothing to do, and times that itself. */
#include <arpa/inet.h>
#include <sched.h>
#include <semaphore.h>

#include "target.h"

#define ROUNDS 10
#define DELAY_US 30000

static pthread_mutex_t contended = PTHREAD_MUTEX_INITIALIZER;
static sem_t never, take_lock, taken, fetch, fetched, reply, started;
static int near, far;
static long tids[5];

static void announce(void *index)
{
    tids[(long)index] = syscall(SYS_gettid);
    sem_post(&started);
}

static void *idle(void *index)
{
    announce(index);
    for (;;)
        sem_wait(&never);
}

static void *heartbeat(void *index)
{
    announce(index);
    for (struct timespec soon;; sem_timedwait(&never, &soon)) {
        clock_gettime(CLOCK_REALTIME, &soon);
        soon.tv_nsec = (soon.tv_nsec + 50000000) % 1000000000;
        soon.tv_sec += soon.tv_nsec < 50000000;
    }
}

static void *hold(void *index)
{
    for (announce(index); !sem_wait(&take_lock); pthread_mutex_unlock(&contended)) {
        pthread_mutex_lock(&contended);
        sem_post(&taken);
        usleep(DELAY_US);
    }
    return NULL;
}

static void *receive(void *index)
{
    char byte;
    for (announce(index); !sem_wait(&fetch); sem_post(&fetched))
        CHECK(recv(near, &byte, 1, 0) == 1);
    return NULL;
}

static void *be_slow_peer(void *index)
{
    for (announce(index); !sem_wait(&reply); CHECK(send(far, "x", 1, 0) == 1))
        usleep(DELAY_US);
    return NULL;
}

static int connect_to_self(void)
{
    struct sockaddr_in address = {.sin_family = AF_INET, .sin_addr = {htonl(INADDR_LOOPBACK)}};
    socklen_t size = sizeof address;
    int listener = socket(AF_INET, SOCK_STREAM, 0);
    near = socket(AF_INET, SOCK_STREAM, 0);
    CHECK(!bind(listener, (void *)&address, size) && !listen(listener, 1) && !getsockname(listener, (void *)&address, &size));
    CHECK(!connect(near, (void *)&address, size) && (far = accept(listener, NULL, NULL)) >= 0 && !close(listener));
    return ntohs(address.sin_port);
}

static void *spin(void *until)
{
    while (now_ns() < (long)until)
        continue;
    return NULL;
}

static void compete_for_one_cpu(void)
{
    cpu_set_t one;
    CPU_ZERO(&one);
    CPU_SET(sched_getcpu(), &one);
    CHECK(sched_setaffinity(0, sizeof one, &one) == 0);
    long until = now_ns() + 300000000;
    pthread_t rival = start_thread(spin, until);
    spin((void *)until);
    pthread_join(rival, NULL);
}

int main(void)
{
    void *(*roles[])(void *) = {idle, heartbeat, hold, receive, be_slow_peer};
    int port = connect_to_self();
    for (long index = 0; index < 5; index++) {
        start_thread(roles[index], index);
        sem_wait(&started);
    }
    say("ready %d %ld %ld %ld %ld %ld", port, tids[0], tids[1], tids[2], tids[3], tids[4]);
    for (;;) {
        const char *line = next_command();
        long waited = 0;
        for (int round = 0; round < ROUNDS && is_command(line, "lock"); round++) {
            sem_post(&take_lock);
            sem_wait(&taken);
            waited -= now_ns();
            pthread_mutex_lock(&contended);
            waited += now_ns();
            pthread_mutex_unlock(&contended);
        }
        for (int round = 0; round < ROUNDS && is_command(line, "fetch"); round++) {
            sem_post(&fetch);
            sem_post(&reply);
            waited -= now_ns();
            sem_wait(&fetched);
            waited += now_ns();
        }
        for (int round = 0; round < 10000 && is_command(line, "spin"); round++)
            CHECK(recv(near, &waited, 1, MSG_DONTWAIT) == -1 && poll(NULL, 0, 0) == 0);
        if (is_command(line, "compete"))
            compete_for_one_cpu();
        if (is_command(line, "hang")) {
            struct timespec late = {time(NULL) + 3600, 0};
            say("ok");
            sem_timedwait(&never, &late);
        }
        say("ok %ld", waited);
    }
}
