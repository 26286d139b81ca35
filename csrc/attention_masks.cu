#include "attention_masks.h"

namespace hoifast {
namespace {

constexpr int kWarp = 32;
constexpr int kThreads = 256;

// Every thread of a warp reads the same point, so the loads are broadcasts from L1.
__device__ float map_at(const AttentionMasks& job, int map, int x, int y) {
  const float* point = job.points + 3 * map * job.count;
  const float falloff = -0.5f / job.variances[map];
  float sum = 0.0f;
  for (int i = 0; i < job.count; ++i, point += 3) {
    const float dx = x - point[0], dy = y - point[1];
    sum += point[2] * expf(falloff * (dx * dx + dy * dy));
  }
  return sum;
}

// One thread a pixel, one grid row a map.
__global__ void find_peaks(const AttentionMasks job) {
  __shared__ float warp_peaks[kThreads / kWarp];
  const int map = blockIdx.y, pixel = blockIdx.x * kThreads + threadIdx.x;
  float peak = pixel < job.height * job.width ? map_at(job, map, pixel % job.width, pixel / job.width) : 0.0f;
  for (int distance = kWarp / 2; distance > 0; distance /= 2) {
    peak = fmaxf(peak, __shfl_xor_sync(0xffffffffu, peak, distance));
  }
  if (threadIdx.x % kWarp == 0) warp_peaks[threadIdx.x / kWarp] = peak;
  __syncthreads();
  if (threadIdx.x == 0) {
    for (const float other : warp_peaks) peak = fmaxf(peak, other);
    // Floats that are not negative order as their bits do, and a maximum is the same in any order.
    atomicMax(reinterpret_cast<int*>(job.peaks + map), __float_as_int(peak));
  }
}

// One thread a latent pixel: it evaluates the map there once and writes it into every step's mask.
__global__ void write_masks(const AttentionMasks job) {
  const int columns = job.width / job.factor, latent_pixels = job.height / job.factor * columns;
  const int map = blockIdx.y, index = blockIdx.x * kThreads + threadIdx.x;
  if (index >= latent_pixels) return;
  const float peak = job.peaks[map];
  const float value = map_at(job, map, index % columns * job.factor, index / columns * job.factor) / peak;
  for (int step = 0; step < job.steps; ++step) {
    const std::int64_t mask = std::int64_t{map} * job.steps + step;
    job.masks[mask * latent_pixels + index] = peak > 0.0f && value > job.thresholds[mask];
  }
}

cudaError_t run(void (*kernel)(AttentionMasks), int threads, const AttentionMasks& job, cudaStream_t stream) {
  cudaLaunchConfig_t config = {};
  config.gridDim = dim3((threads + kThreads - 1) / kThreads, job.maps);
  config.blockDim = dim3(kThreads);
  config.stream = stream;
  return cudaLaunchKernelEx(&config, kernel, job);
}

}  // namespace

cudaError_t launch(const AttentionMasks& job, cudaStream_t stream) {
  const int pixels = job.height * job.width;
  if (const auto error = cudaMemsetAsync(job.peaks, 0, job.maps * sizeof(float), stream)) return error;
  if (const auto error = run(find_peaks, pixels, job, stream)) return error;
  return run(write_masks, pixels / (job.factor * job.factor), job, stream);
}

cudaError_t probe() {
  cudaFuncAttributes attributes;
  return cudaFuncGetAttributes(&attributes, write_masks);
}

}  // namespace hoifast
