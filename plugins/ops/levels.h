// What the operators that sample a pyramid of levels share.
#pragma once

#include <algorithm>
#include <cmath>
#include <vector>

#include "kernels/deform_attn.h"

namespace trt_deform {

constexpr int kMaxPixels = 1 << 24;  // so that FP32 holds every side exactly

// Level sizes are data, which a builder does not have. Assume squares that halve at each level.
inline std::vector<float> typical_levels(int pixels, int levels) {
  std::vector<float> shapes;
  double side = std::sqrt(pixels * 0.75 / (1 - std::pow(0.25, levels)));
  for (int level = 0; level < levels; ++level, side /= 2) {
    shapes.insert(shapes.end(), 2, std::max(std::floor(side), 1.0));
  }
  return shapes;
}

}  // namespace trt_deform
