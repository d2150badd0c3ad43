#include "tensor.h"

#include <algorithm>

#include "error.h"
#include "kernels/plan.h"

std::ostream& operator<<(std::ostream& out, const TdTensor& tensor) {
  for (int i = 0; i < tensor.rank; ++i) out << (i ? "x" : "") << tensor.dims[i];
  return out << (tensor.rank ? "" : "a scalar");
}

namespace trt_deform {

Element element_of(const TdTensor& tensor) {
  switch (tensor.type) {
    case TD_FLOAT:
      return Element::kFloat;
    case TD_HALF:
      return Element::kHalf;
    case TD_INT32:
      return Element::kInt32;
    case TD_INT8:
      return Element::kInt8;
  }
  throw Error(TD_INVALID,
              "A tensor has a type that no plugin takes.\nCheck the node against docs/plugins.md.");
}

int64_t stored_channels(int format, int64_t channels) {
  if (format == TD_CHW32) return round_up(channels, kPlaneChannels);
  return round_up(channels, format == TD_HWC8   ? 8
                            : format == TD_CHW4 ? 4
                            : format == TD_CHW2 ? 2
                                                : 1);
}

int64_t stored_elements(const TdTensor& tensor) {
  int64_t count = 1;
  for (int i = 0; i < tensor.rank; ++i) {
    require(tensor.dims[i] >= 0, "The shape ", tensor, " has a negative size.");
    const int64_t size = std::min(tensor.dims[i], kMaxElements + 1);
    count *= i == 1 ? stored_channels(tensor.format, size) : size;
    require(count <= kMaxElements, "A tensor of ", tensor, " exceeds the limit of ", kMaxElements,
            " elements.\nUse a smaller batch or image.");
  }
  return count;
}

int64_t stored_bytes(const TdTensor& tensor) {
  return stored_elements(tensor) * element_bytes(element_of(tensor));
}

void expect_shape(const TdTensor& tensor, const char* name, std::initializer_list<int64_t> shape) {
  const auto fits = [](int64_t wanted, int64_t actual) { return wanted < 0 || wanted == actual; };
  if (tensor.rank == int(shape.size()) && std::equal(shape.begin(), shape.end(), tensor.dims, fits))
    return;
  std::string expected;
  for (const int64_t size : shape)
    expected += (expected.empty() ? "" : "x") + (size < 0 ? "*" : text(size));
  require(false, "Input ", name, ": expected ", expected, ", got ", tensor,
          ".\nCheck the node against docs/plugins.md, and the shapes given to the engine.");
}

void expect_within(int64_t value, const char* name, int64_t least, int64_t most) {
  require(value >= least && value <= most, "The ", name, " is ", value, ", outside the limits of ",
          least, " to ", most, ".\nSee the limits in docs/plugins.md.");
}

int64_t output_size(int64_t size, int64_t kernel, int64_t stride, int64_t padding,
                    int64_t dilation) {
  expect_within(size, "map's height or width", 1, kMaxSide);
  const int64_t extent = dilation * (kernel - 1) + 1;
  require(size + padding >= extent, "The kernel spans ", extent,
          " pixels, but the padded map has only ", size + padding, ".\nUse a larger image.");
  return (size + padding - extent) / stride + 1;
}

}  // namespace trt_deform
