/* A simulated driver whose one call waits for as many microseconds as its stream's number. */
#include <unistd.h>

int cuStreamSynchronize(long stream)
{
    return usleep(stream);
}
