// PIBG's masks for a batch of Gaussian attention maps and a whole schedule of thresholds.
#pragma once

#include <cuda_runtime.h>

#include <cstdint>

namespace hoifast {

struct AttentionMasks {
  const float* points;      // [maps, count, 3]: x, y, weight; weights are not negative
  const float* variances;   // [maps]
  const float* thresholds;  // [maps, steps]
  float* peaks;             // [maps], scratch
  std::uint8_t* masks;      // [maps, steps, height / factor, width / factor]
  int maps, count, steps, height, width, factor;
};

// Queues the work on `stream`. The full-size maps are never stored.
cudaError_t launch(const AttentionMasks& job, cudaStream_t stream);

// Whether the current device and its driver can run these kernels.
cudaError_t probe();

}  // namespace hoifast
