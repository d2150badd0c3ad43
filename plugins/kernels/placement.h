// Where a frame lies in a network's input: what the frame kernel tells the decoding kernels.
#pragma once

namespace trt_deform {

struct Placement {
  float top, left, rows, columns;  // in the input's pixels
  // The frame's own size. The height is 0 for an empty slot, and -1 for a layout that was refused.
  float height, width;
};
constexpr int kPlacementFields = sizeof(Placement) / sizeof(float);

}  // namespace trt_deform
