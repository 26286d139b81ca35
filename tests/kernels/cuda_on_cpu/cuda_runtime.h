// Just enough of CUDA to run csrc/ on a CPU. A block's threads are coroutines that take turns at each barrier.
#pragma once

#include <ucontext.h>

#include <algorithm>
#include <cmath>
#include <cstring>
#include <functional>
#include <vector>

#define __global__
#define __device__
#define __shared__ static

struct dim3 {
  int x, y;
  dim3(int x = 1, int y = 1) : x(x), y(y) {}
};
enum cudaError_t { cudaSuccess };
using cudaStream_t = void*;
struct cudaFuncAttributes {};
struct cudaLaunchConfig_t {
  dim3 gridDim, blockDim;
  cudaStream_t stream;
};

inline dim3 threadIdx, blockIdx;

namespace emulated {
inline ucontext_t scheduler, threads[1024];
inline char stacks[1024][1 << 15];
inline float lanes[1024];
inline int running;
inline std::function<void()> kernel;
}  // namespace emulated

inline void __syncthreads() { swapcontext(&emulated::threads[threadIdx.x], &emulated::scheduler); }

inline float __shfl_xor_sync(unsigned, float value, int distance) {
  emulated::lanes[threadIdx.x] = value;
  __syncthreads();
  value = emulated::lanes[threadIdx.x ^ distance];
  __syncthreads();
  return value;
}

inline int __float_as_int(float value) {
  int bits;
  std::memcpy(&bits, &value, sizeof bits);
  return bits;
}

inline void atomicMax(int* address, int value) { *address = std::max(*address, value); }

template <typename Argument>
cudaError_t cudaLaunchKernelEx(const cudaLaunchConfig_t* config, void (*function)(Argument), Argument argument) {
  using namespace emulated;
  kernel = [&] { function(argument); };
  for (blockIdx.y = 0; blockIdx.y < config->gridDim.y; ++blockIdx.y) {
    for (blockIdx.x = 0; blockIdx.x < config->gridDim.x; ++blockIdx.x) {
      const int count = running = config->blockDim.x;
      for (int i = 0; i < count; ++i) {
        getcontext(&threads[i]);
        threads[i].uc_stack = {stacks[i], 0, sizeof stacks[i]};
        threads[i].uc_link = &scheduler;
        makecontext(&threads[i], +[] { kernel(), --running; }, 0);
      }
      // Every thread of these kernels passes the same barriers, so all end in the same sweep.
      while (running) {
        for (threadIdx.x = 0; threadIdx.x < count; ++threadIdx.x) swapcontext(&scheduler, &threads[threadIdx.x]);
      }
    }
  }
  return cudaSuccess;
}

inline cudaError_t cudaMemsetAsync(void* address, int value, std::size_t bytes, cudaStream_t) {
  std::memset(address, value, bytes);
  return cudaSuccess;
}
template <typename Kernel>
cudaError_t cudaFuncGetAttributes(cudaFuncAttributes*, Kernel) { return cudaSuccess; }
inline const char* cudaGetErrorString(cudaError_t) { return ""; }
