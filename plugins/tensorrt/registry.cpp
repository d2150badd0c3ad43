// How TensorRT finds the plugins: they register when the library is loaded, for hosts that only
// open it, and are handed over on request, for IPluginRegistry::loadLibrary.
#include <cstdio>

#include "common.h"

#define TD_HAS_LOAD_LIBRARY (NV_TENSORRT_MAJOR * 100 + NV_TENSORRT_MINOR >= 806)

// Weak, so that the library also loads in a process with no TensorRT, such as a test of the C ABI.
#pragma weak getPluginRegistry
#pragma weak getLogger
#pragma weak getInferLibVersion

namespace trt_deform {
namespace {

#if TD_HAS_LOAD_LIBRARY
nvinfer1::ILoggerFinder* logger_finder = nullptr;
#endif

nvinfer1::ILogger* find_logger() {
#if TD_HAS_LOAD_LIBRARY
  if (logger_finder) return logger_finder->findLogger();
#endif
  return getLogger ? getLogger() : nullptr;
}

// Never destroyed: TensorRT's registry may outlive this library's static objects.
const std::vector<Creator*>& creators() {
  static const auto* all = [] {
    auto* made = new std::vector<Creator*>;
    for (const OperatorType& type : operator_types()) made->push_back(new_creator(type));
    return made;
  }();
  return *all;
}

// The registry's virtual functions move between major versions, so calling another's crashes.
bool registry_matches_headers() {
  const int version = getInferLibVersion();  // 8502 for 8.5.2, 100300 for 10.3, 10701 for RTX 1.7.1
  const int major = version / (version < 10000 ? 1000 : 10000);
  return major == NV_TENSORRT_MAJOR || (major == 1 && NV_TENSORRT_MAJOR == 11);
}

const bool registered = [] {
  if (!getPluginRegistry || !getInferLibVersion) return false;
  if (!registry_matches_headers()) {
    std::fprintf(stderr,
                 "trt_deform: this library was compiled for TensorRT %d, and cannot register its "
                 "plugins with the one that is loaded. Compile it again: `trt-deform plugins`.\n",
                 NV_TENSORRT_MAJOR);
    return false;
  }
  for (Creator* creator : creators()) getPluginRegistry()->registerCreator(*creator, "");
  return true;
}();

// loadLibrary fails if a creator is registered already, so it takes over those of the load.
template <class Interface>
Interface* const* hand_over(int32_t& count) {
  static const std::vector<Interface*> all = [] {
    for (Creator* creator : creators()) {
      if (registered) getPluginRegistry()->deregisterCreator(*creator);
    }
    return std::vector<Interface*>(creators().begin(), creators().end());
  }();
  count = all.size();
  return all.data();
}

}  // namespace

void log_error(const std::string& message) noexcept {
  const std::string line = "trt_deform: " + message;
  if (nvinfer1::ILogger* logger = find_logger())
    return logger->log(nvinfer1::ILogger::Severity::kERROR, line.c_str());
  std::fprintf(stderr, "%s\n", line.c_str());
}

}  // namespace trt_deform

#if TD_HAS_LOAD_LIBRARY
extern "C" TD_API void setLoggerFinder(nvinfer1::ILoggerFinder* finder) {
  trt_deform::logger_finder = finder;
}
#endif

#if NV_TENSORRT_MAJOR >= 10
extern "C" TD_API nvinfer1::IPluginCreatorInterface* const* getCreators(int32_t& count) {
  return trt_deform::hand_over<nvinfer1::IPluginCreatorInterface>(count);
}
#elif TD_HAS_LOAD_LIBRARY
extern "C" TD_API nvinfer1::IPluginCreator* const* getPluginCreators(int32_t& count) {
  return trt_deform::hand_over<nvinfer1::IPluginCreator>(count);
}
#endif
