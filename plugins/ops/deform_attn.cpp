#include "kernels/deform_attn.h"

#include <algorithm>
#include <cmath>
#include <limits>
#include <numeric>

#include "levels.h"
#include "operator.h"

namespace trt_deform {
namespace {

// Each query's (x, y): its own pixel in an encoder, and anywhere otherwise.
std::vector<float> typical_anchors(const AttnProblem& p) {
  std::vector<float> anchors;
  const std::vector<float> shapes = typical_levels(p.pixels, p.levels);
  for (int level = 0; level < p.levels && p.queries == p.pixels; ++level) {
    const int side = shapes[2 * level];
    for (int i = 0; i < side * side; ++i) {
      anchors.insert(anchors.end(), {(i % side + 0.5f) / side, (i / side + 0.5f) / side});
    }
  }
  for (const float value : noise(100.f, 2 * p.queries))
    anchors.push_back(value - std::floor(value));
  anchors.resize(2 * p.queries);
  return anchors;
}

// For one image.
std::vector<float> typical_locations(const AttnProblem& p) {
  const int64_t row = (p.packed ? 3 : 2) * p.points, rows = int64_t{p.queries} * p.heads;
  if (p.reference != Reference::kNone) return noise(kTypicalOffset);
  const std::vector<float> shapes = typical_levels(p.pixels, p.levels),
                           anchors = typical_anchors(p);
  std::vector<float> values = noise(kTypicalOffset, rows * row);
  for (int64_t r = 0; r < rows; ++r) {
    float* value = &values[r * row];
    for (int level = 0; level < p.levels; ++level) {
      for (int i = 0; i < 2 * p.level_points[level]; ++i, ++value) {
        *value = anchors[r / p.heads * 2 + i % 2] + *value / shapes[2 * level];
      }
    }
  }
  return values;
}

std::vector<float> typical_references(const AttnProblem& p) {
  const std::vector<float> anchors = typical_anchors(p);
  std::vector<float> values(int64_t{p.queries} * p.reference_levels * p.reference_width);
  for (size_t i = 0; i < values.size(); ++i) {
    const bool box_size = p.reference == Reference::kBoxes && i % 4 >= 2;
    values[i] = box_size ? 0.2f : anchors[i / (p.reference_levels * p.reference_width) * 2 + i % 2];
  }
  return values;
}

// Inputs: value, shapes, locations, weights unless packed, reference if there is one.
class DeformAttn : public Operator {
 public:
  explicit DeformAttn(const Attributes& a) {
    const std::vector<int32_t>& points = a.integers("points");
    p_.levels = points.size();
    p_.points = std::accumulate(points.begin(), points.end(), 0);
    expect_within(p_.levels, "number of levels", 1, kMaxLevels);
    expect_within(p_.points, "number of points", 1, kMaxPoints);
    std::copy(points.begin(), points.end(), p_.level_points);
    p_.reference = static_cast<Reference>(a.integer("reference_mode"));
    p_.box_scale = a.real("box_scale");
    p_.softmax = a.integer("softmax");
    p_.packed = a.integer("packed");
    p_.discrete = a.integer("discrete");
    p_.first_channel = a.integers("value_slice")[0];
    channels_ = a.integers("value_slice")[1];
    require(channels_ || !p_.first_channel, "value_slice has a start, but no channels.");
  }

  bool takes(int count) const override { return count == weights() + 1 + has_reference(); }

  std::vector<Output> outputs() const override {
    return like_first_input(
        {{0, 0, 1}, {2, 1, 1}, channels_ ? constant(channels_) : TdDimRule{0, 2, 2}});
  }

  bool supports(const TdTensor* in, int position) const override {
    if (position == 1) return is_linear(in[1], TD_INT32);
    const bool normalised = position > weights() || (position == 2 && !has_reference());
    return normalised ? is_linear(in[position], TD_FLOAT) : is_linear_real(in[position]);
  }

  void check(Inputs in) const override {
    const TdTensor &value = in[0], &locations = in[2];
    expect_shape(value, "value", {-1, -1, -1, -1});
    const int64_t batch = value.dims[0], size = value.dims[3], all = value.dims[2] * size;
    expect_within(value.dims[1], "number of pixels", 1, kMaxPixels);
    expect_within(all, "number of channels", 1, kMaxChannels);
    require(p_.first_channel + channels_ <= all && p_.first_channel % size == 0 &&
                channels_ % size == 0,
            "value_slice must be whole heads of the value, which is ", value, ".");
    const int64_t heads = (channels_ ? channels_ : all) / size;
    expect_shape(in[1], "shapes", {p_.levels, 2});
    if (p_.packed) {
      expect_shape(locations, "locations", {batch, -1, heads, 3 * p_.points});
    } else {
      expect_shape(locations, "locations", {batch, -1, heads, p_.points, 2});
      expect_shape(in[3], "weights", {batch, locations.dims[1], heads, p_.points});
    }
    if (!has_reference()) return;
    const TdTensor& reference = in[in.count - 1];
    const int64_t pairs = std::max<int64_t>(reference.dims[3] / 2, 1);
    expect_shape(reference, "reference",
                 {reference.dims[0] == 1 ? 1 : batch, locations.dims[1],
                  reference.dims[2] == 1 ? 1 : p_.levels,
                  p_.reference == Reference::kBoxes ? 4 : 2 * pairs});
  }

  void list_plans(Inputs in, const Device& device, PlanList& plans) const override {
    list_deform_attn_plans(problem(in), device, plans);
  }

  cudaError_t launch(Inputs in, const Buffers& b, const Plan& plan,
                     cudaStream_t stream) const override {
    const void* reference = has_reference() ? b.inputs[in.count - 1] : nullptr;
    expect_aligned(b.inputs[0], "value");
    if (reference) expect_aligned(reference, "reference");
    const AttnData data{
        b.inputs[0],         static_cast<const int32_t*>(b.inputs[1]), b.inputs[2],
        b.inputs[weights()], static_cast<const float*>(reference),     b.outputs[0]};
    return launch_deform_attn(problem(in), data, plan, stream);
  }

  std::vector<float> typical(Inputs in, int position) const override {
    if (position == 1) return typical_levels(in[0].dims[1], p_.levels);
    if (position == 2) return typical_locations(problem(in));
    return position > weights() ? typical_references(problem(in)) : noise(0.25f);
  }

 protected:
  bool has_reference() const { return p_.reference != Reference::kNone; }
  int weights() const { return p_.packed ? 2 : 3; }  // the input that holds them

  AttnProblem problem(Inputs in) const {
    AttnProblem p = p_;
    p.type = element_of(in[0]);
    p.locations_type = element_of(in[2]);
    p.weights_type = element_of(in[weights()]);
    p.batch = in[0].dims[0];
    p.pixels = in[0].dims[1];
    p.heads = in[2].dims[2];
    p.head_size = in[0].dims[3];
    p.pitch = in[0].dims[2] * p.head_size;
    p.queries = in[2].dims[1];
    if (has_reference()) {
      const TdTensor& reference = in[in.count - 1];
      p.reference_batch = reference.dims[0];
      p.reference_levels = reference.dims[2];
      p.reference_width = reference.dims[3];
    }
    return p;
  }

  AttnProblem p_{};  // the part that the attributes decide
  int channels_;     // that it reads of each pixel, or 0 for all
};

// The same, with INT8 values and output.
class DeformAttnInt8 : public DeformAttn {
 public:
  explicit DeformAttnInt8(const Attributes& a) : DeformAttn(a) {
    const QuantizationScales scales = quantization_scales_of(a);
    p_.scale_ratio = std::max(scales.input / scales.output, std::numeric_limits<float>::min());
    expect_within(p_.points, "number of points", 1, kMaxInt8Points);
  }

  bool supports(const TdTensor* in, int position) const override {
    return position ? DeformAttn::supports(in, position) : is_linear(in[0], TD_INT8);
  }

  void check(Inputs in) const override {
    DeformAttn::check(in);
    require(in[0].dims[3] % vector_width(Element::kInt8) == 0,
            "An INT8 head's size must be a multiple of 16, not ", in[0].dims[3], ".");
  }
};

Schema attn_schema() {
  return {{"points", TD_INT32, {}, 1, kMaxPoints},
          {"reference_mode", TD_INT32, {0}, 0, 2},
          {"box_scale", TD_FLOAT, {0.5}, -1e6, 1e6},
          {"softmax", TD_INT32, {0}, 0, 1},
          {"packed", TD_INT32, {0}, 0, 1},
          {"discrete", TD_INT32, {0}, 0, 2},
          {"value_slice", TD_INT32, {0, 0}, 0, kMaxChannels}};
}

}  // namespace

OperatorType deform_attn_type() {
  return {"TrtDeformAttn", attn_schema(), make_operator<DeformAttn>};
}

OperatorType deform_attn_int8_type() {
  return {"TrtDeformAttnInt8", with_quantization_scales(attn_schema()),
          make_operator<DeformAttnInt8>};
}

}  // namespace trt_deform
