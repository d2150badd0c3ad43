// Every operator as an IPluginV3, for TensorRT 10 and later.
#include <cstring>

#include "common.h"
#include "ops/device.h"

namespace trt_deform {
namespace {

using namespace nvinfer1;

// All that decides a layer's speed, but for the shapes and formats, which TensorRT adds itself.
// Until an operator is configured, its stored fields are its attributes and the block size asked
// for. TensorRT caches only times: the plugin has one tactic, and tunes in configurePlugin.
std::string timing_id(const char* type, TdOp* unconfigured) {
  const TdField* fields = nullptr;
  int32_t count = 0;
  if (!succeeded(td_stored_fields(unconfigured, &fields, &count))) return {};
  std::string id = text(type, " ", td_build_info(), " ", device_overrides());
  for (const TdField* field = fields; field < fields + count; ++field) {
    std::vector<int32_t> words(field->count);  // a float as its bits
    std::memcpy(words.data(), field->data, words.size() * sizeof(int32_t));
    id += text(" ", field->name);
    for (const int32_t word : words) id += text(",", word);
  }
  return id;
}

class Plugin final : public IPluginV3,
                     public IPluginV3OneCore,
                     public IPluginV3OneBuild,
                     public IPluginV3OneRuntime {
 public:
  static Plugin* wrap(const char* type, OpHandle op, std::string timing_id) {
    return op ? new Plugin(type, std::move(op), std::move(timing_id)) : nullptr;
  }

  IPluginCapability* getCapabilityInterface(PluginCapabilityType type) noexcept override {
    if (type == PluginCapabilityType::kBUILD) return static_cast<IPluginV3OneBuild*>(this);
    if (type == PluginCapabilityType::kRUNTIME) return static_cast<IPluginV3OneRuntime*>(this);
    return static_cast<IPluginV3OneCore*>(this);
  }

  IPluginV3* clone() noexcept override {
    Plugin* copy = wrap(type_, clone_op(op_.get()), timing_id_);
    if (copy) copy->input_count_ = input_count_;
    return copy;
  }

  IPluginV3* attachToContext(IPluginResourceContext*) noexcept override { return clone(); }

  const char* getPluginName() const noexcept override { return type_; }
  const char* getPluginVersion() const noexcept override { return kPluginVersion; }
  const char* getPluginNamespace() const noexcept override { return ""; }
  int32_t getNbOutputs() const noexcept override { return td_output_count(op_.get()); }

  const char* getTimingCacheID() noexcept override {
    return timing_id_.empty() ? nullptr : timing_id_.c_str();
  }

  int32_t getOutputDataTypes(DataType* outputs, int32_t output_count, const DataType* inputs,
                             int32_t) const noexcept override {
    for (int i = 0; i < output_count; ++i) outputs[i] = output_type(op_.get(), i, inputs[0]);
    return 0;
  }

  int32_t getOutputShapes(const DimsExprs* inputs, int32_t count, const DimsExprs*, int32_t,
                          DimsExprs* outputs, int32_t output_count,
                          IExprBuilder& builder) noexcept override {
    for (int i = 0; i < output_count; ++i) {
      if (!output_dimensions(op_.get(), i, inputs, count, builder, outputs[i])) return 1;
    }
    return 0;
  }

  bool supportsFormatCombination(int32_t position, const DynamicPluginTensorDesc* tensors,
                                 int32_t inputs, int32_t) noexcept override {
    return inputs <= kMostInputs && position < kMostTensors &&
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
    TdTensor outputs[TD_MAX_OUTPUTS];
    return !succeeded(td_outputs(op_.get(), inputs, inputs.count(), outputs));
  }

  int32_t enqueue(const PluginTensorDesc* input_descs, const PluginTensorDesc* output_descs,
                  const void* const* inputs, void* const* outputs, void* workspace,
                  cudaStream_t stream) noexcept override {
    return enqueue_op(op_.get(), input_count_, input_descs, output_descs, inputs, outputs,
                      workspace, stream);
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
  Plugin(const char* type, OpHandle op, std::string timing_id)
      : type_(type), op_(std::move(op)), timing_id_(std::move(timing_id)) {}

  const char* type_;
  OpHandle op_;
  std::string timing_id_;
  int input_count_ = 0;  // enqueue is not told, but always follows a call that is
  std::vector<PluginField> stored_;
  PluginFieldCollection collection_;
};

class PluginCreator final : public CreatorBase<IPluginCreatorV3One> {
 public:
  using CreatorBase::CreatorBase;

  IPluginV3* createPlugin(const char* layer, const PluginFieldCollection* fields,
                          TensorRTPhase phase) noexcept override {
    const bool building = phase == TensorRTPhase::kBUILD;
    OpHandle op = create_op(name_, layer, to_fields(fields), building);
    const std::string id = op && building ? timing_id(name_, op.get()) : "";
    return Plugin::wrap(name_, std::move(op), id);
  }
};

}  // namespace

Creator* new_creator(const OperatorType& type) { return new PluginCreator(type); }

}  // namespace trt_deform
