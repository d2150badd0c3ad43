// What both adapters need: TensorRT's descriptions in the C ABI's terms, and error reporting.
#pragma once

#include <NvInferRuntime.h>

#include <memory>
#include <string>
#include <vector>

#include "ops/operator.h"

namespace trt_deform {

constexpr char kPluginVersion[] = "1";
constexpr int kMostInputs = 10;  // a chain's
constexpr int kMostTensors = kMostInputs + TD_MAX_OUTPUTS;

struct OpDeleter {
  void operator()(TdOp* op) const { td_destroy(op); }
};
using OpHandle = std::unique_ptr<TdOp, OpDeleter>;

// Sends "trt_deform: cause\nremedy" to TensorRT's logger, or to stderr if there is none.
void log_error(const std::string& message) noexcept;

// Logs a failure.
bool succeeded(TdStatus status) noexcept;

// These give null after logging a failure.
OpHandle create_op(const char* type, const char* layer, const std::vector<TdField>& fields,
                   bool building);
OpHandle clone_op(const TdOp* op);

std::vector<TdField> to_fields(const nvinfer1::PluginFieldCollection* collection);
nvinfer1::PluginField to_plugin_field(const TdField& field);

// Tensor descriptions, on the stack because enqueue must not allocate.
class Tensors {
 public:
  using Range = nvinfer1::Dims nvinfer1::DynamicPluginTensorDesc::*;

  Tensors(const nvinfer1::PluginTensorDesc* descs, int count);
  // With the dimensions of `range` (min, opt or max), or if that is null, each one's own.
  Tensors(const nvinfer1::DynamicPluginTensorDesc* descs, int count, Range range = nullptr);

  operator const TdTensor*() const { return tensors_; }
  int count() const { return count_; }
  bool concrete() const;

 private:
  TdTensor tensors_[kMostTensors] = {};
  int count_;
};

nvinfer1::DataType output_type(const TdOp* op, int index, nvinfer1::DataType first_input);

// False, after logging, if the inputs lack a dimension that the output is made from.
bool output_dimensions(const TdOp* op, int index, const nvinfer1::DimsExprs* inputs, int count,
                       nvinfer1::IExprBuilder& builder, nvinfer1::DimsExprs& output);

size_t workspace_size(const TdOp* op, const Tensors& largest);

// Gives 0, or logs a failure.
int32_t enqueue_op(const TdOp* op, int input_count, const nvinfer1::PluginTensorDesc* input_descs,
                   const nvinfer1::PluginTensorDesc* output_descs, const void* const* inputs,
                   void* const* outputs, void* workspace, cudaStream_t stream);

// The part of a plugin creator that every TensorRT version shares.
template <class Interface>
class CreatorBase : public Interface {
 public:
  explicit CreatorBase(const OperatorType& type) : name_(type.name) {
    for (const FieldSpec& spec : type.schema) {
      fields_.push_back(
          to_plugin_field({spec.name, spec.type, int32_t(spec.fallback.size()), nullptr}));
    }
    collection_.nbFields = fields_.size();
    collection_.fields = fields_.data();
  }

  const char* getPluginName() const noexcept override { return name_; }
  const char* getPluginVersion() const noexcept override { return kPluginVersion; }
  const char* getPluginNamespace() const noexcept override { return namespace_.c_str(); }
  const nvinfer1::PluginFieldCollection* getFieldNames() noexcept override { return &collection_; }

 protected:
  const char* name_;
  std::string namespace_;

 private:
  std::vector<nvinfer1::PluginField> fields_;
  nvinfer1::PluginFieldCollection collection_;
};

#if TD_ADAPTER == 3
using Creator = nvinfer1::IPluginCreatorV3One;
#else
using Creator = nvinfer1::IPluginCreator;
#endif

// Defined by the adapter that is compiled in.
Creator* new_creator(const OperatorType& type);

}  // namespace trt_deform
