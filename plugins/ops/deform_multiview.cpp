#include "kernels/deform_multiview.h"

#include <cmath>

#include "levels.h"
#include "operator.h"

namespace trt_deform {
namespace {

std::vector<float> typical_shapes(const MultiviewProblem& p) {
  return typical_levels(p.pixels / p.cameras, p.levels);
}

std::vector<float> typical_starts(const MultiviewProblem& p) {
  const std::vector<float> shapes = typical_shapes(p);
  std::vector<float> starts{0.f};
  for (int64_t map = 0; map + 1 < int64_t{p.cameras} * p.levels; ++map)
    starts.push_back(starts.back() + shapes[map % p.levels * 2] * shapes[map % p.levels * 2 + 1]);
  return starts;
}

// For one image: an anchor's points lie close together, in one camera.
std::vector<float> typical_locations(const MultiviewProblem& p) {
  const int64_t row = int64_t{2} * p.points * p.cameras;
  const std::vector<float> centres = noise(100.f, int64_t{2} * p.anchors);
  std::vector<float> values = noise(0.02f, p.anchors * row);
  for (int64_t i = 0; i < p.anchors * row; ++i) {
    const float centre = centres[i / row * 2 + i % 2];
    values[i] += i / 2 % p.cameras == i / row % p.cameras ? centre - std::floor(centre) : -2.f;
  }
  return values;
}

// Inputs: features, shapes, starts, locations, weights.
class DeformMultiview : public Operator {
 public:
  explicit DeformMultiview(const Attributes& a) : gate_(a.integer("gate")) {}

  bool takes(int count) const override { return count == 5; }

  std::vector<Output> outputs() const override {
    return like_first_input({{0, 0, 1}, {3, 1, 1}, {0, 2, 1}});
  }

  bool supports(const TdTensor* in, int position) const override {
    if (position == 1 || position == 2) return is_linear(in[position], TD_INT32);
    return position == 3 ? is_linear(in[position], TD_FLOAT) : is_linear_real(in[position]);
  }

  void check(Inputs in) const override {
    const TdTensor &features = in[0], &shapes = in[1], &locations = in[3], &weights = in[4];
    expect_shape(features, "features", {-1, -1, -1});
    const int64_t batch = features.dims[0], channels = features.dims[2];
    expect_within(features.dims[1], "number of pixels", 1, kMaxPixels);
    expect_within(channels, "number of channels", 1, kMaxChannels);
    expect_shape(shapes, "shapes", {-1, -1, 2});
    const int64_t cameras = shapes.dims[0], levels = shapes.dims[1];
    expect_within(cameras, "number of cameras", 1, kMaxElements);
    expect_within(levels, "number of levels", 1, kMaxLevels);
    expect_shape(in[2], "starts", {cameras, levels});
    expect_shape(locations, "locations", {batch, -1, -1, cameras, 2});
    expect_within(locations.dims[2], "number of points", 1, kMaxElements);
    expect_shape(weights, "weights",
                 {batch, locations.dims[1], locations.dims[2], cameras, levels, -1});
    expect_within(weights.dims[5], "number of groups", 1, kMaxElements);
    require(channels % weights.dims[5] == 0, "The weights have ", weights.dims[5],
            " groups, which do not divide the ", channels,
            " channels.\nCheck the node against docs/plugins.md.");
  }

  void list_plans(Inputs in, const Device& device, PlanList& plans) const override {
    list_deform_multiview_plans(problem(in), device, plans);
  }

  cudaError_t launch(Inputs in, const Buffers& b, const Plan& plan,
                     cudaStream_t stream) const override {
    expect_aligned(b.inputs[0], "features");
    const MultiviewData data{b.inputs[0],
                             static_cast<const int32_t*>(b.inputs[1]),
                             static_cast<const int32_t*>(b.inputs[2]),
                             static_cast<const float*>(b.inputs[3]),
                             b.inputs[4],
                             b.outputs[0]};
    return launch_deform_multiview(problem(in), data, plan, stream);
  }

  std::vector<float> typical(Inputs in, int position) const override {
    if (position == 1) return typical_shapes(problem(in));
    if (position == 2) return typical_starts(problem(in));
    return position == 3 ? typical_locations(problem(in)) : noise(0.25f);
  }

 private:
  MultiviewProblem problem(Inputs in) const {
    MultiviewProblem p{element_of(in[0]), element_of(in[4]), gate_};
    p.batch = in[0].dims[0];
    p.pixels = in[0].dims[1];
    p.channels = in[0].dims[2];
    p.anchors = in[4].dims[1];
    p.points = in[4].dims[2];
    p.cameras = in[4].dims[3];
    p.levels = in[4].dims[4];
    p.groups = in[4].dims[5];
    return p;
  }

  bool gate_;
};

}  // namespace

OperatorType deform_multiview_type() {
  return {"TrtDeformMultiview", {{"gate", TD_INT32, {1}, 0, 1}}, make_operator<DeformMultiview>};
}

}  // namespace trt_deform
