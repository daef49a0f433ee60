/* Times a burst of calls: "func N" to an empty function, "launch N" to the driver that the argument names. */
#include <dlfcn.h>

#include "target.h"

KEPT long empty(long value)
{
    volatile long copy = value;
    return copy;
}

int main(int argc, char **argv)
{
    CHECK(argc == 2);
    int (*launch)(const char *, long, long, long, long, long, long, long, long, long, long) =
        dlsym(dlopen(argv[1], RTLD_NOW), "cuLaunchKernel");
    long (*volatile function)(long) = empty;
    say("ready");
    for (;;) {
        const char *line = next_command();
        bool launches = is_command(line, "launch");
        long count = atol(strchr(line, ' '));
        int64_t began = now_ns();
        for (long index = 0; index < count; index++)
            launches ? launch("Fkernel", 8, 1, 1, 256, 1, 1, 0, 0, 0, 0) : function(index);
        say("ok %ld", now_ns() - began);
    }
}
