/* For each line of input, 10,000 launches from four threads through a statically linked cudart. */
#include <cstdio>
#include <thread>
#include <vector>

__global__ void count(unsigned *total)
{
    atomicAdd(total, 1);
}

static unsigned run(unsigned *total)
{
    cudaMemset(total, 0, sizeof *total);
    std::vector<std::thread> threads;
    for (int thread = 0; thread < 4; thread++)
        threads.emplace_back([total] {
            for (int launch = 0; launch < 2500; launch++)
                count<<<2, 32>>>(total);
        });
    for (auto &thread : threads)
        thread.join();
    unsigned result = 0;
    cudaMemcpy(&result, total, sizeof result, cudaMemcpyDeviceToHost);
    return result;
}

int main()
{
    unsigned *total;
    if (cudaError_t error = cudaMalloc(&total, sizeof *total))
        return printf("FAILED %s\n", cudaGetErrorName(error));
    run(total);
    puts("ready");
    for (char line[64]; fflush(stdout) == 0 && fgets(line, sizeof line, stdin);)
        printf("ok %u\n", run(total));
}
