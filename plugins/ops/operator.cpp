#include "operator.h"

#include <random>

namespace trt_deform {

const std::vector<OperatorType>& operator_types() {
  static const std::vector<OperatorType> types = [] {
    std::vector<OperatorType> all{deform_conv_type(),
                                  deform_aggregate_type(),
                                  deform_attn_type(),
                                  deform_multiview_type(),
                                  deform_conv_int8_type(),
                                  deform_attn_int8_type(),
                                  layer_norm_type(),
                                  group_norm_type(),
                                  dense_attn_type(),
                                  upsample_type(),
                                  flatten_maps_type(),
                                  gather_rows_type(),
                                  frame_type(),
                                  decode_type(),
                                  chain_type()};
    for (OperatorType& type : all) {
      type.schema.push_back({"block_size", TD_INT32, {TD_BLOCK_UNSET}, TD_BLOCK_DEFAULT, 1 << 16});
    }
    return all;
  }();
  return types;
}

Schema with_activation(Schema schema) {
  schema.push_back({"relu", TD_INT32, {Activation::kNone}, Activation::kNone, Activation::kSilu});
  schema.push_back({"slope", TD_FLOAT, {0}, -1e6, 1e6});
  return schema;
}

Activation activation_of(const Attributes& a) {
  return {Activation::Kind(a.integer("relu")), a.real("slope")};
}

Schema with_quantization_scales(Schema schema) {
  for (const char* name : {"input_scale", "output_scale"})
    schema.push_back({name, TD_FLOAT, {1}, 0, 1e6});
  return schema;
}

QuantizationScales quantization_scales_of(const Attributes& a) {
  const QuantizationScales scales{a.real("input_scale"), a.real("output_scale")};
  require(scales.input > 0 && scales.output > 0, "input_scale and output_scale must be above 0.");
  return scales;
}

std::vector<float> noise(float deviation, int64_t count) {
  std::mt19937 random;
  std::vector<float> values(count);
  for (float& value : values) {
    const uint32_t bits = random();  // the sum of its four bytes has mean 510 and deviation 147.8
    const int sum = (bits & 255) + (bits >> 8 & 255) + (bits >> 16 & 255) + (bits >> 24);
    value = (sum - 510) / 147.8f * deviation;
  }
  return values;
}

void expect_aligned(const void* address, const char* name) {
  require(address && reinterpret_cast<uintptr_t>(address) % 16 == 0, "The ", name, " is at ",
          address, ", but must be at a multiple of 16 bytes.\nPass the start of a GPU allocation.");
}

}  // namespace trt_deform
