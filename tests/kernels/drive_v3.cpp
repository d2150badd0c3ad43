// Calls a C++ IPluginV3 in the order that TensorRT documents, where TensorRT itself cannot run it.
#include <NvInferRuntime.h>
#include <dlfcn.h>

#include <algorithm>
#include <cstring>
#include <deque>
#include <memory>
#include <string>
#include <vector>

#include "trt_deform.h"

using namespace nvinfer1;

#define EXPECT(condition) \
  if (!(condition)) return __LINE__

namespace {

struct Size final : IDimensionExpr, apiv::VDimensionExpr {
  explicit Size(int64_t value) : value(value) { mImpl = this; }
  bool isConstant() const noexcept override { return true; }
  int64_t getConstantValue() const noexcept override { return value; }
  bool isSizeTensor() const noexcept override { return false; }
  int64_t value;
};

struct Sizes final : IExprBuilder, apiv::VExprBuilder {
  Sizes() { mImpl = this; }
  const IDimensionExpr* constant(int64_t value) noexcept override {
    all.emplace_back(value);
    return &all.back();
  }
  const IDimensionExpr* operation(DimensionOperation op, const IDimensionExpr& a,
                                  const IDimensionExpr& b) noexcept override {
    return constant(op == DimensionOperation::kPROD ? a.getConstantValue() * b.getConstantValue()
                                                    : -1);
  }
  const IDimensionExpr* declareSizeTensor(int32_t, const IDimensionExpr&,
                                          const IDimensionExpr&) noexcept override {
    return nullptr;
  }
  std::deque<Size> all;
};

DynamicPluginTensorDesc describe(const TdTensor& tensor) {
  const DataType types[] = {DataType::kFLOAT, DataType::kHALF, DataType::kINT32, DataType::kBOOL,
                            DataType::kINT8};
  const TensorFormat formats[] = {TensorFormat::kLINEAR, TensorFormat::kHWC8, TensorFormat::kCHW16,
                                  TensorFormat::kCHW32,  TensorFormat::kCHW4, TensorFormat::kCHW2};
  Dims dims{tensor.rank, {}};
  std::copy(tensor.dims, tensor.dims + tensor.rank, dims.d);
  return {{dims, types[tensor.type], formats[tensor.format], 1.f}, dims, dims, dims};
}

template <class Capability>
Capability& as(IPluginV3& plugin, PluginCapabilityType type) {
  return *static_cast<Capability*>(plugin.getCapabilityInterface(type));
}

IPluginCreatorV3One* find_creator(const char* library, const char* name) {
  using GetCreators = IPluginCreatorInterface* const* (*)(int32_t&);
  const auto get_creators =
      reinterpret_cast<GetCreators>(dlsym(dlopen(library, RTLD_NOW), "getCreators"));
  int32_t count = 0;
  IPluginCreatorInterface* const* creators = get_creators ? get_creators(count) : nullptr;
  for (int i = 0; i < count; ++i) {
    auto* candidate = static_cast<IPluginCreatorV3One*>(creators[i]);
    if (std::strcmp(candidate->getPluginName(), name) == 0) return candidate;
  }
  return nullptr;
}

std::unique_ptr<IPluginV3> parse(IPluginCreatorV3One& creator, const char* layer,
                                 const TdField* attributes, int count) {
  std::vector<PluginField> fields;
  for (const TdField* f = attributes; f < attributes + count; ++f) {
    fields.emplace_back(f->name, f->data,
                        f->type == TD_FLOAT ? PluginFieldType::kFLOAT32 : PluginFieldType::kINT32,
                        f->count);
  }
  const PluginFieldCollection parsed{count, fields.data()};
  return std::unique_ptr<IPluginV3>(creator.createPlugin(layer, &parsed, TensorRTPhase::kBUILD));
}

std::string id_of(IPluginV3& plugin) {
  const char* id = as<IPluginV3OneBuild>(plugin, PluginCapabilityType::kBUILD).getTimingCacheID();
  return id ? id : "";
}

}  // namespace

// The timing-cache id of a clone that has outlived its original. Empty if it has none.
extern "C" const char* timing_id(const char* library, const char* name, const char* layer,
                                 const TdField* attributes, int attribute_count) {
  static std::string id;
  auto plugin = parse(*find_creator(library, name), layer, attributes, attribute_count);
  if (plugin) plugin.reset(plugin->clone());
  id = plugin ? id_of(*plugin) : "";
  return id.c_str();
}

// `tensors` has the inputs and then the expected outputs. Returns the line that failed, or 0.
// With `cached`, the plugin is stored without having been configured: the most that a hit in the
// timing cache could skip.
extern "C" int drive(const char* library, const char* name, const TdField* attributes,
                     int attribute_count, const TdTensor* tensors, int inputs, int outputs,
                     void* const* data, void* workspace, size_t workspace_bytes, int cached) {
  IPluginCreatorV3One* creator = find_creator(library, name);
  EXPECT(creator);
  std::unique_ptr<IPluginV3> original = parse(*creator, "layer", attributes, attribute_count);
  EXPECT(original);
  const std::string id = id_of(*original);
  std::unique_ptr<IPluginV3> built(original->clone());
  original.reset();
  auto& build = as<IPluginV3OneBuild>(*built, PluginCapabilityType::kBUILD);
  EXPECT(std::strcmp(as<IPluginV3OneCore>(*built, PluginCapabilityType::kCORE).getPluginName(),
                     name) == 0);
  EXPECT(build.getNbOutputs() == outputs);

  Sizes sizes;
  std::vector<DynamicPluginTensorDesc> ranges;
  std::vector<PluginTensorDesc> descs;
  std::vector<DataType> types;
  std::vector<DimsExprs> shapes(inputs + outputs);
  for (int i = 0; i < inputs + outputs; ++i) {
    ranges.push_back(describe(tensors[i]));
    descs.push_back(ranges[i].desc);
    types.push_back(descs[i].type);
    shapes[i].nbDims = tensors[i].rank;
    for (int d = 0; d < tensors[i].rank; ++d) shapes[i].d[d] = sizes.constant(tensors[i].dims[d]);
  }
  DataType type[TD_MAX_OUTPUTS];
  DimsExprs shape[TD_MAX_OUTPUTS];
  EXPECT(build.getOutputDataTypes(type, outputs, types.data(), inputs) == 0);
  EXPECT(build.getOutputShapes(shapes.data(), inputs, nullptr, 0, shape, outputs, sizes) == 0);
  for (int i = 0; i < outputs; ++i) {
    const TdTensor& expected = tensors[inputs + i];
    EXPECT(type[i] == types[inputs + i] && shape[i].nbDims == expected.rank);
    for (int d = 0; d < expected.rank; ++d)
      EXPECT(shape[i].d[d]->getConstantValue() == expected.dims[d]);
  }
  for (int i = 0; i < inputs + outputs; ++i)
    EXPECT(build.supportsFormatCombination(i, ranges.data(), inputs, outputs));
  EXPECT(cached || build.configurePlugin(ranges.data(), inputs, &ranges[inputs], outputs) == 0);
  EXPECT(!id.empty() && id_of(*built) == id);  // tuning leaves it alone
  EXPECT(build.getNbTactics() == 0);           // so a cache can only hold tactic 0
  EXPECT(build.getWorkspaceSize(ranges.data(), inputs, &ranges[inputs], outputs) ==
         workspace_bytes);

  const PluginFieldCollection* stored =
      as<IPluginV3OneRuntime>(*built, PluginCapabilityType::kRUNTIME).getFieldsToSerialize();
  std::unique_ptr<IPluginV3> loaded(
      creator->createPlugin("layer", stored, TensorRTPhase::kRUNTIME));
  EXPECT(loaded);
  built.reset();
  std::unique_ptr<IPluginV3> attached(
      as<IPluginV3OneRuntime>(*loaded, PluginCapabilityType::kRUNTIME).attachToContext(nullptr));
  auto& runtime = as<IPluginV3OneRuntime>(*attached, PluginCapabilityType::kRUNTIME);
  EXPECT(runtime.setTactic(0) == 0);
  EXPECT(runtime.onShapeChange(descs.data(), inputs, &descs[inputs], outputs) == 0);
  EXPECT(runtime.enqueue(descs.data(), &descs[inputs], data, data + inputs, workspace, nullptr) ==
         0);
  return 0;
}
