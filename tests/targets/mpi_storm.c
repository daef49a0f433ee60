/* Reduces and sends to itself without a break, with datatypes that come and go. */
#include <mpi.h>

#include "target.h"

int main(int argc, char **argv)
{
    MPI_Init(&argc, &argv);
    say("ready");
    for (long round = 0;; round++, answer_if_asked()) {
        long sent[4] = {round, 1, 2, 3}, received[4] = {0};
        MPI_Datatype some;
        MPI_Type_contiguous(1 + round % 4, MPI_LONG, &some);
        MPI_Type_commit(&some);
        MPI_Sendrecv(sent, 1, some, 0, 0, received, 1, some, 0, 0, MPI_COMM_WORLD, MPI_STATUS_IGNORE);
        MPI_Type_free(&some);
        MPI_Allreduce(MPI_IN_PLACE, received, 4, MPI_LONG, MPI_SUM, MPI_COMM_WORLD);
        CHECK(!memcmp(sent, received, sizeof(long) * (1 + round % 4)));
    }
}
