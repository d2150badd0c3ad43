// Reductions across a warp, by butterfly shuffles. The whole warp calls them, and each lane gets
// the result over the lanes whose numbers differ from its own in the bits from `first` up to `end`,
// both powers of two:
//
//   lane              0   1   2   3   4   5   6   7
//   first 1, end 4    a   a   a   a   b   b   b   b
//   first 2, end 8    a   b   a   b   a   b   a   b
#pragma once

#include "memory.cuh"

namespace trt_deform {

struct SumOp {
  static TD_INLINE void combine(float& own, float other) { own += other; }
};
struct MaxOp {
  static TD_INLINE void combine(float& own, float other) { own = fmaxf(own, other); }
};

// The value of the lane whose number differs from this one's in the bit `distance`.
TD_INLINE float partner(float value, int distance) {
  return __shfl_xor_sync(kWholeWarp, value, distance);
}

template <class Op>
TD_INLINE void butterfly(float& value, int distance) {
  Op::combine(value, partner(value, distance));
}
template <class Op, int kCount>
TD_INLINE void butterfly(float (&values)[kCount], int distance) {
#pragma unroll
  for (float& value : values) butterfly<Op>(value, distance);
}

// In place: a float, or each float of an array, whose shuffles then overlap.
template <class Op, class Values>
TD_INLINE void warp_reduce(Values& values, int first, int end) {
  for (int distance = first; distance < end; distance *= 2) butterfly<Op>(values, distance);
}

// The sum, unrolled even where a bound is known only at run time: each round has its own test.
TD_INLINE float warp_sum(float value, int first, int end) {
#pragma unroll
  for (int distance = 1; distance < 32; distance *= 2) {
    if (distance >= first && distance < end) value += partner(value, distance);
  }
  return value;
}

}  // namespace trt_deform
