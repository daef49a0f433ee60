/* A simulated driver with contexts, modules, streams and captures, which aborts where a real one would be harmed.
 *
 * Modules are PTX text. The job supplies `sim_execute`, which runs a kernel on the launching thread. Objects are never
 * freed, only marked dead, except that a module takes the place of the last one unloaded, so that handles are reused. */
#include <pthread.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

enum { INVALID_VALUE = 1, INVALID_CONTEXT = 201, INVALID_PTX = 218, INVALID_HANDLE = 400, NOT_FOUND = 500 };
enum { NOT_READY = 600, OUT_OF_RESOURCES = 701, DESTROYED = 709, CAPTURE_IMPLICIT = 906, INJECTED = 999 };
enum { SHARED = 1, REGISTERS = 4, PTX_VERSION = 5, DYNAMIC = 8, CARVEOUT = 9, ATTRIBUTES = 16, SHARED_LIMIT = 100 << 10 };
enum { PREFER_L1 = 2 };

struct context { int alive, device, retained, cache; unsigned long long id; };
struct stream { struct context *context; unsigned long long id; int capturing; long held; };
struct event { struct stream *stream; long held; };
struct function { char kind, name[128]; struct module *module; int attributes[ATTRIBUTES], parameters, cache; long held; };
struct module {
    int alive, functions, globals, ours, in_graph;
    struct context *context;
    unsigned long long context_id;
    char *ptx;
    struct function function[8];
    struct { char name[128]; size_t size; void *memory; } global[16];
};
struct library { char *ptx; struct module *loaded[8]; struct kernel { char kind, name[128]; struct library *library; } kernel; };
struct config { unsigned shape[7]; struct stream *stream; };

/* For the job to set. */
void (*sim_execute)(const char *ptx, const char *name, const unsigned *shape, void **parameters, void **extra, void *module);
char sim_failing[64];  /* this function fails, for launches only those of a module loaded with options */
int sim_loads_blocked; /* loading with options waits */
long sim_holding;      /* kernels launched while this is set keep running until it is cleared */
/* For the job to read. A module loaded with options counts as the rerouter's. */
long sim_launches[2], sim_our_modules, sim_streams_and_events, sim_register_limit, sim_captures_broken;
int sim_last_attributes[ATTRIBUTES];

static pthread_mutex_t lock = PTHREAD_RECURSIVE_MUTEX_INITIALIZER_NP;
static struct context primary[2] = {{.device = 0}, {.device = 1}};
static struct module *last_unloaded;
static unsigned long long last_id;
static long captures;
static _Thread_local struct context *stack[8];
static _Thread_local int depth, capture_mode;
static _Thread_local struct stream per_thread;
static struct stream legacy;

static void unlock(int *unused) { (void)unused, pthread_mutex_unlock(&lock); }
#define LOCKED __attribute__((cleanup(unlock), unused)) int locked = pthread_mutex_lock(&lock)
#define ENTER LOCKED; if (!strcmp(sim_failing, __func__)) return INJECTED
#define HARM_IF(condition) if (condition) fprintf(stderr, "harmed in %s: %s\n", __func__, #condition), abort()
#define CURRENT stack[depth]
#define IN_CONTEXT ENTER; if (!CURRENT || !CURRENT->alive) return INVALID_CONTEXT
#define UNSAFE_IN_CAPTURE sim_captures_broken += captures && capture_mode != 2

/* A fork must not find the lock held by a thread that the child lacks. */
int __register_atfork(void (*before)(void), void (*in_parent)(void), void (*in_child)(void), void *owner);
static void before_fork(void) { pthread_mutex_lock(&lock); }
static void in_parent(void) { pthread_mutex_unlock(&lock); }
static void in_child(void) { lock = (pthread_mutex_t)PTHREAD_RECURSIVE_MUTEX_INITIALIZER_NP; }
__attribute__((constructor)) static void prepare_for_forks(void) { __register_atfork(before_fork, in_parent, in_child, NULL); }

static int is_running(long held) { return held && held == __atomic_load_n(&sim_holding, __ATOMIC_SEQ_CST); }
static int is_alive(struct module *m) { return m->alive && m->context->alive && m->context->id == m->context_id; }

static struct stream *resolve(struct stream *stream)
{
    if ((uintptr_t)stream > 2)
        return stream;
    stream = (uintptr_t)stream == 2 ? &per_thread : &legacy;
    stream->id = stream->id ?: ++last_id;
    stream->context = CURRENT;
    return stream;
}

static void begin(struct context *context) { context->alive = 1, context->id = ++last_id; }
int cuCtxCreate_v2(struct context **made, unsigned flags, int device)
{
    ENTER;
    (void)flags, begin(CURRENT = *made = calloc(1, sizeof **made));
    return (*made)->device = device, 0;
}
int cuCtxDestroy_v2(struct context *context) { ENTER; context->alive = 0; return 0; }
int cuCtxFromGreenCtx(void **context, void *green) { ENTER; *context = green; return 0; }
int cuCtxSetCurrent(struct context *context) { ENTER; CURRENT = context; return 0; }
int cuCtxGetCurrent(struct context **context) { ENTER; *context = CURRENT; return 0; }
int cuCtxGetDevice(int *device) { IN_CONTEXT; *device = CURRENT->device; return 0; }
int cuCtxPushCurrent_v2(struct context *context) { ENTER; HARM_IF(!context->alive); stack[++depth] = context; return 0; }
int cuCtxPopCurrent_v2(struct context **context) { ENTER; HARM_IF(!depth); *context = stack[depth--]; return 0; }
int cuCtxGetId(struct context *context, unsigned long long *id)
{
    ENTER;
    if (!context)
        return INVALID_CONTEXT;
    HARM_IF(!context->alive && context != &primary[context->device]); /* its memory would have been freed */
    return *id = context->id, context->alive ? 0 : DESTROYED;
}
int cuDevicePrimaryCtxRetain(struct context **context, int device)
{
    ENTER;
    if (!(*context = &primary[device])->alive)
        begin(*context);
    return primary[device].retained++, 0;
}
int cuDevicePrimaryCtxRelease_v2(int device) { ENTER; primary[device].alive &= --primary[device].retained > 0; return 0; }
int cuDevicePrimaryCtxReset_v2(int device) { ENTER; primary[device].alive = 0; return 0; }
int cuDevicePrimaryCtxGetState(int device, unsigned *flags, int *active) { ENTER; *flags = 0, *active = primary[device].alive; return 0; }
int cuDeviceGetAttribute(int *value, int attribute, int device) { ENTER; (void)device, *value = 2; return attribute != 16; }
int cuThreadExchangeStreamCaptureMode(int *mode) { ENTER; int old = capture_mode; capture_mode = *mode, *mode = old; return 0; }

static int occurrences(const char *from, const char *to, const char *word)
{
    int found = 0;
    while ((from = strstr(from, word)) && from++ < to)
        found++;
    return found;
}

static int load(struct module **loaded, const char *ptx, int ours)
{
    const char *target = strstr(ptx, ".target sm_");
    if (!target)
        return INVALID_PTX;
    struct module *module = !ours && last_unloaded ? last_unloaded : malloc(sizeof *module);
    last_unloaded = ours ? last_unloaded : NULL;
    *module = (struct module){.alive = 1, .ours = ours, .context = CURRENT, .context_id = CURRENT->id, .ptx = strdup(ptx)};
    for (const char *at = ptx; (at = strstr(at, ".entry ")); at++) {
        struct function *function = &module->function[module->functions++];
        int shared = strstr(ptx, ".shared .align 8 .u64") ? 16 : 0;
        *function = (struct function){.kind = 'F', .module = module, .parameters = occurrences(at, strchr(at, ')'), ".param"),
            .attributes = {1024, shared, [REGISTERS] = 36, atoi(target + 11), [DYNAMIC] = (48 << 10) - shared, [CARVEOUT] = -1}};
        sscanf(at, ".entry %127[^( \n]", function->name);
    }
    for (const char *at = ptx; (at = strstr(at, ".global .align ")); at++) {
        typeof(module->global[0]) *global = &module->global[module->globals++];
        size_t bits = 8, length = 1;
        sscanf(at, ".global .align %*d .%*c%zu %127[^[;][%zu", &bits, global->name, &length);
        global->memory = calloc(1, global->size = bits / 8 * length);
    }
    sim_our_modules += ours;
    return *loaded = module, 0;
}
int cuModuleLoadData(struct module **module, const char *ptx) { IN_CONTEXT; return load(module, ptx, 0); }
int cuModuleLoadDataEx(struct module **module, const char *ptx, unsigned count, int *options, void **values)
{
    while (__atomic_load_n(&sim_loads_blocked, __ATOMIC_SEQ_CST))
        usleep(1000);
    for (unsigned index = 0; index < count; index++)
        if (options[index] == 0)
            sim_register_limit = (long)values[index];
        else if (options[index] == 5 && !strcmp(sim_failing, __func__))
            strcpy(values[index], "simulated \033[31mcomplaint");
    IN_CONTEXT;
    UNSAFE_IN_CAPTURE;
    return load(module, ptx, 1);
}
int cuModuleUnload(struct module *module)
{
    IN_CONTEXT;
    UNSAFE_IN_CAPTURE;
    HARM_IF(!is_alive(module) || module->context != CURRENT || (module->ours && module->in_graph));
    for (int index = 0; index < module->functions; index++)
        HARM_IF(is_running(module->function[index].held));
    sim_our_modules -= module->ours;
    last_unloaded = module->ours ? last_unloaded : module;
    return module->alive = 0;
}
int cuModuleGetFunctionCount(unsigned *count, struct module *module) { ENTER; HARM_IF(!is_alive(module)); *count = module->functions; return 0; }
int cuModuleGetFunction(struct function **function, struct module *module, const char *name)
{
    ENTER;
    for (*function = module->function; *function < module->function + module->functions; ++*function)
        if (!strcmp((*function)->name, name))
            return 0;
    return NOT_FOUND;
}
void *sim_global(struct module *module, const char *name, size_t *size)
{
    for (int index = 0; index < module->globals; index++)
        if (!strcmp(module->global[index].name, name))
            return *size = module->global[index].size, module->global[index].memory;
    return NULL;
}
int cuModuleGetGlobal_v2(void **address, size_t *size, struct module *module, const char *name)
{
    ENTER;
    return (*address = sim_global(module, name, size)) ? 0 : NOT_FOUND;
}

int cuLibraryLoadData(struct library **library, const char *ptx) { ENTER; (*library = calloc(1, sizeof **library))->ptx = strdup(ptx); return 0; }
int cuLibraryGetKernel(struct kernel **kernel, struct library *library, const char *name)
{
    ENTER;
    *(*kernel = &library->kernel) = (struct kernel){.kind = 'K', .library = library};
    return strcpy(library->kernel.name, name), 0;
}
int cuKernelGetLibrary(struct library **library, struct kernel *kernel) { ENTER; *library = kernel->library; return 0; }
int cuKernelGetFunction(struct function **function, struct kernel *kernel)
{
    IN_CONTEXT;
    struct module **module = kernel->library->loaded;
    while (*module && (*module)->context_id != CURRENT->id)
        module++;
    return (*module ? 0 : load(module, kernel->library->ptx, 0)) ?: cuModuleGetFunction(function, *module, kernel->name);
}
int cuLibraryUnload(struct library *library)
{
    ENTER;
    for (struct module **module = library->loaded; *module; module++)
        (last_unloaded = *module)->alive = 0;
    return 0;
}
int cuKernelGetName(const char **name, struct kernel *kernel) { ENTER; *name = kernel->name; return kernel->kind == 'K' ? 0 : INVALID_HANDLE; }

#define OF_FUNCTION ENTER; if (function->kind != 'F') return INVALID_HANDLE; HARM_IF(!is_alive(function->module))
int cuFuncGetName(const char **name, struct function *function) { OF_FUNCTION; *name = function->name; return 0; }
int cuFuncGetModule(struct module **module, struct function *function) { OF_FUNCTION; *module = function->module; return 0; }
int cuFuncGetParamInfo(struct function *function, size_t index, size_t *offset, size_t *size)
{
    OF_FUNCTION;
    return *offset = 8 * index, *size = 8, index < (size_t)function->parameters ? 0 : INVALID_VALUE;
}
int cuFuncGetAttribute(int *value, int attribute, struct function *function)
{
    OF_FUNCTION;
    return attribute < ATTRIBUTES ? *value = function->attributes[attribute], 0 : INVALID_VALUE;
}
int cuFuncSetAttribute(struct function *function, int attribute, int value)
{
    OF_FUNCTION;
    if (attribute < DYNAMIC || attribute >= ATTRIBUTES || (attribute == DYNAMIC && value + function->attributes[SHARED] > SHARED_LIMIT))
        return INVALID_VALUE;
    return function->attributes[attribute] = value, 0;
}
int cuCtxSetCacheConfig(int config) { IN_CONTEXT; CURRENT->cache = config; return 0; }
int cuFuncSetCacheConfig(struct function *function, int config) { OF_FUNCTION; function->cache = config; return 0; }
int cuOccupancyMaxActiveBlocksPerMultiprocessor(int *blocks, struct function *function, int threads, size_t shared)
{
    OF_FUNCTION;
    int room = (function->cache ?: function->module->context->cache) == PREFER_L1 ? SHARED_LIMIT / 2 : SHARED_LIMIT;
    int by_memory = room / (shared + function->attributes[SHARED] ?: 1), by_threads = 2048 / (threads ?: 1);
    return *blocks = by_memory < by_threads ? by_memory : by_threads, 0;
}

int cuStreamCreate(struct stream **stream, unsigned flags)
{
    IN_CONTEXT;
    *(*stream = malloc(sizeof **stream)) = (struct stream){.context = CURRENT, .id = ++last_id};
    return sim_streams_and_events += flags, 0; /* the job's own are blocking ones */
}
int cuStreamDestroy_v2(struct stream *stream) { IN_CONTEXT; HARM_IF(stream->context != CURRENT); return sim_streams_and_events--, 0; }
int cuStreamGetCtx(struct stream *stream, struct context **context) { IN_CONTEXT; *context = resolve(stream)->context; return 0; }
int cuStreamGetId(struct stream *stream, unsigned long long *id) { IN_CONTEXT; *id = resolve(stream)->id; return 0; }
int cuStreamSynchronize(struct stream *stream) { IN_CONTEXT; UNSAFE_IN_CAPTURE; HARM_IF(is_running(resolve(stream)->held)); return 0; }
int cuStreamBeginCapture_v2(struct stream *stream) { IN_CONTEXT; resolve(stream)->capturing = 1, captures++; return 0; }
int cuStreamEndCapture(struct stream *stream) { IN_CONTEXT; resolve(stream)->capturing = 0, captures--; return 0; }
int cuStreamIsCapturing(struct stream *stream, int *status)
{
    IN_CONTEXT;
    return *status = resolve(stream)->capturing, resolve(stream) == &legacy && captures ? CAPTURE_IMPLICIT : 0;
}
int cuMemcpyDtoHAsync_v2(void *to, void *from, size_t size, struct stream *stream)
{
    IN_CONTEXT;
    UNSAFE_IN_CAPTURE;
    HARM_IF((uintptr_t)stream <= 2 || stream->context != CURRENT);
    return memcpy(to, from, size), 0;
}
int cuEventCreate(struct event **event, unsigned flags) { IN_CONTEXT; (void)flags, *event = calloc(1, sizeof **event); return sim_streams_and_events++, 0; }
int cuEventDestroy_v2(struct event *event) { IN_CONTEXT; free(event); return sim_streams_and_events--, 0; }
int cuEventRecord(struct event *event, struct stream *stream) { IN_CONTEXT; HARM_IF(resolve(stream)->capturing); event->held = resolve(stream)->held; return 0; }
int cuEventQuery(struct event *event) { IN_CONTEXT; UNSAFE_IN_CAPTURE; return is_running(event->held) ? NOT_READY : 0; }

static int launch(struct function *function, struct config config, int is_per_thread, void **parameters, void **extra)
{
    IN_CONTEXT;
    struct stream *stream = resolve(config.stream ?: (void *)(uintptr_t)(is_per_thread ? 2 : 1));
    if (!function)
        return INVALID_HANDLE;
    if (function->kind == 'K') {
        stack[++depth] = stream->context;
        int error = cuKernelGetFunction(&function, (struct kernel *)function);
        if (depth--, error)
            return error;
    }
    struct module *module = function->module;
    HARM_IF(!is_alive(module) || module->context != stream->context);
    if (module->ours && !strcmp(sim_failing, "launches"))
        return OUT_OF_RESOURCES;
    if (config.shape[6] > (unsigned)function->attributes[DYNAMIC] || !config.shape[0] || !parameters == !extra)
        return INVALID_VALUE;
    sim_launches[module->ours]++;
    memcpy(sim_last_attributes, function->attributes, sizeof sim_last_attributes);
    module->in_graph |= stream->capturing;
    if (stream->capturing)
        return 0;
    if (sim_holding)
        function->held = stream->held = sim_holding;
    if (sim_execute)
        sim_execute(module->ptx, function->name, config.shape, parameters, extra, module);
    return 0;
}

#define SHAPE unsigned a, unsigned b, unsigned c, unsigned d, unsigned e, unsigned f, unsigned shared, struct stream *stream
#define CONFIG (struct config){{a, b, c, d, e, f, shared}, stream}
#define LAUNCHES(suffix, is_per_thread) \
    int cuLaunchKernel##suffix(void *function, SHAPE, void **parameters, void **extra) \
    { return launch(function, CONFIG, is_per_thread, parameters, extra); } \
    int cuLaunchCooperativeKernel##suffix(void *function, SHAPE, void **parameters) \
    { return launch(function, CONFIG, is_per_thread, parameters, NULL); } \
    int cuLaunchKernelEx##suffix(struct config *config, void *function, void **parameters, void **extra) \
    { return config ? launch(function, *config, is_per_thread, parameters, extra) : INVALID_VALUE; }
LAUNCHES(, 0)
LAUNCHES(_ptsz, 1)
