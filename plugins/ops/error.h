#pragma once

#include <cuda_runtime_api.h>

#include <sstream>
#include <stdexcept>
#include <string>

#include "trt_deform.h"

namespace trt_deform {

// A message is the cause, then optionally a newline and the remedy. It stops at the C ABI.
struct Error : std::runtime_error {
  Error(TdStatus status, const std::string& message)
      : std::runtime_error(message), status(status) {}
  TdStatus status;
};

template <class... Parts>
std::string text(const Parts&... parts) {
  std::ostringstream out;
  (void)std::initializer_list<int>{(out << parts, 0)...};
  return out.str();
}

template <class... Parts>
void require(bool condition, const Parts&... parts) {
  if (!condition) throw Error(TD_INVALID, text(parts...));
}

inline void check_cuda(cudaError_t status, const char* action) {
  if (status == cudaSuccess) return;
  cudaGetLastError();  // reported here, so the next caller need not find it
  throw Error(TD_CUDA, text("CUDA failed while ", action, ": ", cudaGetErrorString(status), " (",
                            cudaGetErrorName(status), ").\nRun `trt-deform doctor`."));
}

}  // namespace trt_deform
