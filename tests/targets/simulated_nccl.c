/* A simulated NCCL whose calls succeed, which the real one's do only on a GPU. */
#define SUCCEEDS(name) int name(void) { volatile int result = 0; return result; }

SUCCEEDS(pncclAllReduce) SUCCEEDS(ncclAllReduce) SUCCEEDS(ncclAllGather) SUCCEEDS(ncclSend)
