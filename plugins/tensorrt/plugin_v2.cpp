// Every operator as an IPluginV2DynamicExt, for TensorRT 8 and optionally later.
#include <algorithm>

#include "common.h"
#include "field_bytes.h"

namespace trt_deform {
namespace {

using namespace nvinfer1;

class Plugin final : public IPluginV2DynamicExt {
 public:
  static Plugin* wrap(const char* type, OpHandle op) {
    return op ? new Plugin(type, std::move(op)) : nullptr;
  }

  const char* getPluginType() const noexcept override { return type_; }
  const char* getPluginVersion() const noexcept override { return kPluginVersion; }
  const char* getPluginNamespace() const noexcept override { return namespace_.c_str(); }
  void setPluginNamespace(const char* name) noexcept override { namespace_ = name ? name : ""; }
  int32_t getNbOutputs() const noexcept override { return td_output_count(op_.get()); }
  void terminate() noexcept override {}
  void destroy() noexcept override { delete this; }

  // configurePlugin cannot fail, so its failure is reported here, which stops the build.
  int32_t initialize() noexcept override { return refused_; }

  IPluginV2DynamicExt* clone() const noexcept override {
    Plugin* copy = wrap(type_, clone_op(op_.get()));
    if (!copy) return nullptr;
    copy->namespace_ = namespace_;
    copy->input_count_ = input_count_;
    copy->refused_ = refused_;
    return copy;
  }

  DataType getOutputDataType(int32_t index, const DataType* inputs,
                             int32_t) const noexcept override {
    return output_type(op_.get(), index, inputs[0]);
  }

  DimsExprs getOutputDimensions(int32_t index, const DimsExprs* inputs, int32_t count,
                                IExprBuilder& builder) noexcept override {
    DimsExprs output;
    output_dimensions(op_.get(), index, inputs, count, builder, output);
    return output;
  }

  bool supportsFormatCombination(int32_t position, const PluginTensorDesc* tensors, int32_t inputs,
                                 int32_t) noexcept override {
    return inputs <= kMostInputs && position < kMostTensors &&
           td_supports(op_.get(), Tensors(tensors, position + 1), inputs, position);
  }

  // The builder gives the usual shapes only while it times formats; its last call has wildcards.
  void configurePlugin(const DynamicPluginTensorDesc* inputs, int32_t count,
                       const DynamicPluginTensorDesc*, int32_t) noexcept override {
    const Tensors given(inputs, count);
    input_count_ = given.count();
    refused_ = !succeeded(
        td_configure(op_.get(), Tensors(inputs, count, &DynamicPluginTensorDesc::min),
                     given.concrete() ? static_cast<const TdTensor*>(given) : nullptr,
                     Tensors(inputs, count, &DynamicPluginTensorDesc::max), given.count()));
  }

  size_t getWorkspaceSize(const PluginTensorDesc* inputs, int32_t count, const PluginTensorDesc*,
                          int32_t) const noexcept override {
    return workspace_size(op_.get(), Tensors(inputs, count));
  }

  int32_t enqueue(const PluginTensorDesc* input_descs, const PluginTensorDesc* output_descs,
                  const void* const* inputs, void* const* outputs, void* workspace,
                  cudaStream_t stream) noexcept override {
    return enqueue_op(op_.get(), input_count_, input_descs, output_descs, inputs, outputs,
                      workspace, stream);
  }

  size_t getSerializationSize() const noexcept override { return bytes().size(); }

  void serialize(void* buffer) const noexcept override {
    const std::string stored = bytes();
    std::copy(stored.begin(), stored.end(), static_cast<char*>(buffer));
  }

 private:
  Plugin(const char* type, OpHandle op) : type_(type), op_(std::move(op)) {}

  std::string bytes() const {
    const TdField* fields = nullptr;
    int32_t count = 0;
    succeeded(td_stored_fields(op_.get(), &fields, &count));
    return encode_fields(fields, count);
  }

  const char* type_;
  OpHandle op_;
  int input_count_ = 0;  // enqueue is not told, but always follows a call that is
  std::string namespace_;
  bool refused_ = false;
};

class PluginCreator final : public CreatorBase<IPluginCreator> {
 public:
  using CreatorBase::CreatorBase;

  void setPluginNamespace(const char* name) noexcept override { namespace_ = name ? name : ""; }

  IPluginV2* createPlugin(const char* layer,
                          const PluginFieldCollection* fields) noexcept override {
    return Plugin::wrap(name_, create_op(name_, layer, to_fields(fields), true));
  }

  IPluginV2* deserializePlugin(const char* layer, const void* data, size_t size) noexcept override {
    return Plugin::wrap(name_, create_op(name_, layer, decode_fields(data, size), false));
  }
};

}  // namespace

Creator* new_creator(const OperatorType& type) { return new PluginCreator(type); }

}  // namespace trt_deform
