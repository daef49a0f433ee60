/* Eight threads do nothing but call the hooked function. */
#include "target.h"

static volatile long progress[8];

static void *hammer(void *index)
{
    for (;; progress[(long)index]++)
        for (long value = 0; value < 1000; value++)
            call_hooked(value);
    return NULL;
}

int main(void)
{
    for (long index = 0; index < 8; index++)
        start_thread(hammer, index);
    answer_for(progress, 8);
}
