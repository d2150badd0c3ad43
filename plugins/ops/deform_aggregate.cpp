#include "kernels/deform_aggregate.h"

#include "operator.h"

namespace trt_deform {
namespace {

// Inputs: x, offset, mask unless packed.
class DeformAggregate : public Operator {
 public:
  explicit DeformAggregate(const Attributes& a) {
    const auto axis = [&](int i) {
      return AggregateAxis{0,
                           0,
                           a.integers("kernel")[i],
                           a.integers("stride")[i],
                           a.integers("padding")[i],
                           a.integers("dilation")[i]};
    };
    p_.y = axis(0);
    p_.x = axis(1);
    p_.groups = a.integer("groups");
    p_.offset_scale = a.real("offset_scale");
    p_.remove_center = a.integer("remove_center");
    p_.packed = a.integer("packed");
    p_.softmax = a.integer("softmax");
    p_.taps = p_.y.kernel * p_.x.kernel - p_.remove_center;
    expect_within(p_.taps, "number of taps", 1, kMaxAggregateTaps);
    require(!p_.remove_center || p_.y.kernel * p_.x.kernel % 2,
            "remove_center needs an odd kernel, not ", p_.y.kernel, "x", p_.x.kernel, ".");
  }

  bool takes(int count) const override { return count == (p_.packed ? 2 : 3); }

  std::vector<TdDimRule> output_rules() const override {
    return {{0, 0, 1}, {1, 1, 1}, {1, 2, 1}, {0, 3, 1}};
  }

  bool supports(const TdTensor* in, int position) const override {
    return position < 2 ? is_linear_real(in[position]) : is_linear(in[2], in[1].type);
  }

  void check(Inputs in) const override {
    const TdTensor& x = in[0];
    expect_shape(x, "x", {-1, -1, -1, -1});
    expect_within(x.dims[3], "number of channels", 1, kMaxChannels);
    require(x.dims[3] % p_.groups == 0, "groups (", p_.groups, ") must divide the ", x.dims[3],
            " channels.");
    const auto size = [](int64_t pixels, const AggregateAxis& axis) {
      return output_size(pixels, axis.kernel, axis.stride, 2 * axis.padding, axis.dilation);
    };
    const int64_t batch = x.dims[0], height = size(x.dims[1], p_.y), width = size(x.dims[2], p_.x);
    const int64_t samples = int64_t{p_.groups} * p_.taps;
    expect_shape(in[1], "offset", {batch, height, width, p_.packed ? -1 : 2 * samples});
    if (p_.packed) {
      expect_within(in[1].dims[3], "packed offset's last size", 3 * samples, kMaxElements);
    } else {
      expect_shape(in[2], "mask", {batch, height, width, samples});
    }
  }

  void list_plans(Inputs in, const Device& device, PlanList& plans) const override {
    list_deform_aggregate_plans(problem(in), device, plans);
  }

  cudaError_t launch(Inputs in, const Buffers& b, const Plan& plan,
                     cudaStream_t stream) const override {
    const void* mask = b.inputs[in.count - 1];
    expect_aligned(b.inputs[0], "input");
    expect_aligned(b.inputs[1], "offset");
    expect_aligned(mask, "mask");
    return launch_deform_aggregate(problem(in), {b.inputs[0], b.inputs[1], mask, b.output}, plan,
                                   stream);
  }

  std::vector<float> typical(Inputs, int position) const override {
    return noise(position == 1 ? kTypicalOffset : 0.25f);
  }

 private:
  AggregateProblem problem(Inputs in) const {
    AggregateProblem p = p_;
    p.type = element_of(in[0]);
    p.offset_type = element_of(in[1]);
    p.batch = in[0].dims[0];
    p.y.size = in[0].dims[1];
    p.x.size = in[0].dims[2];
    p.channels = in[0].dims[3];
    p.group_size = p.channels / p.groups;
    p.y.out_size = in[1].dims[1];
    p.x.out_size = in[1].dims[2];
    p.offset_row = in[1].dims[3];
    return p;
  }

  AggregateProblem p_{};  // the part that the attributes decide
};

}  // namespace

OperatorType deform_aggregate_type() {
  return {"TrtDeformAggregate",
          {{"kernel", TD_INT32, {3, 3}, 1, kMaxAggregateTaps},
           {"stride", TD_INT32, {1, 1}, 1, 1024},
           {"padding", TD_INT32, {0, 0}, 0, 65535},
           {"dilation", TD_INT32, {1, 1}, 1, 1024},
           {"groups", TD_INT32, {1}, 1, kMaxChannels},
           {"offset_scale", TD_FLOAT, {1}, -1e6, 1e6},
           {"remove_center", TD_INT32, {0}, 0, 1},
           {"packed", TD_INT32, {0}, 0, 1},
           {"softmax", TD_INT32, {0}, 0, 1}},
          make_operator<DeformAggregate>};
}

}  // namespace trt_deform
