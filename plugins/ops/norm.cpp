#include "kernels/norm.h"

#include <algorithm>

#include "operator.h"

namespace trt_deform {
namespace {

FieldSpec epsilon_field() { return {"epsilon", TD_FLOAT, {1e-5}, 0, 1e6}; }

// Inputs: x, the residual if there is one, scale, bias. The output has x's shape.
class Norm : public Operator {
 public:
  Norm(const Attributes& a, int rank, int maps)
      : rank_(rank), maps_(maps), epsilon_(a.real("epsilon")) {}

  bool is_deformable() const override { return false; }
  bool takes(int count) const override { return count == maps_ + 2; }

  std::vector<Output> outputs() const override {
    std::vector<TdDimRule> rules;
    for (int axis = 0; axis < rank_; ++axis) rules.push_back({0, axis, 1});
    return like_first_input(rules);
  }

  std::vector<float> typical(Inputs, int) const override { return noise(1.f); }

 protected:
  // The number of channels, which lie along `axis`.
  int64_t check_channels(Inputs in, int axis) const {
    require(in[0].rank == rank_, "Input x: expected ", rank_, " dimensions, got ", in[0],
            ".\nCheck the node against docs/plugins.md.");
    const int64_t channels = in[0].dims[axis];
    expect_within(channels, "number of channels", 1, kMaxChannels);
    expect_shape(in[maps_], "scale", {channels});
    expect_shape(in[maps_ + 1], "bias", {channels});
    return channels;
  }

  NormData data(const Buffers& b) const {
    for (int i = 0; i < maps_ + 2; ++i) expect_aligned(b.inputs[i], "input");
    return {b.inputs[0], maps_ == 2 ? b.inputs[1] : nullptr,
            static_cast<const float*>(b.inputs[maps_]),
            static_cast<const float*>(b.inputs[maps_ + 1]), b.outputs[0]};
  }

  int rank_, maps_;
  float epsilon_;
};

class LayerNorm : public Norm {
 public:
  explicit LayerNorm(const Attributes& a) : Norm(a, a.integer("rank"), 1 + a.integer("residual")) {}

  int64_t most_batch() const override { return kMaxElements; }

  bool supports(const TdTensor* in, int position) const override {
    if (position == 0) return is_linear_real(in[0]);
    return is_linear(in[position], position < maps_ ? in[0].type : TD_FLOAT);
  }

  void check(Inputs in) const override {
    check_channels(in, rank_ - 1);
    const TdTensor &x = in[0], &residual = in[maps_ - 1];
    require(residual.rank == rank_ && std::equal(x.dims, x.dims + rank_, residual.dims),
            "Input residual: expected ", x, ", got ", residual,
            ".\nCheck the node against docs/plugins.md, and the shapes given to the engine.");
  }

  void list_plans(Inputs in, const Device& device, PlanList& plans) const override {
    list_layer_norm_plans(problem(in), device, plans);
  }

  cudaError_t launch(Inputs in, const Buffers& b, const Plan& plan,
                     cudaStream_t stream) const override {
    return launch_layer_norm(problem(in), data(b), plan, stream);
  }

 private:
  LayerNormProblem problem(Inputs in) const {
    const int channels = in[0].dims[rank_ - 1];
    return {element_of(in[0]), int(stored_elements(in[0]) / channels), channels, epsilon_};
  }
};

class GroupNorm : public Norm {
 public:
  explicit GroupNorm(const Attributes& a)
      : Norm(a, 4, 1), group_size_(a.integer("group_size")), activation_(activation_of(a)) {}

  bool supports(const TdTensor* in, int position) const override {
    if (position > 0) return is_linear(in[position], TD_FLOAT);
    return is_linear_real(in[0]) || (is_hwc8(in[0]) && group_norm_takes_hwc8(group_size_));
  }

  void check(Inputs in) const override {
    const int64_t channels = check_channels(in, 1);
    require(channels % group_size_ == 0, "group_size (", group_size_, ") must divide the ",
            channels, " channels.");
  }

  void list_plans(Inputs in, const Device& device, PlanList& plans) const override {
    list_group_norm_plans(problem(in), device, plans);
  }

  cudaError_t launch(Inputs in, const Buffers& b, const Plan& plan,
                     cudaStream_t stream) const override {
    return launch_group_norm(problem(in), data(b), plan, stream);
  }

 private:
  GroupNormProblem problem(Inputs in) const {
    const int64_t* dims = in[0].dims;
    return {element_of(in[0]), is_hwc8(in[0]),         int(dims[0]), int(dims[1]),
            group_size_,       int(dims[2] * dims[3]), epsilon_,     activation_};
  }

  int group_size_;
  Activation activation_;
};

}  // namespace

OperatorType layer_norm_type() {
  return {
      "TrtDeformLayerNorm",
      {{"rank", TD_INT32, {3}, 2, TD_MAX_RANK}, {"residual", TD_INT32, {0}, 0, 1}, epsilon_field()},
      make_operator<LayerNorm>};
}

OperatorType group_norm_type() {
  return {"TrtDeformGroupNorm",
          with_activation({{"group_size", TD_INT32, {1}, 1, kMaxChannels}, epsilon_field()}),
          make_operator<GroupNorm>};
}

}  // namespace trt_deform
