#include <algorithm>

#include "chain_program.h"
#include "operator.h"

namespace trt_deform {
namespace {

constexpr int kStepFields = 5, kMaxSteps = 96, kMaxWidth = 4096, kMaxLive = 6144;
constexpr char kSeeDocs[] = ".\nCheck the node against docs/plugins.md.";

bool fits_operands(const Step& step, const std::vector<Step>& earlier) {
  for (const int operand : step.operands()) {
    if (operand >= int(earlier.size())) return false;
  }
  if (step.kind == StepKind::kInput || step.kind == StepKind::kLinear) return true;
  if (step.kind == StepKind::kMax) return step.width == 1;
  const int first = earlier[step.first].width;
  if (step.kind == StepKind::kSlice) return step.second + step.width <= first;
  if (step.kind == StepKind::kConcat) return first + earlier[step.second].width == step.width;
  if (first != step.width) return false;
  if (step.kind == StepKind::kSoftmax) return step.second && step.width % step.second == 0;
  if (step.kind == StepKind::kNorm) return step.width % 8 == 0;
  return !step.is_arithmetic() || earlier[step.second].width == 1 ||
         earlier[step.second].width == first;
}

std::vector<Step> read_steps(const std::vector<int32_t>& numbers) {
  require(numbers.size() % kStepFields == 0, "steps must have 5 numbers for each step", kSeeDocs);
  expect_within(numbers.size() / kStepFields, "number of steps", 1, kMaxSteps);
  std::vector<Step> steps;
  for (const int32_t* n = numbers.data(); n < numbers.data() + numbers.size(); n += kStepFields) {
    const Step step{StepKind(n[0]), n[1], n[2], n[3], n[4] != 0};
    require(n[0] <= int(StepKind::kMax) && n[4] <= 1 && step.width && fits_operands(step, steps),
            "Step ", steps.size(), " is of no known kind, or does not go with its operands",
            kSeeDocs);
    steps.push_back(step);
  }
  return steps;
}

// The columns of each step and of the earlier ones that it or a later one reads, at their most.
int most_live(const std::vector<Step>& steps) {
  std::vector<int> live(steps.size()), last(steps.size());
  for (int i = 0; i < int(steps.size()); ++i) {
    last[i] = i;
    for (const int operand : steps[i].operands()) last[operand] = i;
  }
  for (int i = 0; i < int(steps.size()); ++i) {
    for (int at = i; at <= last[i]; ++at) live[at] += steps[i].padded();
  }
  return *std::max_element(live.begin(), live.end());
}

// Inputs: one for each step that is an input, then weights and vectors.
class Chain : public Operator {
 public:
  explicit Chain(const Attributes& a) : row_axes_(a.integer("row_axes")) {
    steps_.all = read_steps(a.integers("steps"));
    for (const Step& step : steps_.all) {
      if (step.kind == StepKind::kInput) loads_.push_back(step);
      words_ += steps_.tiles(step) * kChainTile * kChainTile / 2;
      numbers_ += step.vector_size();
    }
    const std::vector<int32_t>& results = a.integers("results");
    require(results.size() % 2 == 0, "results must have 2 numbers for each output", kSeeDocs);
    for (size_t i = 0; i < results.size(); i += 2) {
      expect_within(results[i], "step of an output", 0, steps_.all.size() - 1);
      require(steps_.all[results[i]].width % std::max(results[i + 1], 1) == 0,
              "An output's heads must divide its width", kSeeDocs);
      steps_.results.push_back(results[i]);
      heads_.push_back(results[i + 1]);
    }
    expect_within(loads_.size(), "number of inputs with rows", 1, kChainTensors);
    expect_within(heads_.size(), "number of outputs", 1, kChainTensors);
    expect_within(most_live(steps_.all), "number of columns needed at one time", 1, kMaxLive);
    require(!loads_[0].fp32, "The first input cannot be marked FP32", kSeeDocs);
    require(words_ > 0, "A chain must have a linear step", kSeeDocs);
    floats_ = compile_chain(steps_, Element::kFloat);
    halves_ = compile_chain(steps_, Element::kHalf);
  }

  bool is_deformable() const override { return false; }
  int64_t most_batch() const override { return kMaxElements; }
  bool takes(int count) const override { return count == weights() + 2; }

  std::vector<Output> outputs() const override {
    std::vector<Output> all;
    for (size_t i = 0; i < heads_.size(); ++i) {
      const Step& step = steps_.all[steps_.results[i]];
      Output output{step.fp32 ? int{TD_FLOAT} : kLikeFirstInput, {}};
      for (int axis = 0; axis < row_axes_; ++axis) output.dims.push_back({0, axis, 1});
      if (heads_[i]) output.dims.push_back(constant(heads_[i]));
      output.dims.push_back(constant(step.width / std::max(heads_[i], 1)));
      all.push_back(output);
    }
    return all;
  }

  // Only the first input's type is free, so TensorRT has two combinations to time.
  bool supports(const TdTensor* in, int position) const override {
    if (position == 0) return is_linear_real(in[0]);
    if (position >= weights())
      return is_linear(in[position], position == weights() ? TD_INT32 : TD_FLOAT);
    return is_linear(in[position], loads_[position].fp32 ? TD_FLOAT : in[0].type);
  }

  void check(Inputs in) const override {
    for (int i = 0; i < weights(); ++i) {
      const TdTensor& x = in[i];
      int64_t width = 1;
      for (int axis = row_axes_; axis < x.rank; ++axis)
        width = std::min(width * std::min(x.dims[axis], kMaxElements), kMaxElements);
      require(x.rank > row_axes_ && width == loads_[i].width &&
                  (x.dims[0] == 1 || x.dims[0] == in[0].dims[0]) &&
                  std::equal(x.dims + 1, x.dims + row_axes_, in[0].dims + 1),
              "Input x", i, ": expected the rows of ", in[0], ", or of one image, with ",
              loads_[i].width, " numbers each, got ", x, kSeeDocs);
    }
    expect_shape(in[weights()], "weights", {in[weights()].dims[0] == 2 ? 2 : 1, words_});
    expect_shape(in[weights() + 1], "vectors", {numbers_});
  }

  void list_plans(Inputs in, const Device& device, PlanList& plans) const override {
    list_chain_plans(problem(in), device, plans);
  }

  cudaError_t launch(Inputs in, const Buffers& b, const Plan& plan,
                     cudaStream_t stream) const override {
    ChainData data{};
    for (int i = 0; i < in.count; ++i) expect_aligned(b.inputs[i], "input");
    for (int i = 0; i < weights(); ++i)
      data.inputs[i] = b.inputs[i], data.input_rows[i] = rows(in, i);
    std::copy_n(b.outputs, heads_.size(), data.outputs);
    const int32_t* words = static_cast<const int32_t*>(b.inputs[weights()]);
    data.weights = words;
    data.remainders = in[weights()].dims[0] == 2 ? words + words_ : nullptr;
    data.vectors = static_cast<const float*>(b.inputs[weights() + 1]);
    data.weight_bytes = 4 * words_, data.vector_bytes = 4 * numbers_;
    return launch_chain(problem(in), data, plan, stream);
  }

  std::vector<float> typical(Inputs, int position) const override {
    std::vector<float> values = noise(1.f, 4099);
    for (float& value : values) {
      // A word of two FP16 weights: 1/32 with either sign, and 1/32.
      if (position == weights()) value = value < 0 ? int32_t(0xa8002800) : 0x28002800;
      if (position > weights()) value = std::abs(value);  // a norm's epsilon is among them
    }
    return values;
  }

 private:
  int weights() const { return loads_.size(); }  // that input's position
  int rows(Inputs in, int i) const { return stored_elements(in[i]) / loads_[i].width; }

  ChainProblem problem(Inputs in) const {
    return {element_of(in[0]), rows(in, 0), in[0].type == TD_HALF ? &halves_ : &floats_};
  }

  int row_axes_;
  Steps steps_;
  std::vector<Step> loads_;
  std::vector<int> heads_;
  int words_ = 0, numbers_ = 0;  // of a plane of weights, and of the vectors
  ChainPrograms floats_, halves_;
};

}  // namespace

OperatorType chain_type() {
  return {"TrtDeformChain",
          {{"steps", TD_INT32, {}, 0, kMaxWidth},
           {"results", TD_INT32, {}, 0, kMaxWidth},
           {"row_axes", TD_INT32, {2}, 1, TD_MAX_RANK - 2}},
          make_operator<Chain>};
}

}  // namespace trt_deform
