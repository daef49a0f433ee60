/* Two threads call into a CUDA driver or NCCL without a break, and expect the first results every time.
 * With "reload", the library is also unloaded and loaded again. */
#include <dlfcn.h>

#include "target.h"

typedef int any_call(const void *, long, long, long, long, long, long, long, long, long, long);

static pthread_rwlock_t loaded = PTHREAD_RWLOCK_WRITER_NONRECURSIVE_INITIALIZER_NP;
static any_call *function;
static volatile long progress[2];
static int expected;

static int call(long round)
{
    static const char kernels[2][8] = {"Ffirst", "Ksecond"};
    return function(kernels[round % 2], 0, 0, 0, 0, 0, 0, 0, 0, 0, 0);
}

static void *load(const char *path)
{
    void *library = dlopen(path, RTLD_NOW);
    CHECK(library && ((function = dlsym(library, "cuLaunchKernel")) || (function = dlsym(library, "ncclAllReduce"))));
    return library;
}

static void *storm(void *index)
{
    for (;; progress[(long)index]++) {
        pthread_rwlock_rdlock(&loaded);
        for (long round = 0; round < 50; round++)
            CHECK(call(round) == expected);
        pthread_rwlock_unlock(&loaded);
        usleep(20);
    }
    return NULL;
}

static void *reload(void *path)
{
    for (void *library = dlopen(path, RTLD_NOW | RTLD_NOLOAD); dlclose(library) == 0;) {
        usleep(now_ns() / 1000 % 200000);
        pthread_rwlock_wrlock(&loaded);
        CHECK(dlclose(library) == 0 && !dlopen(path, RTLD_NOW | RTLD_NOLOAD));
        load(path);
        library = load(path);
        pthread_rwlock_unlock(&loaded);
    }
    _exit(1);
}

int main(int argc, char **argv)
{
    CHECK(argc == 3);
    load(argv[2]);
    expected = call(0);
    start_thread(storm, 0);
    start_thread(storm, 1);
    if (is_command(argv[1], "reload"))
        start_thread(reload, (long)argv[2]);
    say("ready");
    for (;; answer()) {
        if (is_command(next_command(), "take-your-time"))
            usleep(450000);
        await_progress(progress, 2);
    }
}
