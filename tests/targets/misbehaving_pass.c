/* A pass with bpftime's ABI. The name of the kernel that it is asked to patch says how it behaves. */
#include <dirent.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

void print_config(int capacity, char *out)
{
    puts("chatter");
    snprintf(out, capacity, "{\"name\": \"moody\", \"attach_points\": {\"includes\": [\"^kprobe/.*$\"]}}");
}

#define IS(mood) strstr(input, "\"to_patch_kernel\": \"" mood "\"")

int process_input(const char *input, int capacity, char *out)
{
    const char *ptx = strstr(input, "\"full_ptx\": \"") + 13;
    int length = strstr(ptx, "\", \"to_patch_kernel") - ptx, padding = IS("large") ? 3 << 20 : IS("endless") ? capacity : 0;
    fprintf(stderr, "last words\n");
    if (IS("crash"))
        raise(SIGSEGV);
    if (IS("overrun"))
        memset(out, ' ', capacity + 1);
    if (IS("exit"))
        exit(0);
    if (IS("orphan") && !fork()) {
        setsid();
        fprintf(stderr, "orphan %d\n", getpid());
        pause();
    }
    if (IS("hang") || IS("orphan"))
        for (signal(SIGTERM, SIG_IGN), close(1), close(2);;)
            pause();
    while (IS("flood"))
        printf("%999s\n", "last words");
    if (IS("greedy")) {
        void *volatile memory = malloc(3UL << 30);
        return memory ? 0 : 70;
    }
    if (IS("status")) {
        const char *status = getenv("STATUS");
        return atoi(status);
    }
    if (IS("junk") || IS("silent") || IS("list") || IS("keyless") || IS("prose")) {
        const char *reply = IS("list") ? "[]" : IS("keyless") ? "{}" : "{\"output_ptx\": \"hello\", \"modified\": true}";
        return snprintf(out, capacity, "%s", IS("junk") ? "\xff\033[2J" : IS("silent") ? "" : reply) < 0;
    }
    int descriptors = 0;
    for (DIR *folder = opendir("/proc/self/fd"); readdir(folder);)
        descriptors++;
    printf("{\"output_ptx\": \"printed, not returned\"}\n");
    snprintf(out, capacity, "{\"output_ptx\": \"%.*s%*s// %d descriptors, preload %s, audit %s, uid %d\"%s}", length, ptx,
             padding, "", descriptors - 3, getenv("LD_PRELOAD") ?: "none", getenv("LD_AUDIT") ?: "none", getuid(),
             IS("old") ? "" : IS("unmodified") ? ", \"modified\": false" : ", \"modified\": true");
    return 0;
}
