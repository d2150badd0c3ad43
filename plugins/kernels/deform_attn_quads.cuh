// Attention as most models have it: heads of 32 channels, and up to four levels of four points.
//
// A quad is four points of one level. A lane locates a whole quad, with three loads and one look at
// its level and its reference, where the gathering kernel needs those for every point. In FP16:
//
//   lane                     0        1        2        3
//   locates                quad 0   quad 1   quad 2   quad 3
//                             \______ shuffle, quad by quad ______/
//   loads, sums and stores   v0       v1       v2       v3
//
// INT8 has two lanes, which take two rounds.
#pragma once

#include <algorithm>

#include "deform_attn_task.cuh"

namespace trt_deform {
namespace attention {

constexpr int kQuadHeadSize = 32, kMostQuads = 4;

inline bool suits_quads(const AttnProblem& p) {
  const bool one_anchor = p.reference != Reference::kPoints || p.reference_width == 2;
  return p.type != Element::kFloat && p.head_size == kQuadHeadSize && one_anchor && !p.discrete &&
         p.points <= 4 * kMostQuads &&
         std::all_of(p.level_points, p.level_points + p.levels, [](int n) { return n % 4 == 0; });
}

// Over the weights of all kLanes lanes.
template <int kLanes, int kCount>
TD_INLINE void softmax(float (&weights)[kCount]) {
  float largest = -CUDART_INF_F, total = 0.f;
#pragma unroll
  for (const float weight : weights) largest = fmaxf(largest, weight);
  warp_reduce<MaxOp>(largest, 1, kLanes);
#pragma unroll
  for (float& weight : weights) total += weight = __expf(weight - largest);
  warp_reduce<SumOp>(total, 1, kLanes);
  const float scale = __fdividef(1.f, total);
#pragma unroll
  for (float& weight : weights) weight *= scale;
}

template <class T>
TD_INLINE void attend_by_quads(const Args& a) {
  using Channels = Vector<T>;
  constexpr int kLanes = kQuadHeadSize / Channels::kCount, kRounds = kMostQuads / kLanes;
  const Task<T> task = take_task<Channels, kLanes>(a);
  const Source& source = task.source;
  const int lane = threadIdx.x % kLanes, quads = a.p.points / 4;
  // A lane beyond the last quad locates that one again, and no lane asks for its samples.
  const auto first_point = [&](int round) { return 4 * min(round * kLanes + lane, quads - 1); };

  float places[8], weights[4 * kRounds];
  const auto load_places = [&](int round) {
    source.location_data().load<8>(source.locations + 2 * first_point(round), places);
  };
  load_places(0);
#pragma unroll
  for (int round = 0; round < kRounds; ++round)
    source.weight_data().load<4>(source.weights + first_point(round), weights + 4 * round);
  if (a.p.softmax) {
#pragma unroll
    for (int i = 0; i < 4 * kRounds; ++i) {
      if (i / 4 * kLanes + lane >= quads) weights[i] = -CUDART_INF_F;
    }
    softmax<kLanes>(weights);
  }

  typename Channels::Sum parts[Channels::kCount] = {};
#pragma unroll
  for (int round = 0; round < kRounds; ++round) {
    if (round > 0 && round * kLanes >= quads) break;
    if (round > 0) load_places(round);
    const Point point = source.points[first_point(round)];
    const Anchor anchor = source.anchor(point);
    unsigned origins[4];
    Weights<T> blends[4];
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const Sample sample = source.locate(point, anchor, {places[2 * i], places[2 * i + 1]}, 0);
      origins[i] = sample.index;
      blends[i] = Weights<T>::of(sample.y, sample.x, weights[4 * round + i]);
    }
#pragma unroll 1
    for (int quad = round * kLanes; quad < min((round + 1) * kLanes, quads); ++quad) {
      const uint2 steps = source.steps(4 * quad);
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        Channels::add(parts, blends[i].from_lane(quad, kLanes), task.values,
                      __shfl_sync(kWholeWarp, origins[i], quad, kLanes), steps);
      }
    }
  }

  float sum[Channels::kCount];
#pragma unroll
  for (int i = 0; i < Channels::kCount; ++i) sum[i] = parts[i] * output_factor<T>(a.p);
  if (task.at != kNowhere) Channels::store(static_cast<T*>(a.data.output) + task.at, sum);
}

}  // namespace attention
}  // namespace trt_deform
