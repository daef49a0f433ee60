/* For each line of input, makes every kind of call that `mem` knows, directly and through malloc. */
#include <malloc.h>
#include <sys/shm.h>

#include "target.h"

#define ANONYMOUS (MAP_PRIVATE | MAP_ANONYMOUS)

static int segment(size_t size)
{
    int id = shmget(IPC_PRIVATE, size, 0600);
    CHECK(id >= 0);
    return id;
}

static char *attach_segment(size_t size, void *where, int flags)
{
    int id = segment(size);
    char *address = shmat(id, where, flags);
    CHECK(address != (char *)-1 && shmctl(id, IPC_RMID, NULL) == 0);
    return address;
}

KEPT void *leak_pages(size_t pages)
{
    char *volatile memory = mmap(NULL, pages * PAGE, PROT_READ, ANONYMOUS, -1, 0);
    return memory;
}

static void *use_heap(void *unused)
{
    void *volatile block = malloc(100);
    free(block);
    return unused;
}

int main(void)
{
    char *earlier = attach_segment(3 * PAGE, NULL, 0);
    mallopt(M_MMAP_THRESHOLD, 1 << 20);
    say("ready");
    next_command();

    char *area = mmap(NULL, 64 * PAGE, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
    CHECK(mmap(area + PAGE, 2 * PAGE, PROT_READ, ANONYMOUS | MAP_FIXED, -1, 0) == area + PAGE);
    CHECK(madvise(area + 4 * PAGE, PAGE, MADV_WILLNEED) == 0 && madvise(area + 5 * PAGE, PAGE, MADV_DONTNEED) == 0);
    CHECK(madvise(area + 6 * PAGE, PAGE, MADV_REMOVE) == 0 && madvise(area + PAGE, PAGE, MADV_FREE) == 0);
    CHECK(mremap(area + PAGE, 2 * PAGE, 3 * PAGE, MREMAP_MAYMOVE | MREMAP_FIXED, area + 10 * PAGE) == area + 10 * PAGE);
    CHECK(attach_segment(5 * PAGE + 1, area + 20 * PAGE, SHM_REMAP) == area + 20 * PAGE && shmdt(area + 20 * PAGE) == 0);
    CHECK(shmdt(earlier) == 0 && munmap(area + 1, PAGE) == -1 && munmap(area + 40 * PAGE, 24 * PAGE) == 0);
    char *top = sbrk(8 * PAGE);
    CHECK(sbrk(-3 * PAGE) == top + 8 * PAGE);
    say("ok %lu %lu %lu", (uintptr_t)area, (uintptr_t)earlier, (uintptr_t)top);

    next_command();
    leak_pages(1000);
    void *volatile block = malloc(4 << 20);
    block = realloc(block, 9 << 20);
    free(block);
    for (int count = 0; count < 20; count++)
        block = malloc(100000);
    pthread_join(start_thread(use_heap, 0), NULL);
    say("ok");
    next_command();
}
