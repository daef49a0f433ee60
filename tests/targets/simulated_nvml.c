/* A simulated NVML with two devices. The process whose PID is in the file $NVML_PID_FILE uses the second. */
#include <stdio.h>
#include <stdlib.h>

struct process {
    unsigned pid;
    unsigned long long used;
    unsigned instances[2];
};

int nvmlInit_v2(void)
{
    return 0;
}

int nvmlDeviceGetCount_v2(unsigned *count)
{
    *count = 2;
    return 0;
}

int nvmlDeviceGetHandleByIndex_v2(unsigned index, long *device)
{
    *device = 100 + index;
    return 0;
}

int nvmlDeviceGetName(long device, char *name, unsigned size)
{
    return snprintf(name, size, "simulated %ld", device) < 0;
}

int nvmlDeviceGetUUID(long device, char *uuid, unsigned size)
{
    return snprintf(uuid, size, "GPU-%ld", device) < 0;
}

int nvmlDeviceGetComputeRunningProcesses_v3(long device, unsigned *count, struct process *processes)
{
    enum { INSUFFICIENT_SIZE = 7 };
    unsigned room = *count;
    *count = device == 101 ? 2 : 0;
    if (!*count || room < *count)
        return *count ? INSUFFICIENT_SIZE : 0;
    processes[0] = (struct process){.pid = 1, .used = 5};
    processes[1] = (struct process){.used = 3ULL << 30};
    return fscanf(fopen(getenv("NVML_PID_FILE"), "r"), "%u", &processes[1].pid) != 1;
}
