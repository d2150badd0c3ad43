// What each operator provides. The C ABI, the tuner and the adapters know operators only by this.
#pragma once

#include <memory>
#include <vector>

#include "attributes.h"
#include "error.h"
#include "kernels/activation.h"
#include "kernels/plan.h"
#include "tensor.h"

namespace trt_deform {

struct Buffers {
  const void* const* inputs;
  void* const* outputs;
  const TdTensor* described;  // the outputs, with the types and formats that the caller chose
  void* workspace;
};

constexpr int kLikeFirstInput = TD_OTHER_TYPE;  // its type, and its format too

struct Output {
  int type;
  std::vector<TdDimRule> dims;
  bool linear = false;  // whatever the first input's format
};

constexpr TdDimRule kBatch{0, 0, 1};
constexpr TdDimRule constant(int size) { return {-1, 0, size}; }
inline std::vector<Output> like_first_input(std::vector<TdDimRule> dims) {
  return {{kLikeFirstInput, std::move(dims)}};
}

class Operator {
 public:
  virtual ~Operator() = default;

  virtual bool is_deformable() const { return true; }
  virtual int64_t most_batch() const { return kMaxBatch; }
  virtual bool takes(int input_count) const = 0;
  virtual std::vector<Output> outputs() const = 0;  // at most TD_MAX_OUTPUTS

  // Whether an input has a usable type and format, given those before it.
  virtual bool supports(const TdTensor* inputs, int position) const = 0;

  // Whether an output can have a type and format besides those that outputs() gives it.
  virtual bool also_writes(int /*output*/, const TdTensor&) const { return false; }

  // Throws unless the shapes agree with each other and with the attributes.
  virtual void check(Inputs inputs) const = 0;

  // The rest take checked inputs.
  virtual int64_t workspace(Inputs) const { return 0; }
  virtual void list_plans(Inputs inputs, const Device& device, PlanList& plans) const = 0;
  virtual cudaError_t launch(Inputs inputs, const Buffers& buffers, const Plan& plan,
                             cudaStream_t stream) const = 0;

  // Values like a trained model's, for timing. They are repeated to fill the input.
  virtual std::vector<float> typical(Inputs inputs, int position) const = 0;
};

struct OperatorType {
  const char* name;
  Schema schema;
  std::unique_ptr<Operator> (*make)(const Attributes&);
};

template <class Op>
std::unique_ptr<Operator> make_operator(const Attributes& attributes) {
  return std::unique_ptr<Operator>(new Op(attributes));
}

OperatorType deform_conv_type();
OperatorType deform_conv_int8_type();
OperatorType deform_aggregate_type();
OperatorType deform_attn_type();
OperatorType deform_attn_int8_type();
OperatorType deform_multiview_type();
OperatorType layer_norm_type();
OperatorType group_norm_type();
OperatorType dense_attn_type();
OperatorType upsample_type();
OperatorType flatten_maps_type();
OperatorType gather_rows_type();
OperatorType frame_type();
OperatorType decode_type();
OperatorType chain_type();

// A schema with the attributes of an activation, and their values.
Schema with_activation(Schema schema);
Activation activation_of(const Attributes& attributes);

// The same for an INT8 operator's quantization scales: the real value of the integer 1.
struct QuantizationScales {
  float input, output;
};
Schema with_quantization_scales(Schema schema);
QuantizationScales quantization_scales_of(const Attributes& attributes);

// Every operator, its schema extended by block_size.
const std::vector<OperatorType>& operator_types();

// Seeded, roughly normal values. The default count is prime, so repeats do not line up with rows.
std::vector<float> noise(float deviation, int64_t count = 65537);

constexpr float kTypicalOffset = 2.f;  // pixels, as in the deeper layers of trained networks

// Throws unless 16-byte loads and stores can start at the address.
void expect_aligned(const void* address, const char* name);

}  // namespace trt_deform
