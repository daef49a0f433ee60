// Kernels that use string literals, and kernels that leave a literal's address where a later kernel could follow it.
#include <cassert>
#include <cstdio>

__device__ __noinline__ void say(const char *text) { printf("%s\n", text); }
__device__ __noinline__ void keep(const char **out, const char *text) { *out = text; }
__device__ __noinline__ const char *word(int n) { return n ? "some" : "none"; }

extern "C" {
__global__ void prints(int *out, int n)
{
    assert(n);
    say("hello");
    *out = printf("%s %d\n", "n is", n);
}
__global__ void reads(double *out, int n) { *out = "0123456789abcdef"[n] + sin(*out); }
__global__ void stores(const char **out, int n) { *out = (n ? "yes" : "no") + n; }
__global__ void swaps(unsigned long long *out) { atomicExch(out, (unsigned long long)"taken"); }
__global__ void passes_on(const char **out) { keep(out, "kept"); }
__global__ void is_given(const char **out, int n) { *out = word(n); }
}
