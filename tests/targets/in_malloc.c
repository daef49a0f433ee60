/* Lives in malloc and free, with as many other threads as the argument says doing the same. */
#include "target.h"

static volatile long progress[8];

static void churn(unsigned *seed)
{
    unsigned char *blocks[64];
    for (int index = 0; index < 64; index++) {
        size_t size = rand_r(seed) % 512 ? 1 + rand_r(seed) % 4000 : 40 << 20;
        CHECK((blocks[index] = malloc(size)));
        *(volatile unsigned char *)blocks[index] = index;
    }
    for (int index = 0; index < 64; index++) {
        CHECK(*(volatile unsigned char *)blocks[index * 7 % 64] == index * 7 % 64);
        free(blocks[index * 7 % 64]);
    }
}

static void *churn_for_ever(void *index)
{
    for (unsigned seed = (long)index + 1;; progress[(long)index]++)
        churn(&seed);
    return NULL;
}

int main(int argc, char **argv)
{
    int others = argc > 1 ? atoi(argv[1]) : 0;
    for (int index = 0; index < others; index++)
        start_thread(churn_for_ever, index);
    say("ready");
    for (unsigned seed = 0;; answer_if_asked())
        for (int round = 0; round < 50; round++)
            churn(&seed);
}
