#pragma once

#include <cuda_runtime_api.h>

#include "element.h"

namespace trt_deform {

// From [batch, rows, columns] to [batch, columns, rows].
cudaError_t launch_transpose(Element type, const void* from, void* to, int batch, int rows,
                             int columns, cudaStream_t stream);

}  // namespace trt_deform
