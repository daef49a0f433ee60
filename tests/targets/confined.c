/* Shuts itself in, as the argument says, and checks at each line that it has just the room that it had. */
#include <linux/filter.h>
#include <linux/seccomp.h>
#include <stddef.h>
#include <sys/prctl.h>
#include <sys/resource.h>

#include "target.h"

static void forbid(unsigned number, unsigned action)
{
    struct sock_filter filter[] = {
        BPF_STMT(BPF_LD | BPF_W | BPF_ABS, offsetof(struct seccomp_data, nr)),
        BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, number, 0, 1),
        BPF_STMT(BPF_RET | BPF_K, action),
        BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ALLOW),
    };
    CHECK(prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0) == 0);
    CHECK(prctl(PR_SET_SECCOMP, SECCOMP_MODE_FILTER, &(struct sock_fprog){4, filter}) == 0);
}

static void limit(int resource, rlim_t soft, bool hard_too)
{
    struct rlimit limits;
    getrlimit(resource, &limits);
    CHECK(setrlimit(resource, &(struct rlimit){soft, hard_too ? soft : limits.rlim_max}) == 0);
}

static int free_descriptors(void)
{
    int taken[64], count = 0;
    while ((taken[count] = dup(1)) >= 0)
        count++;
    for (int index = 0; index < count; index++)
        close(taken[index]);
    return count;
}

static bool can_map(size_t size)
{
    void *memory = mmap(NULL, size, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    return memory != MAP_FAILED && munmap(memory, size) == 0;
}

static void *sleep_under_own_filter(void *number)
{
    forbid((long)number, 0x80000000);
    say("ready");
    CHECK(poll(NULL, 0, 86400000) == 1);
    return NULL;
}

int main(int argc, char **argv)
{
    CHECK(argc >= 2);
    const char *how = argv[1];
    long number = argc > 2 ? atol(argv[2]) : 0, pages;
    if (is_command(how, "descriptors"))
        limit(RLIMIT_NOFILE, 3 + number, argc > 3);
    if (is_command(how, "address-space")) {
        CHECK(fscanf(fopen("/proc/self/statm", "r"), "%ld", &pages) == 1);
        limit(RLIMIT_AS, pages * PAGE + (1 << 20), argc > 3);
    }
    if (is_command(how, "no-write-execute") && prctl(65, 1, 0, 0, 0)) /* PR_SET_MDWE came with Linux 6.3 */
        forbid(SYS_mprotect, SECCOMP_RET_ERRNO | EPERM);
    if (is_command(how, "kills")) {
        forbid(number, 0x80000000);
        forbid(SYS_keyctl, SECCOMP_RET_ERRNO | EPERM);
    }
    if (is_command(how, "strict"))
        CHECK(prctl(PR_SET_SECCOMP, SECCOMP_MODE_STRICT) == 0);
    if (is_command(how, "thread-kills"))
        start_thread(sleep_under_own_filter, number);
    else
        say("ready");
    for (;; answer()) {
        if (is_command(next_command(), "forbid-munmap"))
            forbid(SYS_munmap, 0x80000000);
        CHECK(!is_command(how, "descriptors") || free_descriptors() == number);
        CHECK(!is_command(how, "address-space") || (can_map(1 << 19) && !can_map(2 << 20)));
    }
}
