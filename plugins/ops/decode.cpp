#include "kernels/decode.h"

#include <algorithm>

#include "kernels/frame.h"
#include "operator.h"

namespace trt_deform {
namespace {

enum Head { kDetr, kDetrSoftmax, kDetrEnd2End, kCenterNet, kYolo, kYoloV5, kYoloEnd2End };

constexpr int kMaxDetections = 16384;
constexpr Table kNoTable{-1};

// Inputs: `parts` outputs of a network, as docs/plugins.md lists them for each head, and perhaps a
// placement [N, 6]. Outputs: boxes [N, K, 4], scores, labels [N, K], count [N, 1] and rows [N, K].
class Decode : public Operator {
 public:
  explicit Decode(const Attributes& a)
      : head_(Head(a.integer("head"))),
        parts_(a.integer("parts")),
        transposed_(a.integer("transposed")),
        size_(a.integers("size")) {
    const int least = head_ == kDetrSoftmax || head_ == kCenterNet ? 2 : 1;
    require(parts_ == least || (parts_ == least + 1 && (head_ == kDetr || head_ == kCenterNet)),
            "Head ", int{head_}, " does not have ", parts_, " parts.");
    require(!transposed_ || parts_ == 1, "Only a single table can be transposed.");
    require(!a.integer("logits") || (head_ != kYoloV5 && !has_labels()), "Head ", int{head_},
            " does not have logits.");
    fixed_.candidates = head_ == kDetr        ? Candidates::kEveryClass
                        : head_ == kCenterNet ? Candidates::kPeaks
                                              : Candidates::kBestClass;
    fixed_.scoring = !a.integer("logits")    ? Scoring::kAsGiven
                     : head_ == kDetrSoftmax ? Scoring::kSoftmax
                                             : Scoring::kSigmoid;
    fixed_.corners = head_ == kYoloEnd2End;
    fixed_.unit_y = head_ < kYolo ? size_[0] : 1, fixed_.unit_x = head_ < kYolo ? size_[1] : 1;
    if (a.integer("masked")) fixed_.span_y = size_[0], fixed_.span_x = size_[1];
    fixed_.threshold = a.real("threshold");
    fixed_.iou = a.real("iou");
    fixed_.most = a.integer("max_detections");
    fixed_.clip = a.integer("clip");
  }

  bool is_deformable() const override { return false; }
  bool takes(int count) const override { return count == parts_ || count == parts_ + 1; }

  std::vector<Output> outputs() const override {
    const TdDimRule most = constant(fixed_.most);
    return {{TD_FLOAT, {kBatch, most, constant(4)}},
            {TD_FLOAT, {kBatch, most}},
            {TD_INT32, {kBatch, most}},
            {TD_INT32, {kBatch, constant(1)}},
            {TD_INT32, {kBatch, most}}};
  }

  // Whatever holds a box's place in the whole image is FP32. Maps come as convolutions leave them.
  bool supports(const TdTensor* in, int position) const override {
    const TdTensor& tensor = in[position];
    if (head_ == kCenterNet && position < parts_) return is_linear_real(tensor) || is_hwc8(tensor);
    return position == 0 && parts_ == 2 ? is_linear_real(tensor) : is_linear(tensor, TD_FLOAT);
  }

  void check(Inputs in) const override {
    const int64_t* dims = in[0].dims;
    if (head_ == kCenterNet) {
      expect_shape(in[0], "heat", {-1, -1, -1, -1});
      for (int i = 1; i < parts_; ++i)
        expect_shape(in[i], i == 1 ? "size" : "shift", {dims[0], 2, dims[2], dims[3]});
      for (const int axis : {2, 3}) expect_within(dims[axis], "map's height or width", 1, kMaxSide);
    } else {
      expect_shape(in[0], parts_ == 1 ? "table" : "scores", {-1, -1, -1});
      if (parts_ == 2) expect_shape(in[1], "boxes", {dims[0], dims[1], 4});
      expect_within(dims[1 + transposed_], "number of rows", 1, kMaxElements);
    }
    expect_within(classes(in), "number of classes", 1, has_labels() ? 1 : kMaxChannels);
    if (in.count > parts_) expect_shape(in[parts_], "placement", {dims[0], kPlacementFields});
  }

  int64_t workspace(Inputs in) const override { return decode_workspace(problem(in)); }

  void list_plans(Inputs in, const Device& device, PlanList& plans) const override {
    list_decode_plans(problem(in), device, plans);
  }

  cudaError_t launch(Inputs in, const Buffers& b, const Plan& plan,
                     cudaStream_t stream) const override {
    const auto integers = [&](int i) { return static_cast<int*>(b.outputs[i]); };
    DecodeData data{{},
                    in.count > parts_ ? static_cast<const Placement*>(b.inputs[parts_]) : nullptr,
                    static_cast<float*>(b.outputs[0]),
                    static_cast<float*>(b.outputs[1]),
                    integers(2),
                    integers(3),
                    integers(4),
                    b.workspace};
    std::copy(b.inputs, b.inputs + parts_, data.inputs);
    return launch_decode(problem(in), data, plan, stream);
  }

  // One score in 160 passes the threshold, and no box has a negative size.
  std::vector<float> typical(Inputs, int position) const override {
    if (position == parts_) return {0, 0, float(size_[0]), float(size_[1]), 1080, 1920};
    const bool logits = position == 0 && fixed_.scoring != Scoring::kAsGiven;
    std::vector<float> values = noise(2.f);
    const float mean = std::log(std::max(fixed_.threshold, 1e-3f)) - 5;
    for (float& value : values) value = logits ? value + mean : std::exp(value + mean);
    return values;
  }

 private:
  bool has_labels() const { return head_ == kDetrEnd2End || head_ == kYoloEnd2End; }
  int first_score() const { return parts_ > 1 ? 0 : head_ == kYoloV5 ? 5 : 4; }

  int64_t classes(Inputs in) const {
    if (head_ == kCenterNet) return in[0].dims[1];
    return in[0].dims[2 - transposed_] - first_score() - (head_ == kDetrSoftmax || has_labels());
  }

  // An input from one of its columns on. A map's rows are its cells, and its columns its channels.
  Table table(Inputs in, int input, unsigned column = 0) const {
    const TdTensor& tensor = in[input];
    const int64_t* dims = tensor.dims;
    const bool is_map = tensor.rank == 4;
    const unsigned outer = stored_channels(tensor.format, dims[1]);
    const unsigned inner = is_map ? dims[2] * dims[3] : dims[2];
    Table t{input, element_of(tensor), 0, outer * inner, inner, 1};
    if (is_hwc8(tensor)) {
      t.row_stride = outer;
    } else if (is_map || transposed_) {
      std::swap(t.row_stride, t.column_stride);
    }
    t.first = column * t.column_stride;
    return t;
  }

  DecodeProblem problem(Inputs in) const {
    DecodeProblem p = fixed_;
    const int64_t* dims = in[0].dims;
    p.batch = dims[0], p.rows = dims[1 + transposed_], p.classes = classes(in);
    if (head_ == kCenterNet) {
      p.rows = dims[2] * dims[3], p.map_width = dims[3];
      p.unit_y /= dims[2], p.unit_x /= dims[3];
    }
    p.scores = table(in, 0, first_score());
    p.boxes = table(in, parts_ > 1);
    p.shifts = parts_ == 3 ? table(in, 2) : kNoTable;
    p.objectness = head_ == kYoloV5 ? table(in, 0, 4) : kNoTable;
    p.labels = has_labels() ? table(in, 0, 5) : kNoTable;
    return p;
  }

  Head head_;
  int parts_;
  bool transposed_;
  std::vector<int> size_;
  DecodeProblem fixed_{};
};

}  // namespace

OperatorType decode_type() {
  return {"TrtDeformDecode",
          {{"head", TD_INT32, {kDetr}, kDetr, kYoloEnd2End},
           {"parts", TD_INT32, {1}, 1, 3},
           {"transposed", TD_INT32, {0}, 0, 1},
           {"logits", TD_INT32, {0}, 0, 1},
           {"size", TD_INT32, {1, 1}, 1, kMaxFrameSide},
           {"masked", TD_INT32, {0}, 0, 1},
           {"threshold", TD_FLOAT, {0}, 0, 1},
           {"iou", TD_FLOAT, {1}, 0, 1},
           {"max_detections", TD_INT32, {100}, 1, kMaxDetections},
           {"clip", TD_INT32, {0}, 0, 1}},
          make_operator<Decode>};
}

}  // namespace trt_deform
