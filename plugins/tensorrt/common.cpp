#include "common.h"

#include <algorithm>

namespace trt_deform {

using namespace nvinfer1;

namespace {

TdTensor to_tensor(const PluginTensorDesc& desc, const Dims& dims) {
  TdTensor tensor{
      TD_OTHER_TYPE, TD_OTHER_FORMAT, std::min<int>(std::max(dims.nbDims, 0), TD_MAX_RANK), {}};
  if (desc.type == DataType::kFLOAT) tensor.type = TD_FLOAT;
  if (desc.type == DataType::kHALF) tensor.type = TD_HALF;
  if (desc.type == DataType::kINT32) tensor.type = TD_INT32;
  if (desc.type == DataType::kINT8) tensor.type = TD_INT8;
  if (desc.format == TensorFormat::kLINEAR) tensor.format = TD_LINEAR;
  if (desc.format == TensorFormat::kHWC8) tensor.format = TD_HWC8;
  if (desc.format == TensorFormat::kCHW32) tensor.format = TD_CHW32;
  if (desc.format == TensorFormat::kCHW4) tensor.format = TD_CHW4;
  if (desc.format == TensorFormat::kCHW2) tensor.format = TD_CHW2;
  std::copy(dims.d, dims.d + tensor.rank, tensor.dims);
  return tensor;
}

}  // namespace

bool succeeded(TdStatus status) noexcept {
  if (status != TD_OK) log_error(td_last_error());
  return status == TD_OK;
}

OpHandle create_op(const char* type, const char* layer, const std::vector<TdField>& fields,
                   bool building) {
  TdOp* op = nullptr;
  succeeded(td_create(type, layer, fields.data(), fields.size(), building, &op));
  return OpHandle(op);
}

OpHandle clone_op(const TdOp* op) {
  TdOp* copy = nullptr;
  succeeded(td_clone(op, &copy));
  return OpHandle(copy);
}

std::vector<TdField> to_fields(const PluginFieldCollection* collection) {
  std::vector<TdField> fields;
  for (int i = 0; collection && i < collection->nbFields; ++i) {
    const PluginField& field = collection->fields[i];
    const int type = field.type == PluginFieldType::kINT32     ? TD_INT32
                     : field.type == PluginFieldType::kFLOAT32 ? TD_FLOAT
                                                               : TD_OTHER_TYPE;
    fields.push_back({field.name, type, field.length, field.data});
  }
  return fields;
}

PluginField to_plugin_field(const TdField& field) {
  return {field.name, field.data,
          field.type == TD_FLOAT ? PluginFieldType::kFLOAT32 : PluginFieldType::kINT32,
          field.count};
}

Tensors::Tensors(const PluginTensorDesc* descs, int count) : count_(std::min(count, kMostTensors)) {
  for (int i = 0; i < count_; ++i) tensors_[i] = to_tensor(descs[i], descs[i].dims);
}

Tensors::Tensors(const DynamicPluginTensorDesc* descs, int count, Range range)
    : count_(std::min(count, kMostTensors)) {
  for (int i = 0; i < count_; ++i)
    tensors_[i] = to_tensor(descs[i].desc, range ? descs[i].*range : descs[i].desc.dims);
}

bool Tensors::concrete() const {
  return std::all_of(tensors_, tensors_ + count_, [](const TdTensor& tensor) {
    return std::all_of(tensor.dims, tensor.dims + tensor.rank,
                       [](int64_t size) { return size >= 0; });
  });
}

DataType output_type(const TdOp* op, int index, DataType first_input) {
  TdDimRule rules[TD_MAX_RANK];
  int32_t rank = 0, type = TD_OTHER_TYPE;
  succeeded(td_output_rule(op, index, rules, &rank, &type));
  const DataType types[] = {DataType::kFLOAT, DataType::kHALF, DataType::kINT32, first_input,
                            DataType::kINT8};  // in TdType's order
  return types[type];
}

bool output_dimensions(const TdOp* op, int index, const DimsExprs* inputs, int count,
                       IExprBuilder& builder, DimsExprs& output) {
  TdDimRule rules[TD_MAX_RANK];
  int32_t type;
  output = {};
  if (!succeeded(td_output_rule(op, index, rules, &output.nbDims, &type))) return false;
  bool complete = true;
  for (int d = 0; d < output.nbDims; ++d) {
    const TdDimRule& rule = rules[d];
    if (rule.input < 0) {
      output.d[d] = builder.constant(rule.count);
      continue;
    }
    if (rule.input >= count || rule.axis + rule.count > inputs[rule.input].nbDims) {
      output.d[d] = builder.constant(1);  // IPluginV2 has no way to fail here
      complete = false;
      continue;
    }
    const IDimensionExpr* const* sizes = inputs[rule.input].d + rule.axis;
    output.d[d] = sizes[0];
    for (int i = 1; i < rule.count; ++i) {
      output.d[d] = builder.operation(DimensionOperation::kPROD, *output.d[d], *sizes[i]);
    }
  }
  if (!complete)
    log_error(
        "A plugin node lacks an input, or one has too few dimensions.\nCheck it against "
        "docs/plugins.md.");
  return complete;
}

size_t workspace_size(const TdOp* op, const Tensors& largest) {
  int64_t bytes = 0;
  succeeded(td_workspace(op, largest, largest.count(), &bytes));
  return bytes;
}

int32_t enqueue_op(const TdOp* op, int input_count, const PluginTensorDesc* input_descs,
                   const PluginTensorDesc* output_descs, const void* const* inputs,
                   void* const* outputs, void* workspace, cudaStream_t stream) {
  return !succeeded(td_run(op, 0, Tensors(input_descs, input_count), input_count,
                           Tensors(output_descs, td_output_count(op)), inputs, outputs, workspace,
                           stream));
}

}  // namespace trt_deform
