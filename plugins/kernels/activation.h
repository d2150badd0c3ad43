// The activation that a convolution or a group normalisation applies to its results.
#pragma once

namespace trt_deform {

struct Activation {
  enum Kind { kNone, kRelu, kLeakyRelu, kSilu };  // the values of the attribute `relu`

  Kind kind;
  float slope;  // of kLeakyRelu, below zero

#ifdef __CUDACC__
  template <int kCount>
  __device__ __forceinline__ void apply(float (&values)[kCount]) const {
    if (kind == kSilu) {
#pragma unroll
      for (float& value : values) value = __fdividef(value, 1.f + __expf(-value));
    } else if (kind != kNone) {
#pragma unroll
      for (float& value : values) {
        if (value < 0.f) value = kind == kRelu ? 0.f : value * slope;
      }
    }
  }
#endif
};

}  // namespace trt_deform
