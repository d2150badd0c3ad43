// The hardware's approximate functions, in one instruction each.
#pragma once

#include "memory.cuh"

namespace trt_deform {

// __expf and __fdividef would spend as much again on subnormal numbers.
TD_INLINE float power_of_two(float x) {
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}
TD_INLINE float reciprocal(float x) {
  asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

constexpr float kLog2E = 1.44269504f;

}  // namespace trt_deform
