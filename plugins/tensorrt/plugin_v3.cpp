// Every operator as an IPluginV3, for TensorRT 10 and later.
#include "common.h"

namespace trt_deform {
namespace {

using namespace nvinfer1;

class Plugin final : public IPluginV3,
                     public IPluginV3OneCore,
                     public IPluginV3OneBuild,
                     public IPluginV3OneRuntime {
 public:
  static Plugin* wrap(const char* type, OpHandle op) {
    return op ? new Plugin(type, std::move(op)) : nullptr;
  }

  IPluginCapability* getCapabilityInterface(PluginCapabilityType type) noexcept override {
    if (type == PluginCapabilityType::kBUILD) return static_cast<IPluginV3OneBuild*>(this);
    if (type == PluginCapabilityType::kRUNTIME) return static_cast<IPluginV3OneRuntime*>(this);
    return static_cast<IPluginV3OneCore*>(this);
  }

  IPluginV3* clone() noexcept override {
    Plugin* copy = wrap(type_, clone_op(op_.get()));
    if (copy) copy->input_count_ = input_count_;
    return copy;
  }

  IPluginV3* attachToContext(IPluginResourceContext*) noexcept override { return clone(); }

  const char* getPluginName() const noexcept override { return type_; }
  const char* getPluginVersion() const noexcept override { return kPluginVersion; }
  const char* getPluginNamespace() const noexcept override { return ""; }
  int32_t getNbOutputs() const noexcept override { return 1; }

  int32_t getOutputDataTypes(DataType* outputs, int32_t, const DataType* inputs,
                             int32_t) const noexcept override {
    outputs[0] = inputs[0];
    return 0;
  }

  int32_t getOutputShapes(const DimsExprs* inputs, int32_t count, const DimsExprs*, int32_t,
                          DimsExprs* outputs, int32_t, IExprBuilder& builder) noexcept override {
    return !output_dimensions(op_.get(), inputs, count, builder, outputs[0]);
  }

  bool supportsFormatCombination(int32_t position, const DynamicPluginTensorDesc* tensors,
                                 int32_t inputs, int32_t) noexcept override {
    return inputs < kMostTensors &&
           td_supports(op_.get(), Tensors(tensors, position + 1), inputs, position);
  }

  int32_t configurePlugin(const DynamicPluginTensorDesc* inputs, int32_t count,
                          const DynamicPluginTensorDesc*, int32_t) noexcept override {
    const Tensors usual(inputs, count, &DynamicPluginTensorDesc::opt);
    return !succeeded(td_configure(op_.get(), Tensors(inputs, count, &DynamicPluginTensorDesc::min),
                                   usual, Tensors(inputs, count, &DynamicPluginTensorDesc::max),
                                   usual.count()));
  }

  size_t getWorkspaceSize(const DynamicPluginTensorDesc* inputs, int32_t count,
                          const DynamicPluginTensorDesc*, int32_t) const noexcept override {
    return workspace_size(op_.get(), Tensors(inputs, count, &DynamicPluginTensorDesc::max));
  }

  int32_t onShapeChange(const PluginTensorDesc* descs, int32_t count, const PluginTensorDesc*,
                        int32_t) noexcept override {
    const Tensors inputs(descs, count);
    input_count_ = inputs.count();
    TdTensor output;
    return !succeeded(td_output(op_.get(), inputs, inputs.count(), &output));
  }

  int32_t enqueue(const PluginTensorDesc* descs, const PluginTensorDesc*, const void* const* inputs,
                  void* const* outputs, void* workspace, cudaStream_t stream) noexcept override {
    return !succeeded(td_enqueue(op_.get(), Tensors(descs, input_count_), input_count_, inputs,
                                 outputs[0], workspace, stream));
  }

  const PluginFieldCollection* getFieldsToSerialize() noexcept override {
    const TdField* fields = nullptr;
    int32_t count = 0;
    if (!succeeded(td_stored_fields(op_.get(), &fields, &count))) return nullptr;
    stored_.clear();
    for (int i = 0; i < count; ++i) stored_.push_back(to_plugin_field(fields[i]));
    collection_.nbFields = count;
    collection_.fields = stored_.data();
    return &collection_;
  }

 private:
  Plugin(const char* type, OpHandle op) : type_(type), op_(std::move(op)) {}

  const char* type_;
  OpHandle op_;
  int input_count_ = 0;  // enqueue is not told, but always follows a call that is
  std::vector<PluginField> stored_;
  PluginFieldCollection collection_;
};

class PluginCreator final : public CreatorBase<IPluginCreatorV3One> {
 public:
  using CreatorBase::CreatorBase;

  IPluginV3* createPlugin(const char* layer, const PluginFieldCollection* fields,
                          TensorRTPhase phase) noexcept override {
    return Plugin::wrap(name_,
                        create_op(name_, layer, to_fields(fields), phase == TensorRTPhase::kBUILD));
  }
};

}  // namespace

Creator* new_creator(const OperatorType& type) { return new PluginCreator(type); }

}  // namespace trt_deform
