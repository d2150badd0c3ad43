// How a convolution's work is laid out, which its launches and its cost model must agree on.
#pragma once

#include <algorithm>

#include "deform_conv_common.cuh"
#include "deform_conv_repack.h"

namespace trt_deform {

constexpr int64_t kStagedLimit = 32 << 20;  // a larger batch is taken in parts

// One way from a problem to a kernel. Its workspace has the filters, then images, then partial
// sums.
struct Route {
  ConvTiling tiling;
  Repacking repacking;
  ConvProblem part;                   // what one launch of the kernel takes
  int64_t image_bytes, filter_bytes;  // 0 for what the kernel reads where it is

  Route(const ConvProblem& p, ConvTiling way)
      : tiling(way), repacking(p, way == kInPieces), part(way == kAsGiven ? p : repacking.to) {
    const bool in_place = p.channels_last && way != kInPieces && part.channels == p.channels;
    const int64_t bytes = element_bytes(p.type);
    image_bytes = in_place ? 0 : bytes * part.channels * p.y.size * p.x.size;
    filter_bytes = way == kAsGiven ? 0 : round_up(bytes * repacking.filter_elements(), 256);
    if (in_place) return;
    const int64_t most = std::max<int64_t>(kStagedLimit / image_bytes, 1);
    part.batch = p.batch ? ceil_div(p.batch, ceil_div(p.batch, most)) : 0;
  }

  int64_t staged_bytes() const { return filter_bytes + round_up(part.batch * image_bytes, 256); }
};

// The workspace of split-K.
inline int64_t partial_bytes(const ConvProblem& part, int splits) {
  return splits > 1 ? splits * output_threads(part) * 8 * sizeof(float) : 0;
}

// Narrow offset groups share a chunk if they fill it exactly.
inline int set_shift(const ConvProblem& p, const ConvTile& tile) {
  const bool shared = p.offset_groups > 1 && tile.depth % p.offset_inputs == 0 &&
                      p.group_inputs % p.offset_inputs == 0;
  return shared ? log2_of(tile.depth / p.offset_inputs) : 0;
}

// How a tile goes through one group's K: by spans of channels that share a table, each in chunks.
struct Walk {
  int sets;                         // the offset groups in a chunk
  int span_steps, steps, segments;  // at most

  Walk(const ConvProblem& p, const ConvTile& tile) : sets(1 << set_shift(p, tile)) {
    const int width = std::min(p.group_inputs, p.offset_inputs * sets);
    const bool nested =
        p.group_inputs % p.offset_inputs == 0 || p.offset_inputs % p.group_inputs == 0;
    const int spans = ceil_div(p.group_inputs, width) + !nested;  // a group may start within one
    span_steps = ceil_div(width, tile.depth) * p.taps;
    steps = spans * span_steps;
    segments = spans * ceil_div(p.taps, kTableSlots / sets);
  }
};

inline int resident_blocks(const ConvTile& tile, const Device& device) {
  return std::max(std::min(tile.resident, device.shared_per_block / tile.shared_bytes), 1);
}

}  // namespace trt_deform
