/* Loads and unloads the library that the argument names. */
#include <dlfcn.h>

#include "target.h"

int main(int argc, char **argv)
{
    CHECK(argc == 2);
    say("ready");
    for (;; answer_if_asked()) {
        void *library = dlopen(argv[1], RTLD_NOW);
        CHECK(library);
        long (*twice)(long) = (long (*)(long))dlsym(library, "twice");
        CHECK(twice && twice(21) == 42 && dlclose(library) == 0);
    }
}
