// One rank of an iterative MPI solver whose faults can be switched on and off. It obeys and fills a folder as
// ddp_job.py does.
#include <malloc.h>
#include <mpi.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

enum { LENGTH = 1024 };
static int rank;
static char fault[32], whose[32];
static double size;
static long stop_at;
static void **kept;  // a list

static void read_orders(void) {
    FILE *file = fopen("orders", "r");
    if (!file || fscanf(file, "{\"fault\": \"%31[^\"]\", \"rank\": %31[^,], \"size\": %lf, \"stop_at\": %ld", fault,
                        whose, &size, &stop_at) != 4)
        abort();
    fclose(file);
}

static int has(const char *name) { return !strcmp(fault, name) && (whose[0] == '"' || atoi(whose) == rank); }

static void tell(const char *name, const char *text) {
    char hidden[64];
    snprintf(hidden, sizeof hidden, ".%s-%d", name, rank);
    FILE *file = fopen(hidden, "w");
    fputs(text, file);
    fclose(file);
    rename(hidden, hidden + 1);
}

__attribute__((noinline)) void spin_for_ever(void) {
    for (; has("spin"); read_orders())
        for (volatile int i = 0; i < 10000000; i++) {}
}

static void misbehave(void) {
    if (has("straggler")) usleep(size * 1e6);
    if (has("leak")) {
        void **block = memset(malloc(size), 1, size);
        *block = kept;
        kept = block;
    }
    while (kept && !has("leak")) {
        void **next = *kept;
        free(kept);
        if (!(kept = next)) malloc_trim(0);  // or the next leak would only refill this one's pages
    }
    if (has("hang") || has("spin")) tell("stuck", fault);
    for (; has("hang"); read_orders()) usleep(200000);
    spin_for_ever();
}

int main(int count, char **arguments) {
    static double weights[LENGTH], gradient[LENGTH];
    char text[64];
    MPI_Init(&count, &arguments);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    if (chdir(arguments[1])) abort();
    for (long step = 1; !stop_at || step <= stop_at; step++) {
        read_orders();
        for (int i = 0; i < LENGTH; i++) gradient[i] = (step * 31 + i * 7 + rank) % 13 - weights[i];
        usleep(1e6 * atof(getenv("DEVICE_SECONDS") ?: "0.03"));  // stands for a GPU's work
        misbehave();
        MPI_Allreduce(MPI_IN_PLACE, gradient, LENGTH, MPI_DOUBLE, MPI_SUM, MPI_COMM_WORLD);
        for (int i = 0; i < LENGTH; i++) weights[i] += 0.001 * gradient[i];
        snprintf(text, sizeof text, "%d %ld", getpid(), step);
        tell("rank", text);
    }
    double digest = 0;
    for (int i = 0; i < LENGTH; i++) digest += (i + 1) * weights[i];
    snprintf(text, sizeof text, "%a", digest);
    tell("weights", text);
    return MPI_Finalize();
}
