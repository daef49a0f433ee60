/* Its main thread is deadlocked while it holds the loader's lock. Another thread answers. */
#include <link.h>

#include "target.h"

static void *serve(void *unused)
{
    answer_for(NULL, 0);
    return unused;
}

static int deadlock(struct dl_phdr_info *info, size_t size, void *data)
{
    (void)info, (void)size, (void)data;
    static pthread_mutex_t mutex = PTHREAD_MUTEX_INITIALIZER;
    pthread_mutex_lock(&mutex);
    start_thread(serve, 0);
    pthread_mutex_lock(&mutex);
    CHECK(!"the deadlock ended");
    return 1;
}

int main(void)
{
    return dl_iterate_phdr(deadlock, NULL);
}
