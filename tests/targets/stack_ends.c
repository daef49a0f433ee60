/* Spins with no stack left below it, and calls the hooked function with no stack left above it. */
#include "target.h"

int main(void)
{
    char *stack = guarded(4 * PAGE);
    say("ready");
    for (;; answer_if_asked()) {
        long spins = 1000000, result;
        __asm__ volatile("xchg %1, %%rsp; 1: dec %0; jnz 1b; xchg %1, %%rsp" : "+r"(spins), "+r"(stack)::"cc");
        __asm__ volatile("mov %%rsp, %%rbx; mov %1, %%rsp; call hooked; mov %%rbx, %%rsp"
                         : "=a"(result)
                         : "r"(stack + 4 * PAGE), "D"(5L)
                         : "rbx", "memory", "cc");
        CHECK(result == 16);
    }
}
