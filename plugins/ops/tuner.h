// Times plans on the current device, on buffers and a stream of its own.
#pragma once

#include <string>

#include "operator.h"

namespace trt_deform {

struct ShapeRange {
  Inputs smallest, usual, largest;
  bool usual_known;  // if not, `usual` is a guess, and any earlier winner in the range is better
};

// The variant of the fastest plan at the usual shapes, or 0 if the GPU has no room to time them.
// TensorRT may time one clone of a plugin and store another, so winners are kept for the process,
// under `key` (the operator and its attributes), the device, the formats and the shapes.
int fastest_variant(const Operator& op, const std::string& key, const ShapeRange& shapes,
                    const Outputs& outputs, const PlanList& plans, const Device& device);

int64_t tuning_count();

}  // namespace trt_deform
