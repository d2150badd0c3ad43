#include "probe.h"

namespace trt_deform {

__global__ void probe_kernel() {}

cudaError_t probe_kernels() {
  cudaFuncAttributes attributes;
  return cudaFuncGetAttributes(&attributes, probe_kernel);
}

}  // namespace trt_deform
