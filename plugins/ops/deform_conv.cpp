#include "kernels/deform_conv.h"

#include "operator.h"

namespace trt_deform {
namespace {

enum MaskMode { kNoMask, kSeparateMask, kPackedMask };

Strides strides_of(int format, int64_t channels, int64_t pixels) {
  if (format == TD_LINEAR) return {unsigned(channels * pixels), unsigned(pixels), 1};
  const unsigned padded = round_up(channels, 8);
  return {unsigned(padded * pixels), 1, padded};
}

Strides strides_of(const TdTensor& t) {
  return strides_of(t.format, t.dims[1], t.dims[2] * t.dims[3]);
}

// Inputs: x, offset, mask if separate, weight, optional bias.
class DeformConv : public Operator {
 public:
  explicit DeformConv(const Attributes& a)
      : stride_(a.integers("stride")),
        padding_(a.integers("padding")),
        dilation_(a.integers("dilation")),
        groups_(a.integer("groups")),
        offset_groups_(a.integer("offset_groups")),
        mask_mode_(a.integer("mask_mode")),
        mask_sigmoid_(a.integer("mask_sigmoid") && mask_mode_ != kNoMask),
        relu_(a.integer("relu")),
        weight_(mask_mode_ == kSeparateMask ? 3 : 2) {}

  bool takes(int count) const override { return count == weight_ + 1 || count == weight_ + 2; }

  std::vector<TdDimRule> output_rules() const override {
    return {{0, 0, 1}, {weight_, 0, 1}, {1, 2, 1}, {1, 3, 1}};
  }

  bool supports(const TdTensor* in, int position) const override {
    const TdTensor& t = in[position];
    const bool hwc8 = t.type == TD_HALF && t.format == TD_HWC8;
    if (position == 0) return hwc8 || is_linear_real(t);
    if (position == 1) return (hwc8 && in[0].format == TD_HWC8) || is_linear_real(t);
    if (position < weight_) return t.type == in[1].type && t.format == in[1].format;
    return is_linear(t, position == weight_ ? in[0].type : TD_FLOAT);
  }

  void check(Inputs in) const override {
    const TdTensor &x = in[0], &weight = in[weight_];
    expect_shape(x, "x", {-1, -1, -1, -1});
    expect_shape(weight, "weight", {-1, -1, -1, -1});
    const int64_t batch = x.dims[0], channels = x.dims[1], outputs = weight.dims[0];
    expect_within(channels, "number of input channels", 1, kMaxChannels);
    expect_within(outputs, "number of output channels", 1, kMaxChannels);
    expect_within(weight.dims[1] * weight.dims[2], "number of taps", 1, 1024);
    require(channels % groups_ == 0 && outputs % groups_ == 0 && channels % offset_groups_ == 0,
            "groups (", groups_, ") must divide the ", channels, " input and ", outputs,
            " output channels, and offset_groups (", offset_groups_, ") the input channels.");
    expect_shape(weight, "weight [Co, kh, kw, C / groups]", {outputs, -1, -1, channels / groups_});

    const int64_t height =
        output_size(x.dims[2], weight.dims[1], stride_[0], padding_[0] + padding_[2], dilation_[0]);
    const int64_t width =
        output_size(x.dims[3], weight.dims[2], stride_[1], padding_[1] + padding_[3], dilation_[1]);
    const int64_t samples = offset_groups_ * weight.dims[1] * weight.dims[2];
    expect_shape(in[1], "offset",
                 {batch, (mask_mode_ == kPackedMask ? 3 : 2) * samples, height, width});
    if (mask_mode_ == kSeparateMask) expect_shape(in[2], "mask", {batch, samples, height, width});
    if (in.count > weight_ + 1) expect_shape(in[weight_ + 1], "bias", {outputs});
  }

  int64_t workspace(Inputs in) const override { return deform_conv_workspace(problem(in)); }

  void list_plans(Inputs in, const Device& device, PlanList& plans) const override {
    list_deform_conv_plans(problem(in), device, plans);
  }

  cudaError_t launch(Inputs in, const Buffers& b, const Plan& plan,
                     cudaStream_t stream) const override {
    const ConvProblem p = problem(in);
    expect_aligned(b.inputs[0], "input");
    expect_aligned(b.inputs[weight_], "weight");
    const void* mask = mask_mode_ == kSeparateMask ? b.inputs[2] : nullptr;
    if (mask_mode_ == kPackedMask) {
      mask = static_cast<const char*>(b.inputs[1]) +
             in[1].dims[1] / 3 * 2 * p.offset.channel * element_bytes(p.offset_type);
    }
    const void* bias = in.count > weight_ + 1 ? b.inputs[weight_ + 1] : nullptr;
    return launch_deform_conv(p,
                              {b.inputs[0], b.inputs[1], mask, b.inputs[weight_],
                               static_cast<const float*>(bias), b.output, b.workspace},
                              plan, stream);
  }

  std::vector<float> typical(Inputs, int position) const override {
    return noise(position == 1 ? kTypicalOffset : 0.25f);
  }

 private:
  ConvProblem problem(Inputs in) const {
    const TdTensor &x = in[0], &offset = in[1], &weight = in[weight_];
    const auto axis = [&](int i) {
      return ConvAxis{int(x.dims[2 + i]),
                      int(offset.dims[2 + i]),
                      int(weight.dims[1 + i]),
                      stride_[i],
                      padding_[i],
                      dilation_[i]};
    };
    ConvProblem p{};
    p.type = element_of(x);
    p.offset_type = element_of(offset);
    p.channels_last = x.format == TD_HWC8;
    p.batch = x.dims[0];
    p.channels = x.dims[1];
    p.groups = groups_;
    p.offset_groups = offset_groups_;
    p.taps = weight.dims[1] * weight.dims[2];
    p.group_inputs = p.channels / groups_;
    p.group_outputs = weight.dims[0] / groups_;
    p.offset_inputs = p.channels / offset_groups_;
    p.y = axis(0);
    p.x = axis(1);
    p.input = strides_of(x);
    p.offset = strides_of(offset);
    p.mask = strides_of(mask_mode_ == kSeparateMask ? in[2] : offset);
    p.output = strides_of(x.format, weight.dims[0], offset.dims[2] * offset.dims[3]);
    p.mask_sigmoid = mask_sigmoid_;
    p.relu = relu_;
    return p;
  }

  std::vector<int32_t> stride_, padding_, dilation_;
  int groups_, offset_groups_, mask_mode_;
  bool mask_sigmoid_, relu_;
  int weight_;  // its position among the inputs
};

}  // namespace

OperatorType deform_conv_type() {
  return {"TrtDeformConv",
          {{"stride", TD_INT32, {1, 1}, 1, 1024},
           {"padding", TD_INT32, {0, 0, 0, 0}, 0, 65535},
           {"dilation", TD_INT32, {1, 1}, 1, 1024},
           {"groups", TD_INT32, {1}, 1, kMaxChannels},
           {"offset_groups", TD_INT32, {1}, 1, kMaxChannels},
           {"mask_mode", TD_INT32, {kNoMask}, kNoMask, kPackedMask},
           {"mask_sigmoid", TD_INT32, {0}, 0, 1},
           {"relu", TD_INT32, {0}, 0, 1}},
          make_operator<DeformConv>};
}

}  // namespace trt_deform
