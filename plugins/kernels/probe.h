#pragma once

#include <cuda_runtime_api.h>

namespace trt_deform {

// Whether the kernels were compiled for the current device.
cudaError_t probe_kernels();

}  // namespace trt_deform
