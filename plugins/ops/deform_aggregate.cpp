#include "kernels/deform_aggregate.h"

#include <algorithm>

#include "kernels/transpose.h"
#include "operator.h"

namespace trt_deform {
namespace {

// Inputs: x, offset, mask unless packed.
class DeformAggregate : public Operator {
 public:
  explicit DeformAggregate(const Attributes& a) : channels_first_(a.integer("channels_first")) {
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
    require(p_.packed || !channels_first_, "channels_first needs packed offsets.");
  }

  bool takes(int count) const override { return count == (p_.packed ? 2 : 3); }

  std::vector<Output> outputs() const override {
    if (channels_first_) return like_first_input({{0, 0, 1}, {0, 1, 1}, {1, 2, 1}, {1, 3, 1}});
    return like_first_input({{0, 0, 1}, {1, 1, 1}, {1, 2, 1}, {0, 3, 1}});
  }

  bool supports(const TdTensor* in, int position) const override {
    const TdTensor& t = in[position];
    if (channels_first_) return is_hwc8(t) || is_linear_real(t);
    return position < 2 ? is_linear_real(in[position]) : is_linear(in[2], in[1].type);
  }

  void check(Inputs in) const override {
    const TdTensor x = as_stored(in[0]), offset = as_stored(in[1]);
    expect_shape(x, "x", {-1, -1, -1, -1});
    require(!channels_first_ || x.dims[3] % 8 == 0,
            "channels_first needs a multiple of 8 channels, not ", x.dims[3], ".");
    expect_within(x.dims[3], "number of channels", 1, kMaxChannels);
    require(x.dims[3] % p_.groups == 0, "groups (", p_.groups, ") must divide the ", x.dims[3],
            " channels.");
    const auto size = [](int64_t pixels, const AggregateAxis& axis) {
      return output_size(pixels, axis.kernel, axis.stride, 2 * axis.padding, axis.dilation);
    };
    const int64_t batch = x.dims[0], height = size(x.dims[1], p_.y), width = size(x.dims[2], p_.x);
    const int64_t samples = int64_t{p_.groups} * p_.taps;
    expect_shape(offset, "offset", {batch, height, width, p_.packed ? -1 : 2 * samples});
    if (p_.packed) {
      expect_within(offset.dims[3], "number of the packed offset's channels", 3 * samples,
                    kMaxElements);
    } else {
      expect_shape(in[2], "mask", {batch, height, width, samples});
    }
  }

  int64_t workspace(Inputs in) const override {
    return staged_bytes(in[0]) + staged_bytes(in[1]) + staged_bytes(result(in));
  }

  void list_plans(Inputs in, const Device& device, PlanList& plans) const override {
    list_deform_aggregate_plans(problem(in), device, plans);
    for (Plan& plan : plans) plan.workspace_bytes = workspace(in);
  }

  cudaError_t launch(Inputs in, const Buffers& b, const Plan& plan,
                     cudaStream_t stream) const override {
    const void* mask = b.inputs[in.count - 1];
    expect_aligned(b.inputs[0], "input");
    expect_aligned(b.inputs[1], "offset");
    expect_aligned(mask, "mask");
    const AggregateProblem p = problem(in);
    AggregateData data{b.inputs[0], b.inputs[1], mask, b.outputs[0]};
    char* spare = static_cast<char*>(b.workspace);
    for (int i = 0; i < 2; ++i) {
      if (!staged_bytes(in[i])) continue;
      const int64_t* dims = in[i].dims;
      const cudaError_t status = launch_transpose(element_of(in[i]), b.inputs[i], spare, p.batch,
                                                  dims[1], dims[2] * dims[3], stream);
      if (status) return status;
      if (i == 0) data.input = spare;
      if (i == 1) data.offset = data.mask = spare;
      spare += staged_bytes(in[i]);
    }
    if (!staged_bytes(in[0])) return launch_deform_aggregate(p, data, plan, stream);
    data.output = spare;
    const cudaError_t status = launch_deform_aggregate(p, data, plan, stream);
    if (status) return status;
    return launch_transpose(p.type, spare, b.outputs[0], p.batch, p.y.out_size * p.x.out_size,
                            p.channels, stream);
  }

  std::vector<float> typical(Inputs, int position) const override {
    return noise(position == 1 ? kTypicalOffset : 0.25f);
  }

 private:
  // A planar tensor goes through the workspace, to have its channels last as in HWC8.
  int64_t staged_bytes(const TdTensor& t) const {
    return channels_first_ && t.format == TD_LINEAR ? round_up(stored_bytes(t), 256) : 0;
  }

  // The output of a channels-first node.
  static TdTensor result(Inputs in) {
    TdTensor output = in[0];
    std::copy(in[1].dims + 2, in[1].dims + 4, output.dims + 2);
    return output;
  }

  // As the kernels see it: [N, H, W, C].
  TdTensor as_stored(TdTensor tensor) const {
    if (channels_first_ && tensor.rank == 4)
      std::rotate(tensor.dims + 1, tensor.dims + 2, tensor.dims + 4);
    return tensor;
  }

  AggregateProblem problem(Inputs given) const {
    const TdTensor in[] = {as_stored(given[0]), as_stored(given[1])};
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
    p.offset_row = stored_channels(in[1].format, in[1].dims[3]);
    return p;
  }

  bool channels_first_;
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
           {"softmax", TD_INT32, {0}, 0, 1},
           {"channels_first", TD_INT32, {0}, 0, 1}},
          make_operator<DeformAggregate>};
}

}  // namespace trt_deform
