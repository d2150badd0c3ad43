// A weighted sum of samples, computed by a team of threads: the core of attention and aggregation.
//
// A team is `splits` sets of kLanes threads, and makes one slice of one output. With 2 sets of 4:
//
//   member                  0     1     2     3   |   4     5     6     7
//   locates, each round     s0    s1    s2    s3  |   s4    s5    s6    s7     one sample each
//                            \____ shuffle ____/  |    \____ shuffle ____/
//   loads and sums vector   v0    v1    v2    v3  |   v0    v1    v2    v3     of its set's samples
//                           ^---------------- + ------'                        after the last round
//   stores                  v0    v1    v2    v3
//
// So a sample is located once, and its corners are loaded by neighbouring threads together.
#pragma once

#include <math_constants.h>

#include <type_traits>

#include "plan.h"
#include "sampling.cuh"
#include "warp_reduce.cuh"

namespace trt_deform {

// A thread's share of the channels: 16 bytes of them.
template <class Data>
struct Vector {
  using T = Data;
  using Blend = Weights<T>;
  using Sum = std::conditional_t<std::is_integral<T>::value, int, float>;
  static constexpr int kCount = 16 / sizeof(T);

  static TD_INLINE void add(Sum (&sum)[kCount], const Blend& w, const T* base, unsigned index,
                            uint2 step) {
    uint4 corners[4];
    load_corners(corners, base, index, step.x, step.y);
    add_sample(sum, w, corners);
  }
  static TD_INLINE void store(T* to, const float* sum, unsigned = 0) { store16(to, sum); }
};

// The same for heads that do not start at a vector's start. A team loads the vectors that cover its
// head, and stores only the head's own channels:
//
//   vectors   |       0       |       1       |       2       |
//   heads     |           0           |           1           |
template <class Data>
struct Covering : Vector<Data> {
  static TD_INLINE void store(Data* to, const float* sum, unsigned own) {
    constexpr int kHalf = Vector<Data>::kCount / 2, kWhole = (1 << kHalf) - 1;
#pragma unroll
    for (int first = 0; first < 2 * kHalf; first += kHalf) {
      if ((own >> first & kWhole) == kWhole) {
        store8(to + first, sum + first);
        continue;
      }
#pragma unroll
      for (int i = first; i < first + kHalf; ++i) {
        if (own >> i & 1) store_one(to + i, sum[i]);
      }
    }
  }
};

// Or a single one, where not even the pixels start at a vector's start.
template <class Data>
struct Scalar {
  using T = Data;
  using Blend = Weights<float>;
  using Sum = float;
  static constexpr int kCount = 1;

  static TD_INLINE void add(float (&sum)[1], const Blend& w, const T* base, unsigned index,
                            uint2 step) {
    sum[0] += sample_one(w, base, index, step.x, step.y);
  }
  static TD_INLINE void store(T* to, const float* sum, unsigned = 0) { store_one(to, *sum); }
};

// A thread's channels within its head. One that has none still loads some, and stores nothing.
struct Share {
  int first;     // negative if its vector starts in the head before
  unsigned own;  // a bit for each channel that it stores
};

// The share of the index-th thread of a head that has `size` channels.
template <class Channels>
TD_INLINE Share share_of(int index, int head, int size) {
  constexpr int kCount = Channels::kCount;
  if (!std::is_same<Channels, Covering<typename Channels::T>>::value)
    return {min(index * kCount, size - kCount), index * kCount < size};
  const int lead = unsigned(head * size) % kCount, first = index * kCount - lead;
  if (first >= size) return {-lead, 0};
  return {first, (1u << min(size - first, kCount)) - (1u << max(-first, 0))};
}

// A sample's inputs, loaded but not yet converted.
struct RawSample {
  unsigned x, y, weight;
};

struct Sample {
  unsigned index;  // of its origin, in elements
  Span y, x;
};

constexpr unsigned kNowhere = ~0u;

// Source gives, for sample s: load(s), weight(raw), logit(s), locate(s, raw), and steps(s), the
// distances to the pixels to the right and below. Whole warps must call this; a thread with
// nothing to write passes kNowhere as `at`, and `own` is its Share's. The loads of up to kOverlap
// samples overlap. `factor` requantizes INT8's integer sums to the output's scale.
template <class Channels, int kLanes, int kOverlap = 4, class Source>
TD_INLINE void gather_sum(const Source& source, int samples, int team, bool softmax,
                          const typename Channels::T* values, void* output, unsigned at,
                          unsigned own, float factor = 1.f) {
  constexpr int kTogether = kLanes < kOverlap ? kLanes : kOverlap;
  const int member = threadIdx.x & (team - 1), last = samples - 1;
  RawSample next = source.load(min(member, last));

  float largest = -CUDART_INF_F, total = 0.f;
  if (softmax) {
#pragma unroll 4
    for (int s = member; s < samples; s += team) largest = fmaxf(largest, source.logit(s));
    warp_reduce<MaxOp>(largest, 1, team);
  }

  typename Channels::Sum parts[Channels::kCount] = {};
#pragma unroll 1
  for (int round = 0; round < samples; round += team) {
    const int s = round + member;
    const Sample sample = source.locate(min(s, last), next);
    float weight = source.weight(next);
    if (softmax) weight = __expf(weight - largest);
    if (s > last) weight = 0.f;
    total += weight;
    const auto weights = Channels::Blend::of(sample.y, sample.x, weight);
    if (round + team < samples) next = source.load(min(s + team, last));
#pragma unroll 1
    for (int first = 0; first < kLanes && (first == 0 || round + first < samples);
         first += kTogether) {
#pragma unroll
      for (int i = 0; i < kTogether; ++i) {
        const int lane = first + i;
        Channels::add(parts, weights.from_lane(lane, kLanes), values,
                      __shfl_sync(kWholeWarp, sample.index, lane, kLanes),
                      source.steps(min((s & -kLanes) + lane, last)));
      }
    }
  }

  float sum[Channels::kCount];
#pragma unroll
  for (int i = 0; i < Channels::kCount; ++i) sum[i] = parts[i] * factor;
  warp_reduce<SumOp>(sum, kLanes, team);
  if (softmax) {
    warp_reduce<SumOp>(total, 1, team);
    const float scale = __fdividef(1.f, total);
#pragma unroll
    for (float& part : sum) part *= scale;
  }
  // For Xavier, CUDA 11's compiler spills unless `member` is worked out again.
  constexpr bool kCrowded = TD_ARCH == 72 && kCuda11;
  const int writer = kCrowded ? fresh_thread_index() & (team - 1) : member;
  if (at != kNowhere && writer < kLanes)
    Channels::store(static_cast<typename Channels::T*>(output) + at, sum, own);
}

// How the channels of one head or group are dealt to threads.
struct Slicing {
  enum Loads { kVectors, kCovering, kScalars } loads;
  int lanes;
  int slices;  // teams for each head, when one has too few lanes for its channels

  Slicing(int heads, int channels, Element type) {
    const int width = vector_width(type), step = channels & -channels;  // heads start at multiples
    loads = channels % width == 0 ? kVectors : heads * channels % width ? kScalars : kCovering;
    const int lead = loads == kCovering ? width - step : 0;
    const int count = loads == kScalars ? channels : ceil_div(lead + channels, width);
    lanes = loads == kScalars || count > 4 ? 8 : count > 2 ? 4 : 2;
    slices = ceil_div(count, lanes);
  }
};

// Picks Family::kernel<Channels, kLanes>() for a slicing.
template <class Family>
struct GatherKernels {
  Slicing slicing;

  template <class Channels>
  auto by_lanes() const {
    if (slicing.lanes == 2) return Family::template kernel<Channels, 2>();
    if (slicing.lanes == 4) return Family::template kernel<Channels, 4>();
    return Family::template kernel<Channels, 8>();
  }

  template <class T>
  auto kernel() const {
    if (slicing.loads == Slicing::kScalars) return Family::template kernel<Scalar<T>, 8>();
    return slicing.loads == Slicing::kVectors ? by_lanes<Vector<T>>() : by_lanes<Covering<T>>();
  }
};

constexpr int kGatherRegisters = register_bound(1024, 1);

}  // namespace trt_deform
