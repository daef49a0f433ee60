/* A preloaded wrapper, of the kind that other profilers install. */
#include <dlfcn.h>
#include <sys/types.h>

long wrapped_calls;

int unmovable(int value)
{
    return 1000 + ((int (*)(int))dlsym(RTLD_NEXT, "unmovable"))(value);
}

int munmap(void *address, size_t size)
{
    wrapped_calls++;
    return ((int (*)(void *, size_t))dlsym(RTLD_NEXT, "munmap"))(address, size);
}
