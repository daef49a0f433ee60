/* All that the interposer's C needs from the processor and the kernel. */
#pragma once
#include <stdint.h>

#define PAGE_SIZE 4096

enum { SYS_RT_SIGPROCMASK = 14, SYS_SHMCTL = 31, SYS_GETPID = 39, SYS_GETTID = 186 };

/* The job's errno is the C library's affair, and so stays as it is. */
static inline long system_call(long number, long first, long second, long third, long fourth)
{
    register long r10 __asm__("r10") = fourth;
    __asm__ volatile("syscall" : "+a"(number) : "D"(first), "S"(second), "d"(third), "r"(r10) : "rcx", "r11", "memory");
    return number;
}

static inline uint64_t ticks(void)
{
    return __builtin_ia32_rdtsc();
}

static inline uint64_t thread_pointer(void)
{
    uint64_t pointer;
    __asm__ volatile("mov %%fs:0, %0" : "=r"(pointer));
    return pointer;
}
