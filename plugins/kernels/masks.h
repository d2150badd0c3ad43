// From a frame's prototypes and its detections' coefficients to their masks, as bits.
#pragma once

#include <cuda_runtime_api.h>

#include "plan.h"

namespace trt_deform {

constexpr int kMaxMaskChannels = 1024;  // their coefficients fit in shared memory

// Resizing along one axis: point i lies at origin + i * step among the points 0 to `last`.
struct Resampling {
  float origin, step;
  int last;
  bool nearest;  // the point before that place, rather than the two around it
};

struct MaskAxis {
  int pixels;
  float box_scale;  // from a box's coordinate to those pixels
  Resampling to_grid, to_cells;
};

struct MaskProblem {
  int most;  // detections, from the first
  int channels;
  Element type;  // of the prototypes
  MaskAxis y, x;
  float bias, threshold;
  bool crop;
  int64_t word_capacity;

  TD_HOST_DEVICE int columns() const { return x.to_cells.last + 1; }
  TD_HOST_DEVICE int cells() const { return (y.to_cells.last + 1) * columns(); }
};

struct MaskWindow {
  int64_t top, left, height, width, offset, filled;
};

struct MaskData {
  const void* prototypes;
  const float *coefficients, *boxes, *scores;
  const int* count;
  // These two are only written, so they can be in the host's memory.
  MaskWindow* windows;
  unsigned* words;
  void* workspace;
};

int64_t mask_workspace(const MaskProblem& problem);
cudaError_t launch_masks(const MaskProblem& problem, const MaskData& data, cudaStream_t stream);

}  // namespace trt_deform
