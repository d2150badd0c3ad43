// A mock of part of the CUDA runtime: it answers with a board's limits and writes down each
// launch. So the library's own code, not a copy of its logic, says which kernels a plan runs.
#include <cuda_runtime_api.h>

#include <map>
#include <sstream>
#include <string>

#include "trt_deform.h"

namespace {

TdDevice board;
std::map<const void*, int> opted_in;
std::ostringstream launches;

// Filled while the library loads, before a global would be constructed.
std::map<const void*, std::string>& symbols() {
  static std::map<const void*, std::string> registered;
  return registered;
}

}  // namespace

extern "C" {

void simulate(const TdDevice* device) {
  board = *device;
  opted_in.clear();
}

// A line for each launch: symbol, grid x y z, threads, dynamic shared bytes, its opt-in or 0.
const char* take_launches() {
  static std::string text;
  text = launches.str();
  launches.str("");
  return text.c_str();
}

void __cudaRegisterFunction(void**, const char* function, char* symbol, const char*, int, uint3*,
                            uint3*, dim3*, dim3*, int*) {
  symbols()[function] = symbol;
}

cudaError_t cudaGetDevice(int* device) {
  *device = 0;
  return cudaSuccess;
}

cudaError_t cudaDeviceGetAttribute(int* value, cudaDeviceAttr attribute, int) {
  const std::map<cudaDeviceAttr, int> values{
      {cudaDevAttrComputeCapabilityMajor, board.arch / 10},
      {cudaDevAttrComputeCapabilityMinor, board.arch % 10},
      {cudaDevAttrMultiProcessorCount, board.sm_count},
      {cudaDevAttrMaxThreadsPerBlock, board.threads_per_block},
      {cudaDevAttrMaxRegistersPerBlock, board.registers_per_block},
      {cudaDevAttrMaxSharedMemoryPerBlockOptin, board.shared_per_block}};
  if (!values.count(attribute)) return cudaErrorNotSupported;
  *value = values.at(attribute);
  return cudaSuccess;
}

cudaError_t cudaFuncSetAttribute(const void* function, cudaFuncAttribute attribute, int value) {
  if (attribute == cudaFuncAttributeMaxDynamicSharedMemorySize) opted_in[function] = value;
  return cudaSuccess;
}

cudaError_t cudaMemsetAsync(void*, int, size_t, cudaStream_t) { return cudaSuccess; }

cudaError_t cudaLaunchKernel(const void* function, dim3 grid, dim3 block, void**, size_t shared,
                             cudaStream_t) {
  launches << symbols()[function] << ' ' << grid.x << ' ' << grid.y << ' ' << grid.z << ' '
           << block.x * block.y * block.z << ' ' << shared << ' ' << opted_in[function] << '\n';
  return cudaSuccess;
}

}  // extern "C"
