// One node of a network: an operator, and the choice of its launch plan.
#pragma once

#include <string>

#include "operator.h"
#include "tuner.h"

namespace trt_deform {

class Layer {
 public:
  // `block_size` is the caller's; td_set_block_size says when it applies.
  Layer(const OperatorType& type, std::string name, const TdField* fields, int field_count,
        bool building, int block_size);

  const Operator& op() const { return *op_; }
  std::string label() const;
  std::string report() const;  // one item of td_take_loaded's JSON
  const std::vector<TdField>& stored_fields();

  bool supports(const TdTensor* tensors, int input_count, int position) const;
  const std::vector<Output>& rules() const { return rules_; }
  Outputs outputs(Inputs inputs) const;  // validates the inputs
  PlanList plans(Inputs inputs, const Device& device) const;
  void configure(const ShapeRange& shapes);

  // With the given variant, or if that is 0, with the layer's own choice.
  void enqueue(Inputs inputs, const Buffers& buffers, int variant, cudaStream_t stream) const;

 private:
  // What an engine stores beside the attributes. Its first word is the format's version.
  struct Choice {
    int32_t version;
    int32_t request;     // a block size, TD_BLOCK_AUTO or TD_BLOCK_DEFAULT
    int32_t variant;     // the tuner's winner, or 0
    int32_t block_size;  // of the plan for the usual shapes, or 0 if no GPU was present
    char kernel[48];
  };

  void restore(const TdField* fields, int count);
  TdTensor usual_output(const TdTensor* inputs, int output) const;  // with no shape
  bool writes(const TdTensor* inputs, int output, const TdTensor& tensor) const;
  const Plan& preferred(const PlanList& plans) const;

  const OperatorType* type_;
  std::string name_;
  Attributes attributes_;
  std::shared_ptr<const Operator> op_;
  std::vector<Output> rules_;
  bool building_;
  Choice choice_{};
  std::vector<TdField> stored_;
};

int64_t launch_count(int type);

void describe(const Plan& plan, char (&kernel)[48]);

}  // namespace trt_deform
