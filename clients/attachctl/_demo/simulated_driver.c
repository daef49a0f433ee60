/* A stand-in for libcuda.so.1, for the demo and the tests on machines without a GPU.
 *
 * It has one device, whose memory is the host's, and one kernel, `add_one(uint32_t *values, uint32_t count)`,
 * which runs on the calling thread. It shares only names and prototypes with NVIDIA's driver.
 */
#include <stdint.h>
#include <stdlib.h>
#include <string.h>

enum { SUCCESS = 0, INVALID_VALUE = 1, OUT_OF_MEMORY = 2, INVALID_HANDLE = 400, NOT_FOUND = 500 };

static char context, module, add_one;
static _Thread_local void *current_context;

int cuInit(unsigned flags)
{
    return flags ? INVALID_VALUE : SUCCESS;
}

int cuDriverGetVersion(int *version)
{
    *version = 13000;
    return SUCCESS;
}

int cuDeviceGet(int *device, int ordinal)
{
    *device = 0;
    return ordinal ? INVALID_VALUE : SUCCESS;
}

int cuDeviceGetName(char *name, int size, int device)
{
    static const char simulated[] = "simulated device";
    if (device || size < (int)sizeof simulated)
        return INVALID_VALUE;
    memcpy(name, simulated, sizeof simulated);
    return SUCCESS;
}

int cuDevicePrimaryCtxRetain(void **retained, int device)
{
    *retained = &context;
    return device ? INVALID_VALUE : SUCCESS;
}

int cuCtxSetCurrent(void *wanted)
{
    current_context = wanted;
    return SUCCESS;
}

int cuModuleLoadData(void **loaded, const void *image)
{
    *loaded = &module;
    return image ? SUCCESS : INVALID_VALUE;
}

int cuModuleGetFunction(void **function, void *from, const char *name)
{
    if (from != &module || strcmp(name, "add_one"))
        return NOT_FOUND;
    *function = &add_one;
    return SUCCESS;
}

int cuFuncGetName(const char **name, void *function)
{
    *name = "add_one";
    return function == &add_one ? SUCCESS : INVALID_HANDLE;
}

int cuMemAlloc_v2(void **address, size_t size)
{
    if (!size)
        return INVALID_VALUE;
    *address = malloc(size);
    return *address ? SUCCESS : OUT_OF_MEMORY;
}

int cuMemFree_v2(void *address)
{
    free(address);
    return SUCCESS;
}

int cuMemcpy(void *destination, const void *source, size_t size)
{
    if (!destination || !source)
        return INVALID_VALUE;
    memmove(destination, source, size);
    return SUCCESS;
}

/* Like the real driver's, these entries use another entry. */
int cuMemcpyHtoD_v2(void *destination, const void *source, size_t size)
{
    int (*volatile copy)(void *, const void *, size_t) = cuMemcpy;
    return copy(destination, source, size);
}

int cuMemcpyDtoH_v2(void *destination, const void *source, size_t size)
{
    int (*volatile copy)(void *, const void *, size_t) = cuMemcpy;
    return copy(destination, source, size) ? INVALID_VALUE : SUCCESS;
}

int cuLaunchKernel(void *function, unsigned grid_x, unsigned grid_y, unsigned grid_z, unsigned block_x,
                   unsigned block_y, unsigned block_z, unsigned shared_bytes, void *stream, void **parameters,
                   void **extra)
{
    (void)shared_bytes, (void)stream;
    if (function != &add_one)
        return INVALID_HANDLE;
    if (!parameters || extra || grid_y * grid_z * block_y * block_z != 1)
        return INVALID_VALUE;
    uint32_t *values = *(uint32_t **)parameters[0], count = *(uint32_t *)parameters[1];
    for (uint64_t index = 0; index < count && index < (uint64_t)grid_x * block_x; index++)
        values[index]++;
    return SUCCESS;
}

int cuCtxSynchronize(void)
{
    enum { INVALID_CONTEXT = 201 };
    return current_context == &context ? SUCCESS : INVALID_CONTEXT;
}

int cuGetProcAddress_v2(const char *name, void **function, int version, uint64_t flags, int *status)
{
    (void)version, (void)flags;
#define ENTRY(name) {#name, name}
#define ENTRY_V2(name) {#name, name##_v2}
    static const struct { const char *name; void *function; } entries[] = {
        ENTRY(cuInit), ENTRY(cuDriverGetVersion), ENTRY(cuDeviceGet), ENTRY(cuDeviceGetName),
        ENTRY(cuDevicePrimaryCtxRetain), ENTRY(cuCtxSetCurrent), ENTRY(cuModuleLoadData),
        ENTRY(cuModuleGetFunction), ENTRY_V2(cuMemAlloc), ENTRY_V2(cuMemFree), ENTRY(cuMemcpy),
        ENTRY_V2(cuMemcpyHtoD), ENTRY_V2(cuMemcpyDtoH), ENTRY(cuLaunchKernel), ENTRY(cuCtxSynchronize),
        ENTRY_V2(cuGetProcAddress),
    };
    *function = NULL;
    for (size_t index = 0; index < sizeof entries / sizeof *entries; index++)
        if (!strcmp(name, entries[index].name))
            *function = entries[index].function;
    if (status)
        *status = !*function;
    return SUCCESS;
}
