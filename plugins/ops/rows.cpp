#include "kernels/rows.h"

#include <algorithm>
#include <numeric>

#include "operator.h"

namespace trt_deform {
namespace {

constexpr int kMostRows = 1 << 24;

// Inputs: maps [N, C, H, W]. The output is [N, the pixels of all, C].
class FlattenMaps : public Operator {
 public:
  explicit FlattenMaps(const Attributes& a) : pixels_(a.integers("pixels")) {
    expect_within(pixels_.size(), "number of maps", 1, kMostMaps);
    rows_ = std::accumulate(pixels_.begin(), pixels_.end(), 0);
  }

  bool is_deformable() const override { return false; }
  bool takes(int count) const override { return count == int(pixels_.size()); }

  std::vector<Output> outputs() const override {
    return {{kLikeFirstInput, {kBatch, constant(rows_), {0, 1, 1}}, /*linear=*/true}};
  }

  bool supports(const TdTensor* in, int position) const override {
    if (position == 0) return is_hwc8(in[0]) || is_linear_real(in[0]);
    return in[position].type == in[0].type && in[position].format == in[0].format;
  }

  void check(Inputs in) const override {
    expect_shape(in[0], "x0", {-1, -1, -1, -1});
    const int64_t channels = in[0].dims[1];
    expect_within(channels, "number of channels", 1, kMaxChannels);
    require(channels % 8 == 0, "The ", channels, " channels must be a multiple of 8.");
    for (int i = 0; i < in.count; ++i) {
      expect_shape(in[i], "each map", {in[0].dims[0], channels, -1, -1});
      require(in[i].dims[2] * in[i].dims[3] == pixels_[i], "Map ", i, " is ", in[i],
              ", and must have ", pixels_[i], " pixels.");
    }
  }

  void list_plans(Inputs in, const Device&, PlanList& plans) const override {
    list_flatten_plans(problem(in), plans);
  }

  cudaError_t launch(Inputs in, const Buffers& b, const Plan& plan,
                     cudaStream_t stream) const override {
    FlattenData data{{}, b.outputs[0]};
    for (int i = 0; i < in.count; ++i) expect_aligned(data.maps[i] = b.inputs[i], "input");
    expect_aligned(data.output, "output");
    return launch_flatten(problem(in), data, plan, stream);
  }

  std::vector<float> typical(Inputs, int) const override { return noise(1.f); }

 private:
  FlattenProblem problem(Inputs in) const {
    const TdTensor& x = in[0];
    FlattenProblem p{element_of(x), is_hwc8(x), int(x.dims[0]), int(x.dims[1]), rows_, {}};
    std::copy(pixels_.begin(), pixels_.end(), p.pixels);
    return p;
  }

  std::vector<int> pixels_;
  int rows_;
};

// Inputs: x [N or 1, S, C], rows [N, K]. The output is [N, K, C].
class GatherRows : public Operator {
 public:
  explicit GatherRows(const Attributes&) {}

  bool is_deformable() const override { return false; }
  bool takes(int count) const override { return count == 2; }

  std::vector<Output> outputs() const override {
    return like_first_input({{1, 0, 1}, {1, 1, 1}, {0, 2, 1}});
  }

  bool supports(const TdTensor* in, int position) const override {
    return position == 0 ? is_linear_real(in[0]) : is_linear(in[position], TD_INT32);
  }

  void check(Inputs in) const override {
    expect_shape(in[0], "x", {-1, -1, -1});
    expect_within(in[0].dims[1], "number of rows", 1, kMostRows);
    expect_within(in[0].dims[2], "number of channels", 1, kMaxChannels);
    expect_shape(in[1], "rows", {in[0].dims[0] == 1 ? -1 : in[0].dims[0], -1});
  }

  void list_plans(Inputs in, const Device&, PlanList& plans) const override {
    list_gather_rows_plans(problem(in), plans);
  }

  cudaError_t launch(Inputs in, const Buffers& b, const Plan& plan,
                     cudaStream_t stream) const override {
    const GatherRowsData data{b.inputs[0], static_cast<const int32_t*>(b.inputs[1]), b.outputs[0]};
    return launch_gather_rows(problem(in), data, plan, stream);
  }

  std::vector<float> typical(Inputs in, int position) const override {
    return noise(position ? in[0].dims[1] / 2.f : 1.f);
  }

 private:
  static GatherRowsProblem problem(Inputs in) {
    const int64_t *x = in[0].dims, *rows = in[1].dims;
    return {element_of(in[0]), x[0] == 1, int(rows[0]), int(x[1]), int(rows[1]), int(x[2])};
  }
};

}  // namespace

OperatorType flatten_maps_type() {
  return {
      "TrtDeformFlattenMaps", {{"pixels", TD_INT32, {}, 1, kMostRows}}, make_operator<FlattenMaps>};
}

OperatorType gather_rows_type() { return {"TrtDeformGatherRows", {}, make_operator<GatherRows>}; }

}  // namespace trt_deform
