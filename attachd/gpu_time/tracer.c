/* Subscribes to CUPTI, and passes on when each kernel and copy ran, and which call launched it. */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <errno.h>
#include <pthread.h>
#include <stdbool.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <time.h>
#include <unistd.h>

#include "../include/attachd.h"
#include "channel.h"
#include "cupti.h"

#define BUFFER_BYTES (1 << 20)
#define FLUSH_MILLISECONDS 100
#define KNOWN_NAMES 32768
#define LOAD(place) __atomic_load_n(&(place), __ATOMIC_ACQUIRE)
#define STORE(place, value) __atomic_store_n(&(place), value, __ATOMIC_RELEASE)

static const uint32_t KINDS[] = {KIND_CONCURRENT_KERNEL, KIND_MEMCPY, KIND_MEMSET, KIND_PEER_MEMCPY};

#define DECLARE(name, ...) static int (*name)(__VA_ARGS__);
CUPTI_FUNCTIONS(DECLARE)

static pthread_mutex_t writing = PTHREAD_MUTEX_INITIALIZER;
static struct channel *channel; /* NULL once we have left */
static uint64_t known_names[KNOWN_NAMES], head, name_bytes;
static void *subscriber;
static pid_t job;
static bool must_finalize, is_finalized;

static uint64_t now_ns(void)
{
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return (uint64_t)now.tv_sec * 1000000000 + (uint64_t)now.tv_nsec;
}

/* In a fork the lock may be held for ever, and the channel is the parent's. */
static bool begin_writing(void)
{
    if (getpid() != job)
        return false;
    pthread_mutex_lock(&writing);
    if (channel)
        return true;
    pthread_mutex_unlock(&writing);
    return false;
}

static void put(struct event event, struct activity activity)
{
    if (head - LOAD(channel->tail) >= CHANNEL_EVENTS) {
        channel->dropped++;
        return;
    }
    memcpy(event.arguments, &activity, sizeof activity);
    channel->events[head % CHANNEL_EVENTS] = event;
    STORE(channel->head, ++head);
}

/* By its text, since the address of a name may serve another after a module is unloaded. The top bits keep the
 * number clear of the driver's handles. */
static uint64_t kernel_called(const char *name)
{
    uint64_t kernel = 0xcbf29ce484222325, length = 0;
    for (; name && name[length]; length++)
        kernel = (kernel ^ (uint8_t)name[length]) * 0x100000001b3;
    kernel |= 0xffff800000000000;
    uint64_t *known = &known_names[kernel % KNOWN_NAMES], size = sizeof(struct name) + (length + 7) / 8 * 8;
    if (length && *known != kernel && size <= NAME_BYTES - name_bytes) {
        *known = kernel;
        memcpy(channel->names + name_bytes, &(struct name){kernel, length}, sizeof(struct name));
        memcpy(channel->names + name_bytes + sizeof(struct name), name, length);
        STORE(channel->name_bytes, name_bytes += size);
    }
    return kernel;
}

static void put_span(uint16_t hook, uint64_t start, uint64_t end, uint64_t to_our_clock, struct activity activity)
{
    if (!start || end < start) /* it had not finished at the last flush, or the device had no room for its times */
        channel->dropped++;
    else
        put((struct event){.start = start + to_our_clock, .duration = end - start, .hook = hook}, activity);
}

static void put_record(const void *record, uint64_t to_our_clock)
{
    const struct kernel_record *kernel = record;
    const struct transfer_record *transfer = record;
    if (kernel->kind == KIND_CONCURRENT_KERNEL) {
        struct activity activity = {kernel_called(kernel->name), kernel->stream, kernel->device, kernel->correlation};
        put_span(ON_KERNEL, kernel->start, kernel->end, to_our_clock, activity);
    } else if (transfer->kind == KIND_MEMCPY || transfer->kind == KIND_MEMSET || transfer->kind == KIND_PEER_MEMCPY) {
        uint32_t correlation = transfer->kind == KIND_PEER_MEMCPY ? transfer->peer_correlation : transfer->correlation;
        struct activity activity = {transfer->bytes, transfer->stream, transfer->device, correlation};
        put_span(transfer->kind == KIND_MEMSET ? ON_MEMSET : ON_COPY, transfer->start, transfer->end, to_our_clock, activity);
    }
}

static void give_buffer(uint8_t **buffer, size_t *size, size_t *most_records)
{
    *buffer = calloc(1, BUFFER_BYTES);
    *size = *buffer ? BUFFER_BYTES : 0;
    *most_records = 0;
}

/* The tightest of a few readings, since any one may have been preempted. */
static uint64_t distance_to_our_clock(void)
{
    uint64_t distance = 0, tightest = UINT64_MAX;
    for (int reading = 0; reading < 4; reading++) {
        uint64_t theirs = 0, before = now_ns();
        int failure = cuptiGetTimestamp(&theirs);
        uint64_t width = now_ns() - before;
        if (!failure && width < tightest)
            tightest = width, distance = before + width / 2 - theirs;
    }
    return distance;
}

/* CUPTI is never called with our lock held: its threads call us with theirs. */
static void take_buffer(void *context, uint32_t stream, uint8_t *buffer, size_t size, size_t filled)
{
    (void)size;
    uint64_t to_our_clock = distance_to_our_clock();
    for (void *record = NULL; filled && cuptiActivityGetNextRecord(buffer, filled, &record) == 0 && begin_writing();) {
        put_record(record, to_our_clock);
        pthread_mutex_unlock(&writing);
    }
    size_t dropped = 0;
    if (cuptiActivityGetNumDroppedRecords(context, stream, &dropped) == 0 && begin_writing()) {
        channel->dropped += dropped;
        pthread_mutex_unlock(&writing);
    }
    free(buffer);
}

static bool starts_device_work(const char *function)
{
    static const char *const prefixes[] = {"cuLaunch", "cuGraphLaunch", "cuMemcpy", "cuMemset"};
    for (size_t index = 0; function && index < sizeof prefixes / sizeof *prefixes; index++)
        if (!strncmp(function, prefixes[index], strlen(prefixes[index])))
            return true;
    return false;
}

static void note_launch(const struct api_call *call)
{
    uint64_t now = now_ns();
    if (call->site == SITE_ENTER) {
        *call->scratch = now;
    } else if (*call->scratch && *call->scratch <= now && begin_writing()) { /* not one that began before we came */
        struct event event = {.start = *call->scratch, .duration = now - *call->scratch, .hook = ON_LAUNCH};
        event.thread = (uint32_t)syscall(SYS_gettid);
        event.result = call->result ? *call->result : 0;
        put(event, (struct activity){.correlation = call->correlation});
        pthread_mutex_unlock(&writing);
    }
}

/* CUPTI prescribes that each thread which leaves a CUDA call during the teardown enters cuptiFinalize. */
static void on_call(void *unused, uint32_t domain, uint32_t id, const struct api_call *call)
{
    (void)unused, (void)id;
    int saved_errno = errno;
    if (domain != DOMAIN_DRIVER && domain != DOMAIN_RUNTIME)
        return;
    if (LOAD(must_finalize)) {
        if (call->site == SITE_EXIT && !LOAD(is_finalized) && getpid() == job && cuptiFinalize() == 0)
            STORE(is_finalized, true);
    } else if (domain == DOMAIN_DRIVER && starts_device_work(call->function)) {
        note_launch(call);
    }
    errno = saved_errno;
}

static int find_cupti(void **library)
{
    if (!(*library = dlopen(*channel->cupti ? channel->cupti : NULL, RTLD_LAZY | RTLD_NOLOAD)))
        return NO_CUPTI;
#define FIND(name, ...) \
    if (!(name = dlsym(*library, #name))) \
        return UNKNOWN_VERSION;
    CUPTI_FUNCTIONS(FIND)
    return 0;
}

int attachd_on_attach(const char *address)
{
    channel = (struct channel *)strtoull(address, NULL, 16);
    job = getpid();
    void *library, *subscribed = NULL;
    int failure = find_cupti(&library);
    if (failure)
        return failure;
    /* Asked first, because any other call starts a session. It finds a tool that traces without subscribing too. */
    int (*is_session_running)(uint8_t *) = dlsym(library, "cuptiIsTracingSessionRunning");
    uint8_t is_running = 0;
    if (is_session_running && is_session_running(&is_running) == 0 && is_running)
        return ERROR_MULTIPLE_SUBSCRIBERS;
    uint32_t version = 0;
    cuptiGetVersion(&version);
    channel->version = version;
    if (version < OLDEST_VERSION || version > NEWEST_VERSION)
        return UNKNOWN_VERSION;
    if ((failure = cuptiSubscribe(&subscribed, on_call, NULL)))
        return failure;
    subscriber = subscribed;
    failure = cuptiActivityRegisterCallbacks(give_buffer, take_buffer);
    for (size_t index = 0; !failure && index < sizeof KINDS / sizeof *KINDS; index++)
        failure = cuptiActivityEnable(KINDS[index]);
    if (!failure)
        failure = cuptiActivityFlushPeriod(FLUSH_MILLISECONDS);
    return failure ? failure : cuptiEnableDomain(1, subscriber, DOMAIN_DRIVER);
}

static bool await_finalizing(int milliseconds)
{
    while (!LOAD(is_finalized) && milliseconds--)
        usleep(1000);
    return LOAD(is_finalized);
}

/* For a job that makes no call of its own. */
static void call_the_driver(void)
{
    void *driver = dlopen("libcuda.so.1", RTLD_LAZY | RTLD_NOLOAD), *context;
    int (*get_context)(void **) = driver ? dlsym(driver, "cuCtxGetCurrent") : NULL;
    if (get_context)
        get_context(&context);
}

int attachd_on_detach(void)
{
    if (!subscriber)
        return 0;
    for (size_t index = 0; index < sizeof KINDS / sizeof *KINDS; index++)
        cuptiActivityDisable(KINDS[index]);
    cuptiActivityFlushAll(FLUSH_FORCED);
    cuptiEnableDomain(1, subscriber, DOMAIN_DRIVER);
    cuptiEnableDomain(1, subscriber, DOMAIN_RUNTIME);
    STORE(must_finalize, true); /* it stays set, so a call that comes after our patience still ends CUPTI */
    if (!await_finalizing(200)) {
        call_the_driver();
        await_finalizing(1000);
    }
    if (begin_writing()) {
        munmap(channel, sizeof *channel);
        channel = NULL;
        pthread_mutex_unlock(&writing);
    }
    return 1;
}
