/* An interposer: counts a job's kernel launches, and writes the count to a file at the detach.
 *
 *     cc -shared -fPIC -I"$(attachctl include-dir)" count_launches.c -o count_launches.so
 *     attachctl record PID --for 10s --lib count_launches.so --interpose --lib-arg /tmp/launches.txt
 */
#define _GNU_SOURCE
#include <attachd.h>
#include <dlfcn.h>
#include <stdatomic.h>
#include <stdio.h>

typedef int launch_function(void *, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned, void *,
                            void **, void **);

static launch_function *real_launch;
static atomic_long launches;
static FILE *output;

int attachd_on_attach(const char *path)
{
    real_launch = (launch_function *)dlsym(RTLD_NEXT, "cuLaunchKernel");
    output = real_launch ? fopen(path, "we") : NULL;
    return output ? 0 : 1;
}

int cuLaunchKernel(void *kernel, unsigned grid_x, unsigned grid_y, unsigned grid_z, unsigned block_x, unsigned block_y,
                   unsigned block_z, unsigned shared_bytes, void *stream, void **parameters, void **extra)
{
    launches++;
    return real_launch(kernel, grid_x, grid_y, grid_z, block_x, block_y, block_z, shared_bytes, stream, parameters,
                       extra);
}

int attachd_on_detach(void)
{
    if (output) {
        fprintf(output, "%ld\n", (long)launches);
        fclose(output);
    }
    return 0;
}
