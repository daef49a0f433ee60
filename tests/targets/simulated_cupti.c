/* A simulated CUPTI, built with NVIDIA's own headers so that its records have the real layouts.
 * Its clock is CLOCK_REALTIME, as CUPTI's is, and work "runs" a millisecond after its launch. */
#include <cupti.h>
#include <string.h>
#include <time.h>

long finalizations, finalizations_outside_a_callback, records_to_drop;

static CUpti_CallbackFunc callback;
static CUpti_BuffersCallbackRequestFunc request;
static CUpti_BuffersCallbackCompleteFunc complete;
static int domains[8], kinds[64], is_running;
static _Thread_local int is_leaving_a_call;
static uint8_t *buffer;
static size_t capacity, filled;
static uint32_t correlation = 100;

enum { RECORD_BYTES = 512 };

CUptiResult cuptiGetVersion(uint32_t *version) { return *version = CUPTI_API_VERSION, CUPTI_SUCCESS; }
CUptiResult cuptiActivityFlushPeriod(uint32_t time) { return time ? CUPTI_SUCCESS : CUPTI_ERROR_INVALID_PARAMETER; }
CUptiResult cuptiActivityEnable(CUpti_ActivityKind kind) { return kinds[kind] = is_running = 1, CUPTI_SUCCESS; }
CUptiResult cuptiActivityDisable(CUpti_ActivityKind kind) { return kinds[kind] = 0, CUPTI_SUCCESS; }
#if CUPTI_API_VERSION >= 130000
CUptiResult cuptiIsTracingSessionRunning(uint8_t *running) { return *running = is_running, CUPTI_SUCCESS; }
#endif

CUptiResult cuptiGetTimestamp(uint64_t *timestamp)
{
    struct timespec now;
    clock_gettime(CLOCK_REALTIME, &now);
    *timestamp = now.tv_sec * 1000000000ull + now.tv_nsec;
    return CUPTI_SUCCESS;
}

CUptiResult cuptiSubscribe(CUpti_SubscriberHandle *subscriber, CUpti_CallbackFunc function, void *data)
{
    (void)data;
    if (callback)
        return CUPTI_ERROR_MULTIPLE_SUBSCRIBERS_NOT_SUPPORTED;
    *subscriber = (CUpti_SubscriberHandle)&callback;
    callback = function;
    return CUPTI_SUCCESS;
}

CUptiResult cuptiEnableDomain(uint32_t enable, CUpti_SubscriberHandle subscriber, CUpti_CallbackDomain domain)
{
    domains[domain] = enable;
    return subscriber == (CUpti_SubscriberHandle)&callback ? CUPTI_SUCCESS : CUPTI_ERROR_INVALID_PARAMETER;
}

CUptiResult cuptiActivityRegisterCallbacks(CUpti_BuffersCallbackRequestFunc first, CUpti_BuffersCallbackCompleteFunc second)
{
    request = first, complete = second;
    return CUPTI_SUCCESS;
}

CUptiResult cuptiActivityGetNextRecord(uint8_t *records, size_t size, CUpti_Activity **record)
{
    *record = (CUpti_Activity *)(*record ? (uint8_t *)*record + RECORD_BYTES : records);
    return (uint8_t *)*record < records + size ? CUPTI_SUCCESS : CUPTI_ERROR_MAX_LIMIT_REACHED;
}

CUptiResult cuptiActivityGetNumDroppedRecords(CUcontext context, uint32_t stream, size_t *dropped)
{
    (void)context, (void)stream;
    *dropped = records_to_drop, records_to_drop = 0;
    return CUPTI_SUCCESS;
}

CUptiResult cuptiActivityFlushAll(uint32_t flag)
{
    (void)flag;
    if (buffer)
        complete(NULL, 0, buffer, capacity, filled);
    buffer = NULL;
    return CUPTI_SUCCESS;
}

CUptiResult cuptiFinalize(void)
{
    finalizations++, finalizations_outside_a_callback += !is_leaving_a_call || buffer;
    callback = NULL, is_running = 0;
    memset(domains, 0, sizeof domains);
    return CUPTI_SUCCESS;
}

static void call_back(const char *name)
{
    uint64_t scratch = 0;
    CUresult result = CUDA_SUCCESS;
    CUpti_CallbackData data = {.functionName = name, .correlationId = ++correlation, .correlationData = &scratch, .functionReturnValue = &result};
    for (data.callbackSite = CUPTI_API_ENTER; data.callbackSite <= CUPTI_API_EXIT; data.callbackSite++) {
        is_leaving_a_call = data.callbackSite == CUPTI_API_EXIT;
        if (callback && domains[CUPTI_CB_DOMAIN_DRIVER_API])
            callback(NULL, CUPTI_CB_DOMAIN_DRIVER_API, 0, &data);
    }
    is_leaving_a_call = 0;
}

static void *new_record(CUpti_ActivityKind kind, const char *call)
{
    static uint8_t unheard[RECORD_BYTES];
    size_t most;
    call_back(call);
    if (!kinds[kind])
        return unheard;
    if (buffer && filled + RECORD_BYTES > capacity)
        cuptiActivityFlushAll(0);
    if (!buffer)
        request(&buffer, &capacity, &most), filled = 0;
    CUpti_Activity *record = memset(buffer + filled, 0xee, RECORD_BYTES);
    filled += RECORD_BYTES;
    record->kind = kind;
    return record;
}

#define RUN(type, kind, call) \
    type *record = new_record(kind, call); \
    uint64_t now; \
    cuptiGetTimestamp(&now); \
    record->start = ns ? now + 1000000 : 0, record->end = record->start + ns; \
    record->streamId = stream, record->deviceId = 1, record->correlationId = correlation

void run_kernel(const char *name, int ns, int stream) { RUN(KERNEL, CUPTI_ACTIVITY_KIND_CONCURRENT_KERNEL, "cuLaunchKernel"); record->name = strdup(name); }
void run_copy(int bytes, int ns, int stream) { RUN(COPY, CUPTI_ACTIVITY_KIND_MEMCPY, "cuMemcpyHtoDAsync_v2"); record->bytes = bytes; }
void run_peer_copy(int bytes, int ns, int stream) { RUN(PEER_COPY, CUPTI_ACTIVITY_KIND_MEMCPY2, "cuMemcpyPeer"); record->bytes = bytes; }
void run_memset(int bytes, int ns, int stream) { RUN(MEMSET, CUPTI_ACTIVITY_KIND_MEMSET, "cuMemsetD8Async"); record->bytes = bytes; }
void a_call_of_the_driver(void) { call_back("cuCtxGetCurrent"); }

static void rival(void *data, CUpti_CallbackDomain domain, CUpti_CallbackId id, const void *call) { (void)data, (void)domain, (void)id, (void)call; }
int subscribe_a_rival(void) { CUpti_SubscriberHandle handle; return cuptiSubscribe(&handle, rival, NULL); }
