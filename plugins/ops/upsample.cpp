#include "kernels/upsample.h"

#include "operator.h"

namespace trt_deform {
namespace {

// Inputs: x [N, C, H, W], residual [N, C, Ho, Wo], weight [kh, kw, C]. The output is like residual.
class Upsample : public Operator {
 public:
  explicit Upsample(const Attributes& a)
      : stride_(a.integers("stride")), padding_(a.integers("padding")) {}

  bool is_deformable() const override { return false; }
  bool takes(int count) const override { return count == 3; }

  std::vector<Output> outputs() const override {
    return like_first_input({{1, 0, 1}, {1, 1, 1}, {1, 2, 1}, {1, 3, 1}});
  }

  bool supports(const TdTensor* in, int position) const override {
    if (position == 0) return is_hwc8(in[0]) || is_linear_real(in[0]);
    if (position == 1) return in[1].type == in[0].type && in[1].format == in[0].format;
    return is_linear(in[position], in[0].type);
  }

  void check(Inputs in) const override {
    const TdTensor &x = in[0], &weight = in[2];
    expect_shape(x, "x", {-1, -1, -1, -1});
    const int64_t channels = x.dims[1];
    expect_within(channels, "number of channels", 1, kMaxChannels);
    require(channels % 8 == 0, "The ", channels, " channels must be a multiple of 8.");
    expect_shape(weight, "weight", {-1, -1, channels});
    expect_within(weight.dims[0] * weight.dims[1], "number of taps", 1, 1024);
    int64_t size[2];
    for (int i = 0; i < 2; ++i) {
      expect_within(x.dims[2 + i], "height or width of x", 1, kMaxSide);
      size[i] = (x.dims[2 + i] - 1) * stride_[i] + weight.dims[i] - 2 * padding_[i];
      expect_within(size[i], "height or width of the output", 1, 65535);  // a grid's y axis
    }
    expect_shape(in[1], "residual", {x.dims[0], channels, size[0], size[1]});
  }

  void list_plans(Inputs in, const Device& device, PlanList& plans) const override {
    list_upsample_plans(problem(in), device, plans);
  }

  cudaError_t launch(Inputs in, const Buffers& b, const Plan& plan,
                     cudaStream_t stream) const override {
    for (int i = 0; i < in.count; ++i) expect_aligned(b.inputs[i], "input");
    return launch_upsample(problem(in), {b.inputs[0], b.inputs[1], b.inputs[2], b.outputs[0]}, plan,
                           stream);
  }

  std::vector<float> typical(Inputs, int) const override { return noise(1.f); }

 private:
  UpsampleProblem problem(Inputs in) const {
    const auto axis = [&](int i) {
      return UpsampleAxis{int(in[0].dims[2 + i]), int(in[1].dims[2 + i]), int(in[2].dims[i]),
                          stride_[i], padding_[i]};
    };
    return {element_of(in[0]),  is_hwc8(in[0]), int(in[0].dims[0]),
            int(in[0].dims[1]), axis(0),        axis(1)};
  }

  std::vector<int> stride_, padding_;
};

}  // namespace

OperatorType upsample_type() {
  return {"TrtDeformUpsample",
          {{"stride", TD_INT32, {1, 1}, 1, 1024}, {"padding", TD_INT32, {0, 0}, 0, 65535}},
          make_operator<Upsample>};
}

}  // namespace trt_deform
