#include "kernels/deform_conv.h"

#include "kernels/deform_conv_int8.h"
#include "operator.h"

namespace trt_deform {
namespace {

enum MaskMode { kNoMask, kSeparateMask, kPackedMask };

Strides strides_of(int format, int64_t channels, int64_t pixels) {
  if (format == TD_LINEAR) return {unsigned(channels * pixels), unsigned(pixels), 1};
  const unsigned padded = stored_channels(format, channels);
  return {unsigned(padded * pixels), 1, padded};
}

Strides strides_of(const TdTensor& t) {
  return strides_of(t.format, t.dims[1], t.dims[2] * t.dims[3]);
}

Strides plane_strides(int64_t channels, int64_t pixels) {
  return {unsigned(stored_channels(TD_CHW32, channels) * pixels), unsigned(kPlaneChannels * pixels),
          kPlaneChannels};
}

// Inputs: x, offset, mask if separate, weight, optional bias.
class DeformConv : public Operator {
 public:
  explicit DeformConv(const Attributes& a, bool int8 = false)
      : stride_(a.integers("stride")),
        padding_(a.integers("padding")),
        dilation_(a.integers("dilation")),
        groups_(a.integer("groups")),
        offset_groups_(a.integer("offset_groups")),
        mask_mode_(a.integer("mask_mode")),
        mask_sigmoid_(a.integer("mask_sigmoid") && mask_mode_ != kNoMask),
        activation_(activation_of(a)),
        weight_(mask_mode_ == kSeparateMask ? 3 : 2),
        bias_(weight_ + 1 + int8),
        packing_(int8 ? 4 : 1) {}

  bool takes(int count) const override { return count == bias_ || count == bias_ + 1; }

  std::vector<Output> outputs() const override {
    return like_first_input({{0, 0, 1}, {weight_, 0, 1}, {1, 2, 1}, {1, 3, 1}});
  }

  bool supports(const TdTensor* in, int position) const override {
    const TdTensor& t = in[position];
    if (position == 0) return is_hwc8(t) || is_linear_real(t);
    if (position == 1) return (is_hwc8(t) && is_hwc8(in[0])) || is_linear_real(t);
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
    require(channels / groups_ % packing_ == 0, "A group's ", channels / groups_,
            " input channels must be a multiple of ", packing_, ".");
    expect_shape(weight, packing_ == 1 ? "weight [Co, kh, kw, C / groups]" : "weight",
                 {outputs, -1, -1, channels / groups_ / packing_});

    const int64_t height =
        output_size(x.dims[2], weight.dims[1], stride_[0], padding_[0] + padding_[2], dilation_[0]);
    const int64_t width =
        output_size(x.dims[3], weight.dims[2], stride_[1], padding_[1] + padding_[3], dilation_[1]);
    const int64_t samples = offset_groups_ * weight.dims[1] * weight.dims[2];
    expect_shape(in[1], "offset",
                 {batch, (mask_mode_ == kPackedMask ? 3 : 2) * samples, height, width});
    if (mask_mode_ == kSeparateMask) expect_shape(in[2], "mask", {batch, samples, height, width});
    if (bias_ > weight_ + 1) expect_shape(in[weight_ + 1], "weight_scale", {outputs});
    if (in.count > bias_) expect_shape(in[bias_], "bias", {outputs});
  }

  int64_t workspace(Inputs in) const override { return deform_conv_workspace(problem(in)); }

  void list_plans(Inputs in, const Device& device, PlanList& plans) const override {
    list_deform_conv_plans(problem(in), device, plans);
  }

  cudaError_t launch(Inputs in, const Buffers& b, const Plan& plan,
                     cudaStream_t stream) const override {
    const ConvProblem p = problem(in);
    return launch_deform_conv(p, data(p, in, b), plan, stream);
  }

  std::vector<float> typical(Inputs, int position) const override {
    return noise(position == 1 ? kTypicalOffset : 0.25f);
  }

 protected:
  ConvData data(const ConvProblem& p, Inputs in, const Buffers& b) const {
    expect_aligned(b.inputs[0], "input");
    expect_aligned(b.inputs[weight_], "weight");
    const void* mask = mask_mode_ == kSeparateMask ? b.inputs[2] : nullptr;
    if (mask_mode_ == kPackedMask) {
      mask = static_cast<const char*>(b.inputs[1]) +
             in[1].dims[1] / 3 * 2 * p.offset.channel * element_bytes(p.offset_type);
    }
    const float* bias = in.count > bias_ ? static_cast<const float*>(b.inputs[bias_]) : nullptr;
    return {b.inputs[0], b.inputs[1],  mask,        b.inputs[weight_],
            bias,        b.outputs[0], b.workspace, nullptr};
  }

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
    p.activation = activation_;
    return p;
  }

  std::vector<int32_t> stride_, padding_, dilation_;
  int groups_, offset_groups_, mask_mode_;
  bool mask_sigmoid_;
  Activation activation_;
  int weight_, bias_;  // their positions among the inputs
  int packing_;        // the channels in each of weight's elements
};

// Inputs: x, offset, mask if separate, weight in words of four, weight_scale, optional bias.
class DeformConvInt8 : public DeformConv {
 public:
  explicit DeformConvInt8(const Attributes& a)
      : DeformConv(a, true), scales_(quantization_scales_of(a)) {}

  bool supports(const TdTensor* in, int position) const override {
    const TdTensor& t = in[position];
    if (position == 0) return t.type == TD_INT8 && t.format == TD_CHW32;
    if (position >= weight_) return is_linear(t, position == weight_ ? TD_INT32 : TD_FLOAT);
    // An INT8 convolution writes its floats in CHW32, of which one plane has channels last.
    const bool one_plane = t.format == TD_CHW32 && t.dims[1] > 0 && t.dims[1] <= kPlaneChannels;
    if (position == 1) return is_hwc8(t) || is_linear_real(t) || (is_real(t) && one_plane);
    return t.type == in[1].type && t.format == in[1].format;
  }

  int64_t workspace(Inputs in) const override { return deform_conv_int8_workspace(quantized(in)); }

  void list_plans(Inputs in, const Device& device, PlanList& plans) const override {
    list_deform_conv_int8_plans(quantized(in), device, plans);
  }

  cudaError_t launch(Inputs in, const Buffers& b, const Plan& plan,
                     cudaStream_t stream) const override {
    const ConvProblem p = quantized(in);
    ConvData own = data(p, in, b);
    own.weight_scale = static_cast<const float*>(b.inputs[weight_ + 1]);
    for (int i = weight_ + 1; i < in.count; ++i) expect_aligned(b.inputs[i], "scale or bias");
    return launch_deform_conv_int8(p, own, plan, stream);
  }

  std::vector<float> typical(Inputs in, int position) const override {
    constexpr float kTypicalInt8 = 30.f;
    return position && position != weight_ ? DeformConv::typical(in, position)
                                           : noise(kTypicalInt8);
  }

 private:
  ConvProblem quantized(Inputs in) const {
    ConvProblem p = problem(in);
    p.input = plane_strides(p.channels, in[0].dims[2] * in[0].dims[3]);
    p.output = plane_strides(in[weight_].dims[0], in[1].dims[2] * in[1].dims[3]);
    p.input_scale = scales_.input;
    p.output_scale = scales_.output;
    return p;
  }

  QuantizationScales scales_;
};

Schema conv_schema() {
  return with_activation({{"stride", TD_INT32, {1, 1}, 1, 1024},
                          {"padding", TD_INT32, {0, 0, 0, 0}, 0, 65535},
                          {"dilation", TD_INT32, {1, 1}, 1, 1024},
                          {"groups", TD_INT32, {1}, 1, kMaxChannels},
                          {"offset_groups", TD_INT32, {1}, 1, kMaxChannels},
                          {"mask_mode", TD_INT32, {kNoMask}, kNoMask, kPackedMask},
                          {"mask_sigmoid", TD_INT32, {0}, 0, 1}});
}

}  // namespace

OperatorType deform_conv_type() {
  return {"TrtDeformConv", conv_schema(), make_operator<DeformConv>};
}

OperatorType deform_conv_int8_type() {
  return {"TrtDeformConvInt8", with_quantization_scales(conv_schema()),
          make_operator<DeformConvInt8>};
}

}  // namespace trt_deform
