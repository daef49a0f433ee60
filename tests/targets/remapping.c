/* For each line of input, four threads map, grow and unmap, and end with nothing. */
#include "target.h"

static pthread_barrier_t round_barrier;

static void *remap(void *unused)
{
    for (;; pthread_barrier_wait(&round_barrier)) {
        pthread_barrier_wait(&round_barrier);
        for (int round = 0; round < 3000; round++) {
            void *memory = mmap(NULL, 1 << 20, PROT_READ, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
            CHECK(munmap(mremap(memory, 1 << 20, 3 << 20, MREMAP_MAYMOVE), 3 << 20) == 0);
        }
    }
    return unused;
}

int main(void)
{
    pthread_barrier_init(&round_barrier, NULL, 5);
    for (int count = 0; count < 4; count++)
        start_thread(remap, 0);
    say("ready");
    for (;; say("ok")) {
        next_command();
        pthread_barrier_wait(&round_barrier);
        pthread_barrier_wait(&round_barrier);
    }
}
