// What the normalisation kernels share: runs of values as floats, and their mean and variance.
#pragma once

#include "memory.cuh"
#include "norm.h"
#include "warp_reduce.cuh"

namespace trt_deform {

// Neighbouring elements that are one load: 16 bytes of them, or one.
template <int kCount>
struct Run {
  float v[kCount];

  template <class T>
  static TD_INLINE Run load(const T* from) {
    constexpr int kBytes = sizeof(T) * kCount < 16 ? sizeof(T) * kCount : 16;
    struct alignas(kBytes) Stored {
      T v[kCount];
    };
    const Stored stored = *reinterpret_cast<const Stored*>(from);
    Run run;
#pragma unroll
    for (int i = 0; i < kCount; ++i) run.v[i] = to_float(stored.v[i]);
    return run;
  }

  template <class T>
  TD_INLINE void store(T* to) const {
    if (kCount == 1) return store_one(to, v[0]);
    store16(to, v);
  }
};

// Sums of distances from a pivot. With a pivot among the values, a large mean cancels no digits.
struct Moments {
  float sum = 0.f, squares = 0.f;

  TD_INLINE void add(float distance) { sum += distance, squares += distance * distance; }
  TD_INLINE float mean(float count) const { return count ? sum / count : 0.f; }
  // The sum of the squared distances from `point`, which is measured from the pivot too.
  TD_INLINE float squares_from(float point, float count) const {
    const float own = mean(count);
    return fmaxf(squares - sum * own, 0.f) + count * (own - point) * (own - point);
  }
};

// A pivot that one outlier cannot move.
TD_INLINE float median(float a, float b, float c) {
  return fmaxf(fminf(a, b), fminf(fmaxf(a, b), c));
}

// The exponent of the least power of two that is at least `count`.
constexpr int log2_above(int count) { return count > 1 ? 1 + log2_of(count - 1) : 0; }

}  // namespace trt_deform
