#include "kernels/frame.h"

#include <algorithm>

#include "operator.h"

namespace trt_deform {
namespace {

constexpr int kLayoutFields = sizeof(FrameLayout) / sizeof(int32_t);
constexpr int64_t kMaxWords = 1 << 29;  // so that a byte's offset has 32 bits
constexpr int kOutputTypes[] = {TD_FLOAT, TD_HALF, TD_INT8};

// Inputs: frame [N, words] and layout [N, 5], both INT32; or one frame [N, H, W, 3] of floats.
// Outputs: image [N, 3, height, width] and placement [N, 6].
class Frame : public Operator {
 public:
  explicit Frame(const Attributes& a)
      : floats_(a.integer("floats")), type_(kOutputTypes[a.integer("output_type")]) {
    const auto axis = [&](int i) {
      const int size = a.integers("size")[i], fit = a.integers("fit")[i];
      require(fit <= size, "fit must not exceed size.");
      return FrameAxis{size, fit ? fit : size, a.integers("round_down")[i] != 0};
    };
    fixed_.y = axis(0), fixed_.x = axis(1);
    fixed_.resize = Resize(a.integer("resize"));
    fixed_.antialias = a.integer("antialias");
    fixed_.bgr = a.integer("bgr");
    require(a.real("output_scale") > 0, "output_scale must be above 0.");
    const float unit = type_ == TD_INT8 ? a.real("output_scale") : 1;
    for (int c = 0; c < 3; ++c) {
      fixed_.scale[c] = a.real("scale", c) / unit;
      fixed_.bias[c] = a.real("bias", c) / unit;
      fixed_.fill[c] = a.real("fill", c) / unit;
    }
  }

  bool is_deformable() const override { return false; }
  bool takes(int count) const override { return count == (floats_ ? 1 : 2); }

  std::vector<Output> outputs() const override {
    return {{type_, {kBatch, constant(3), constant(fixed_.y.size), constant(fixed_.x.size)}},
            {TD_FLOAT, {kBatch, constant(kPlacementFields)}}};
  }

  bool supports(const TdTensor* in, int position) const override {
    return is_linear(in[position], floats_ ? TD_FLOAT : TD_INT32);
  }

  // A builder that chooses types itself may take FP16 for an image that is declared as FP32.
  // CHW32 would pad 3 channels to 32, and at level 0 TensorRT may take it only to reformat it.
  bool also_writes(int output, const TdTensor& image) const override {
    const bool int8 = type_ == TD_INT8;
    return output == 0 && image.type == (int8 ? TD_INT8 : TD_HALF) &&
           (image.format == TD_LINEAR || image.format == TD_CHW4 ||
            (!int8 && (image.format == TD_CHW2 || image.format == TD_HWC8)));
  }

  void check(Inputs in) const override {
    if (floats_) {
      expect_shape(in[0], "frame", {-1, -1, -1, 3});
      for (const int axis : {1, 2})
        expect_within(in[0].dims[axis], "frame's height or width", 1, kMaxFrameSide);
      return;
    }
    expect_shape(in[0], "frame", {-1, -1});
    expect_within(in[0].dims[1], "number of a frame's words", 1, kMaxWords);
    expect_shape(in[1], "layout", {in[0].dims[0], kLayoutFields});
  }

  void list_plans(Inputs in, const Device& device, PlanList& plans) const override {
    list_frame_plans(problem(in), device, plans);
  }

  cudaError_t launch(Inputs in, const Buffers& b, const Plan& plan,
                     cudaStream_t stream) const override {
    require(reinterpret_cast<uintptr_t>(b.inputs[0]) % sizeof(int32_t) == 0, "The frame is at ",
            b.inputs[0], ", but must be at a multiple of 4 bytes.\nCopy it to a GPU allocation.");
    FrameProblem p = problem(in);
    p.type = element_of(b.described[0]);
    p.vector = stored_channels(b.described[0].format, 1);
    const auto* layouts = floats_ ? nullptr : static_cast<const FrameLayout*>(b.inputs[1]);
    return launch_frame(p,
                        {b.inputs[0], layouts, b.outputs[0], static_cast<Placement*>(b.outputs[1])},
                        plan, stream);
  }

  // The largest RGB frame of 16:9 that the words hold.
  std::vector<float> typical(Inputs in, int position) const override {
    if (position == 0) return noise(100.f);
    const double units = std::sqrt(4. * in[0].dims[1] / (3 * 16 * 9));
    const float whole = std::min<int>(units, kMaxFrameSide / 16);
    return {9 * whole, 16 * whole, float(PixelFormat::kRgb), 3 * 16 * whole, 0};
  }

 private:
  FrameProblem problem(Inputs in) const {
    FrameProblem p = fixed_;
    const int64_t* dims = in[0].dims;
    p.batch = dims[0];
    if (floats_) {
      p.floats = {int(dims[1]), int(dims[2]), floats_ - 1, 3 * int(dims[2]), 0};
    } else {
      p.words = dims[1];
    }
    return p;
  }

  int floats_;  // 0, or one more than their PixelFormat
  int type_;
  FrameProblem fixed_{};
};

}  // namespace

OperatorType frame_type() {
  return {"TrtDeformFrame",
          {{"size", TD_INT32, {1, 1}, 1, kMaxFrameSide},
           {"fit", TD_INT32, {0, 0}, 0, kMaxFrameSide},
           {"resize", TD_INT32, {0}, 0, int(Resize::kLetterboxCorner)},
           {"round_down", TD_INT32, {0, 0}, 0, 1},
           {"antialias", TD_INT32, {0}, 0, 1},
           {"floats", TD_INT32, {0}, 0, 2},
           {"bgr", TD_INT32, {0}, 0, 1},
           {"scale", TD_FLOAT, {1, 1, 1}, -1e6, 1e6},
           {"bias", TD_FLOAT, {0, 0, 0}, -1e6, 1e6},
           {"fill", TD_FLOAT, {0, 0, 0}, -1e6, 1e6},
           {"output_type", TD_INT32, {0}, 0, 2},
           {"output_scale", TD_FLOAT, {1}, 0, 1e6}},
          make_operator<Frame>};
}

}  // namespace trt_deform
