// Sizes and checks of the ABI's tensor descriptions.
#pragma once

#include <initializer_list>
#include <ostream>

#include "kernels/element.h"
#include "trt_deform.h"

std::ostream& operator<<(std::ostream& out, const TdTensor& tensor);  // as 1x3x8x8

namespace trt_deform {

// Kernels index with 32 bits, locate samples with floats, and put the batch on a grid's z axis.
constexpr int64_t kMaxElements = (int64_t{1} << 31) - 1;
constexpr int64_t kMaxSide = 1 << 22;
constexpr int64_t kMaxBatch = 65535;
constexpr int64_t kMaxChannels = 32768;

struct Inputs {
  const TdTensor* tensors;
  int count;

  const TdTensor& operator[](int i) const { return tensors[i]; }
};

// A node's outputs, on the stack because enqueue must not allocate.
struct Outputs {
  TdTensor tensors[TD_MAX_OUTPUTS];
  int count;

  const TdTensor& operator[](int i) const { return tensors[i]; }
};

// Throws for a type that the library does not know.
Element element_of(const TdTensor& tensor);

inline bool is_real(const TdTensor& tensor) {
  return tensor.type == TD_FLOAT || tensor.type == TD_HALF;
}
inline bool is_linear(const TdTensor& tensor, int type) {
  return tensor.type == type && tensor.format == TD_LINEAR;
}
inline bool is_linear_real(const TdTensor& tensor) {
  return is_real(tensor) && tensor.format == TD_LINEAR;
}

inline bool is_hwc8(const TdTensor& tensor) {
  return tensor.type == TD_HALF && tensor.format == TD_HWC8;
}

// Those of [N, C, H, W], with the format's padding.
int64_t stored_channels(int format, int64_t channels);

// With the format's padding. Throws if there are more than kMaxElements.
int64_t stored_elements(const TdTensor& tensor);
int64_t stored_bytes(const TdTensor& tensor);

// A negative size stands for any.
void expect_shape(const TdTensor& tensor, const char* name, std::initializer_list<int64_t> shape);
void expect_within(int64_t value, const char* name, int64_t least, int64_t most);

// The size of a convolution's output along one axis; `padding` is that of both sides together.
int64_t output_size(int64_t size, int64_t kernel, int64_t stride, int64_t padding,
                    int64_t dilation);

}  // namespace trt_deform
