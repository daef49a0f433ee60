/* The least that recording a call can cost: a preloaded wrapper with two rdtsc and a 32-byte record. */
#include <dlfcn.h>
#include <stdint.h>

#define RECORDS 1024

static long (*real)(long);
static __thread __attribute__((tls_model("initial-exec"))) struct {
    uint64_t next;
    volatile struct { uint64_t start, end, argument, result; } records[RECORDS];
} ring;

__attribute__((constructor)) static void find_real(void)
{
    real = dlsym(RTLD_NEXT, "empty");
}

long empty(long value)
{
    uint64_t start = __builtin_ia32_rdtsc();
    long result = real(value);
    uint64_t end = __builtin_ia32_rdtsc(), index = ring.next++ % RECORDS;
    ring.records[index].start = start;
    ring.records[index].end = end;
    ring.records[index].argument = value;
    ring.records[index].result = result;
    return result;
}
