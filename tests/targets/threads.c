/* "churn": threads start and end. "many": a thousand of them. "headless": the main thread has exited. */
#include "target.h"

static volatile long progress[1000];

static void *brief(void *value)
{
    call_hooked((long)value);
    return value;
}

static void *churn(void *index)
{
    for (void *result;; progress[(long)index]++)
        CHECK(pthread_join(start_thread(brief, 77), &result) == 0 && result == (void *)77);
    return NULL;
}

static void *tick(void *index)
{
    for (;; progress[(long)index]++) {
        call_hooked((long)index);
        CHECK(usleep(100000) == 0);
    }
    return NULL;
}

static void *serve(void *main_thread)
{
    pthread_join((pthread_t)main_thread, NULL);
    answer_for(progress, 1);
}

int main(int argc, char **argv)
{
    CHECK(argc == 2);
    bool many = !strcmp(argv[1], "many");
    int count = many ? 1000 : 2;
    for (int index = 0; index < count; index++)
        start_thread(many ? tick : churn, index);
    if (strcmp(argv[1], "headless"))
        answer_for(progress, count);
    start_thread(serve, (long)pthread_self());
    pthread_exit(NULL);
}
