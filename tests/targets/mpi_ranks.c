/* Two ranks. For each line of input: 20 steps of collectives and messages, then a digest of the results.
 * On "hang", rank 0 stays out of the first collective until the next line. The argument names a FIFO. */
#include <dlfcn.h>
#include <mpi.h>

#include "target.h"

enum { COUNT = 100000 };

static uint64_t work(int rank)
{
    uint64_t digest = 0;
    for (int step = 0; step < 20; step++) {
        double *values = mmap(NULL, 16 * COUNT, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
        for (int index = 0; index < COUNT; index++)
            values[index] = 1.0 / (1 + index + step + rank);
        MPI_Allreduce(MPI_IN_PLACE, values, COUNT, MPI_DOUBLE, MPI_SUM, MPI_COMM_WORLD);
        /* The root's datatype is ignored here, and asking for its size would abort. */
        MPI_Gather(rank ? (void *)values : MPI_IN_PLACE, 10, rank ? MPI_DOUBLE : MPI_DATATYPE_NULL, values, 10, MPI_DOUBLE, 0,
                   MPI_COMM_WORLD);
        MPI_Datatype run;
        MPI_Type_contiguous(1 + step, MPI_DOUBLE, &run);
        MPI_Type_commit(&run);
        if (rank)
            MPI_Send(values, 1000, run, 0, 7, MPI_COMM_WORLD);
        else
            MPI_Recv(values + COUNT, 1000, run, 1, 7, MPI_COMM_WORLD, MPI_STATUS_IGNORE);
        MPI_Type_free(&run);
        for (int index = 0; index < 2 * COUNT; index++)
            digest = digest * 31 + ((uint64_t *)values)[index];
        munmap(values, 16 * COUNT);
    }
    return digest;
}

int main(int argc, char **argv)
{
    int rank, pid = getpid(), pids[2];
    MPI_Init(&argc, &argv);
    if (getenv("OMPI_MCA_memory")) { /* Open MPI does this itself once it finds an RDMA card */
        int (*open_framework)(void *, int) = dlsym(RTLD_DEFAULT, "mca_base_framework_open");
        CHECK(open_framework(dlsym(RTLD_DEFAULT, "opal_memory_base_framework"), 0) == 0);
    }
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    MPI_Gather(&pid, 1, MPI_INT, pids, 1, MPI_INT, 0, MPI_COMM_WORLD);
    if (rank == 0)
        say("ready %d %d", pids[0], pids[1]);
    for (;;) {
        /* Between lines the ranks wait outside MPI, so that the counts are exact. */
        int hang = rank == 0 && is_command(next_command(), "hang");
        if (rank == 0)
            CHECK(close(open(argv[1], O_WRONLY)) == 0);
        else
            CHECK(close(open(argv[1], O_RDONLY)) == 0);
        MPI_Bcast(&hang, 1, MPI_INT, 0, MPI_COMM_WORLD);
        if (hang && rank == 0)
            next_command();
        uint64_t digest = work(rank);
        if (rank == 0)
            say("ok %lx", digest);
    }
}
