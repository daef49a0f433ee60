/* Four threads call strlen, an IFUNC, which can be hooked only through the GOT. */
#include "target.h"

static volatile long progress[4];

static void *measure(void *index)
{
    for (;; progress[(long)index]++)
        CHECK(strlen(&"0123456789"[progress[(long)index] % 10]) == 10 - (size_t)progress[(long)index] % 10);
    return NULL;
}

int main(void)
{
    for (long index = 0; index < 4; index++)
        start_thread(measure, index);
    answer_for(progress, 4);
}
