/* Kernels of several shapes. Without an argument it touches no GPU; with one, each line of input launches two. */
#include <cstdio>

extern "C" __global__ void add(unsigned *values, unsigned count)
{
    unsigned index = blockIdx.x * blockDim.x + threadIdx.x;
    if (index >= count)
        return;
    values[index] += index;
}

__device__ __noinline__ unsigned tripled_or_gone(unsigned value)
{
    if (value == 0xdead)
        asm volatile("exit;");
    return 3 * value;
}

template <int SIZE> __global__ void __launch_bounds__(SIZE) reverse(unsigned *values)
{
    extern __shared__ unsigned tile[];
    tile[threadIdx.x] = values[blockIdx.x * SIZE + threadIdx.x];
    __syncthreads();
    values[blockIdx.x * SIZE + threadIdx.x] = tripled_or_gone(tile[SIZE - 1 - threadIdx.x]);
}

__global__ void chatty(double *values)
{
    printf("{ %f; // \n", sin(values[threadIdx.x]));
}

#ifdef STATE
__device__ unsigned calls;
__constant__ unsigned weights[4];

__global__ void stateful(unsigned *values)
{
    values[0] = calls++ * weights[values[1]];
}
#endif

enum { BLOCKS = 40, THREADS = 128, COUNT = BLOCKS * THREADS, SHARED_BYTES = 60 << 10 };

static unsigned long long run(unsigned *values, bool as_graph)
{
    static unsigned host[COUNT];
    cudaStream_t stream = cudaStreamPerThread;
    cudaMemsetAsync(values, 0, sizeof host, stream);
    if (as_graph)
        cudaStreamBeginCapture(stream, cudaStreamCaptureModeGlobal);
    add<<<BLOCKS, THREADS, 0, stream>>>(values, COUNT - 7);
    reverse<THREADS><<<BLOCKS, THREADS, SHARED_BYTES, stream>>>(values);
    if (as_graph) {
        cudaGraph_t graph;
        cudaGraphExec_t runnable;
        cudaStreamEndCapture(stream, &graph);
        cudaGraphInstantiate(&runnable, graph);
        cudaGraphLaunch(runnable, stream);
    }
    cudaMemcpyAsync(host, values, sizeof host, cudaMemcpyDeviceToHost, stream);
    cudaStreamSynchronize(stream);
    unsigned long long digest = 0;
    for (unsigned value : host)
        digest = digest * 1000003 + value;
    return digest;
}

int main(int count, char **)
{
    unsigned *values = nullptr;
    if (count > 1) {
        cudaMalloc(&values, COUNT * sizeof *values);
        cudaFuncSetAttribute(reverse<THREADS>, cudaFuncAttributeMaxDynamicSharedMemorySize, SHARED_BYTES);
    }
    puts("ready");
    for (char line[64]; fflush(stdout) == 0 && fgets(line, sizeof line, stdin);) {
        unsigned long long digest = run(values, line[0] == 'g');
        printf("ok %s %llu\n", cudaGetErrorName(cudaGetLastError()), digest);
    }
}
