#include "device.h"

#include <algorithm>
#include <cstdlib>
#include <cstring>

#include "build_info.h"
#include "error.h"
#include "kernels/probe.h"

namespace trt_deform {
namespace {

constexpr char kForcePath[] = "TRT_DEFORM_FORCE_PATH";
constexpr char kSmCount[] = "TRT_DEFORM_SM_COUNT";

const char* variable(const char* name) {
  const char* value = std::getenv(name);
  return value ? value : "";
}

int attribute(cudaDeviceAttr which) {
  int device = 0, value = 0;
  check_cuda(cudaGetDevice(&device), "looking for the current GPU");
  check_cuda(cudaDeviceGetAttribute(&value, which, device), "reading the GPU's limits");
  return value;
}

int architecture() {
  return 10 * attribute(cudaDevAttrComputeCapabilityMajor) +
         attribute(cudaDevAttrComputeCapabilityMinor);
}

}  // namespace

bool gpu_present() {
  int count = 0;
  const cudaError_t status = cudaGetDeviceCount(&count);
  cudaGetLastError();  // no driver or no device is an answer here, not a failure
  return status == cudaSuccess && count > 0;
}

Device current_device() {
  Device device{architecture(), attribute(cudaDevAttrMultiProcessorCount),
                attribute(cudaDevAttrMaxThreadsPerBlock),
                attribute(cudaDevAttrMaxRegistersPerBlock),
                attribute(cudaDevAttrMaxSharedMemoryPerBlockOptin)};
  // Boards with no opt-in may report none.
  device.shared_per_block = std::max(device.shared_per_block, 48 * 1024);

  const char* path = variable(kForcePath);
  if (*path) {
    const bool simt = std::strcmp(path, "simt") == 0;
    require(simt || std::strcmp(path, "wmma") == 0, kForcePath, " is '", path,
            "'.\nSet it to simt or wmma, or unset it.");
    device.arch = std::min(device.arch, simt ? 53 : 72);
  }
  const char* count = variable(kSmCount);
  if (*count) {
    device.sm_count = std::min<long>(device.sm_count, std::strtol(count, nullptr, 10));
    require(device.sm_count > 0, kSmCount, " is '", count,
            "'.\nSet it to a positive number, or unset it.");
  }
  return device;
}

std::string device_overrides() { return text(variable(kForcePath), "/", variable(kSmCount)); }

void check_device() {
  const int arch = architecture();
  const cudaError_t status = probe_kernels();
  if (status != cudaErrorInvalidDeviceFunction && status != cudaErrorNoKernelImageForDevice) {
    return check_cuda(status, "loading the kernels");
  }
  cudaGetLastError();
  throw Error(
      TD_CUDA,
      text("The plugin library was compiled for " TD_ARCH_NAMES ", but this GPU is sm_", arch, " (",
           cudaGetErrorString(status), ").\nCompile it with `trt-deform plugins --arch ", arch,
           "`, or with CMake and -DTRT_DEFORM_ARCHS=", arch, "."));
}

}  // namespace trt_deform
