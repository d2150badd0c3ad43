// The CUDA calls of jetson/cpp/detect.cpp, on the heap. A result arrives only when it is waited
// for.
#pragma once

#include <cstdlib>
#include <cstring>
#include <functional>
#include <vector>

enum cudaError_t { cudaSuccess };
enum cudaMemcpyKind { cudaMemcpyHostToDevice, cudaMemcpyDeviceToHost };
enum cudaStream_t { cudaStreamPerThread };
inline std::vector<std::function<void()>> downloads;

inline const char* cudaGetErrorString(cudaError_t) { return ""; }

inline cudaError_t cudaMalloc(void** address, size_t bytes) {
  *address = std::memset(std::malloc(bytes), 0xAB, bytes);
  return cudaSuccess;
}

inline cudaError_t cudaFree(void* address) {
  std::free(address);
  return cudaSuccess;
}

inline cudaError_t cudaMemcpyAsync(void* to, const void* from, size_t bytes, cudaMemcpyKind kind,
                                   cudaStream_t) {
  if (kind == cudaMemcpyHostToDevice) {
    std::memcpy(to, from, bytes);
  } else {
    downloads.push_back([=] { std::memcpy(to, from, bytes); });
  }
  return cudaSuccess;
}

inline cudaError_t cudaStreamSynchronize(cudaStream_t) {
  for (auto& download : downloads) download();
  downloads.clear();
  return cudaSuccess;
}
