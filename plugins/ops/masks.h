// A detector's masks. They are made after the engine, so this is no operator and no plugin.
#pragma once

#include "error.h"

namespace trt_deform {

int64_t masks_workspace(const TdMasks& masks);
void enqueue_masks(const TdMasks& masks, cudaStream_t stream);

}  // namespace trt_deform
