/* A simulated driver whose one call waits for a byte of input. */
#include <unistd.h>

int cuStreamSynchronize(void)
{
    char byte;
    return read(0, &byte, 1) - 1;
}
