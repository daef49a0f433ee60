/* Forks without a break. Each child uses the loader, which it can only if the fork found that whole. */
#include <dlfcn.h>
#include <link.h>

#include "target.h"

static int count(struct dl_phdr_info *info, size_t size, void *total)
{
    return (void)info, (void)size, ++*(int *)total, 0;
}

int main(int argc, char **argv)
{
    CHECK(argc == 2);
    say("ready");
    for (int status, objects = 0;; answer_if_asked()) {
        pid_t child = fork();
        if (child == 0) {
            alarm(10);
            dl_iterate_phdr(count, &objects);
            _exit(objects > 2 && dlopen(argv[1], RTLD_NOW) ? 5 : 6);
        }
        CHECK(waitpid(child, &status, 0) == child && WIFEXITED(status) && WEXITSTATUS(status) == 5);
    }
}
