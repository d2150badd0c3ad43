// Another project's plugin, which registers while its library loads: it copies an FP32 tensor.
#include <NvInfer.h>
#include <cuda_runtime_api.h>

using namespace nvinfer1;

struct Copy : IPluginV2DynamicExt {
  const char* getPluginType() const noexcept override { return "OtherCopy"; }
  const char* getPluginVersion() const noexcept override { return "1"; }
  const char* getPluginNamespace() const noexcept override { return ""; }
  void setPluginNamespace(const char*) noexcept override {}
  int getNbOutputs() const noexcept override { return 1; }
  int initialize() noexcept override { return 0; }
  void terminate() noexcept override {}
  void destroy() noexcept override { delete this; }
  size_t getSerializationSize() const noexcept override { return 1; }
  void serialize(void* to) const noexcept override { *static_cast<char*>(to) = 0; }
  IPluginV2DynamicExt* clone() const noexcept override { return new Copy; }
  DataType getOutputDataType(int, const DataType* in, int) const noexcept override { return *in; }
  DimsExprs getOutputDimensions(int, const DimsExprs* in, int, IExprBuilder&) noexcept override {
    return *in;
  }
  bool supportsFormatCombination(int at, const PluginTensorDesc* all, int, int) noexcept override {
    return all[at].type == DataType::kFLOAT && all[at].format == TensorFormat::kLINEAR;
  }
  void configurePlugin(const DynamicPluginTensorDesc*, int, const DynamicPluginTensorDesc*,
                       int) noexcept override {}
  size_t getWorkspaceSize(const PluginTensorDesc*, int, const PluginTensorDesc*,
                          int) const noexcept override {
    return 0;
  }
  int enqueue(const PluginTensorDesc* in, const PluginTensorDesc*, const void* const* from,
              void* const* to, void*, cudaStream_t stream) noexcept override {
    size_t bytes = sizeof(float);
    for (int i = 0; i < in->dims.nbDims; ++i) bytes *= in->dims.d[i];
    return cudaMemcpyAsync(*to, *from, bytes, cudaMemcpyDeviceToDevice, stream);
  }
};

struct Creator : IPluginCreator {
  const char* getPluginName() const noexcept override { return "OtherCopy"; }
  const char* getPluginVersion() const noexcept override { return "1"; }
  const char* getPluginNamespace() const noexcept override { return ""; }
  void setPluginNamespace(const char*) noexcept override {}
  const PluginFieldCollection* getFieldNames() noexcept override { return &fields; }
  IPluginV2* createPlugin(const char*, const PluginFieldCollection*) noexcept override {
    return new Copy;
  }
  IPluginV2* deserializePlugin(const char*, const void*, size_t) noexcept override {
    return new Copy;
  }

  PluginFieldCollection fields{0, nullptr};
};

REGISTER_TENSORRT_PLUGIN(Creator);
