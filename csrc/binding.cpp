// Takes addresses, sizes and a stream, and does not link libtorch: one build serves every torch version.
// The caller selects the device. Switching back to GPU 0 here would make a context on it.
#include <pybind11/pybind11.h>

#include <stdexcept>
#include <string>

#include "attention_masks.h"

namespace {

using Address = std::uintptr_t;
using namespace pybind11::literals;

void check(cudaError_t error) {
  if (error != cudaSuccess) throw std::runtime_error(cudaGetErrorString(error));
}

void attention_masks(Address points, Address variances, Address thresholds, Address peaks, Address masks,
                     int maps, int count, int steps, int height, int width, int factor, Address stream) {
  if (maps < 1 || maps > 65535 || steps < 1) throw std::invalid_argument("needs 1 to 65535 maps and a step");
  if (factor < 1 || height < 1 || width < 1 || height % factor || width % factor) {
    throw std::invalid_argument("the image's sides must be positive multiples of the factor");
  }
  check(hoifast::launch(
      {reinterpret_cast<const float*>(points), reinterpret_cast<const float*>(variances),
       reinterpret_cast<const float*>(thresholds), reinterpret_cast<float*>(peaks),
       reinterpret_cast<std::uint8_t*>(masks), maps, count, steps, height, width, factor},
      reinterpret_cast<cudaStream_t>(stream)));
}

std::string probe() {
  const cudaError_t error = hoifast::probe();
  return error == cudaSuccess ? "" : cudaGetErrorString(error);
}

}  // namespace

PYBIND11_MODULE(_cuda, module) {
  module.def("attention_masks", &attention_masks, "points"_a, "variances"_a, "thresholds"_a, "peaks"_a,
             "masks"_a, "maps"_a, "count"_a, "steps"_a, "height"_a, "width"_a, "factor"_a, "stream"_a);
  module.def("probe", &probe, "Why the kernels cannot run on the current device; empty if they can.");
}
