/* Calls libunmovable's functions three times each for each line of input, and says what they returned. */
#include "target.h"

int unmovable(int), versioned(int), versioned_old(int), picked(int);
__asm__(".symver versioned_old, versioned@V1");

int main(void)
{
    say("ready");
    for (;;) {
        int sum = 0, rounds = is_command(next_command(), "idle") ? 0 : 3;
        for (volatile int count = 0; count < rounds; count++)
#ifdef KEEPS_ADDRESS
        {
            int (*volatile kept)(int) = unmovable;
            sum += kept(1);
        }
#else
            sum += unmovable(1) + versioned(1) + versioned_old(1) + picked(0);
#endif
        say("ok %d", sum);
    }
}
