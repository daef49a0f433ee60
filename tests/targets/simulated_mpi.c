/* A simulated MPI with MPICH's 32-bit handles. A datatype is its size, and asking about a freed one aborts. */
#include <stdlib.h>

static int freed;

int PMPI_Allreduce(void)
{
    return 0;
}

int PMPI_Type_size(int type, int *size)
{
    if (type == freed)
        abort();
    *size = type;
    return 0;
}

int MPI_Type_free(int *type)
{
    freed = *(volatile int *)type;
    return 0;
}

/* The buffer stands for what other threads do while this one waits. */
int MPI_Send(void (*meanwhile)(void))
{
    volatile int result = 0;
    if (meanwhile)
        meanwhile();
    return result;
}
