// Enough of CUDA C++ for g++ to compile some of the kernels, and run them on the CPU.
#pragma once

#include <cuda_fp16.h>
#include <cuda_runtime.h>

#include <cmath>
#include <cstdint>
#include <cstring>
#include <functional>
#include <type_traits>

#ifndef EMULATED_ARCH
#define EMULATED_ARCH 610  // the oldest with dp2a
#endif
#define __CUDA_ARCH__ EMULATED_ARCH
#define __CUDACC_VER_MAJOR__ 12
#define __launch_bounds__(...)
// `kernel` and `args` are launch_kernel's own parameters, which still have their types.
#define cudaLaunchKernel(function, grid, block, arguments, shared_bytes, stream) \
  emulate([&] { kernel(args); }, grid, block.x, shared_bytes)

extern dim3 threadIdx, blockIdx, blockDim, gridDim;

cudaError_t emulate(const std::function<void()>& thread, dim3 grid, int threads, int shared_bytes);
void __syncthreads();
// Waits for the warp, and gives each lane's word.
const unsigned* exchange(unsigned word);
inline void __syncwarp() { exchange(0); }

template <class To, class From>
To bits_as(From from) {
  static_assert(sizeof(To) == sizeof(From), "");
  To to;
  std::memcpy(&to, &from, sizeof to);
  return to;
}

template <class T>
T __shfl_sync(unsigned, T value, int lane, int width = 32) {
  const int first = threadIdx.x % 32 / width * width;
  return bits_as<T>(exchange(bits_as<unsigned>(value))[first + lane % width]);
}
template <class T>
T __shfl_xor_sync(unsigned mask, T value, int step) {
  return __shfl_sync(mask, value, threadIdx.x ^ step);
}
template <class T>
T __shfl_up_sync(unsigned mask, T value, unsigned step) {
  return __shfl_sync(mask, value, threadIdx.x - (threadIdx.x % 32 >= step ? step : 0));
}
inline unsigned __ballot_sync(unsigned, bool vote) {
  const unsigned* votes = exchange(vote);
  unsigned bits = 0;
  for (int lane = 0; lane < 32; ++lane) bits |= votes[lane] << lane;
  return bits;
}

// A GPU faults on a load that is not aligned to its size.
template <class T>
T __ldg(const T* from) {
  if (reinterpret_cast<uintptr_t>(from) % sizeof(T)) __builtin_trap();
  return *from;
}
inline int atomicAdd(int* to, int value) { return (*to += value) - value; }
inline void atomicMax(unsigned* to, unsigned value) { *to = std::max(*to, value); }

template <class A, class B>
std::common_type_t<A, B> min(A a, B b) {
  return std::min<std::common_type_t<A, B>>(a, b);
}
template <class A, class B>
std::common_type_t<A, B> max(A a, B b) {
  return std::max<std::common_type_t<A, B>>(a, b);
}

inline float __uint_as_float(unsigned bits) { return bits_as<float>(bits); }
inline unsigned __float_as_uint(float value) { return bits_as<unsigned>(value); }
inline int __float2int_rn(float value) { return std::rint(fminf(fmaxf(value, -2e9f), 2e9f)); }
inline float __frcp_rn(float value) { return 1 / value; }
inline float __fdividef(float a, float b) { return a * (1 / b); }
inline int __float_as_int(float value) { return bits_as<int>(value); }
inline float __int_as_float(int bits) { return bits_as<float>(bits); }
inline unsigned __float2uint_rn(float value) { return std::rint(fminf(fmaxf(value, 0), 4e9f)); }
inline float __fadd_rd(float a, float b) {
  const float sum = a + b;
  return sum > static_cast<long double>(a) + b ? std::nextafterf(sum, -INFINITY) : sum;
}
inline __half2 __hfma2(__half2 a, __half2 b, __half2 c) {
  const float2 x = __half22float2(a), y = __half22float2(b), z = __half22float2(c);
  return __floats2half2_rn(fmaf(x.x, y.x, z.x), fmaf(x.y, y.y, z.y));
}
using std::isfinite;
inline float __saturatef(float value) { return fminf(fmaxf(value, 0), 1); }
inline float rsqrtf(float value) { return 1 / sqrtf(value); }
#define __expf expf  // the C library has these names for its own use
#define __logf logf
#define __sinf sinf
inline int __ffs(unsigned bits) { return __builtin_ffs(bits); }
inline int __popc(unsigned bits) { return __builtin_popcount(bits); }
inline int __clz(unsigned bits) { return bits ? __builtin_clz(bits) : 32; }
inline int __clzll(unsigned long long bits) { return bits ? __builtin_clzll(bits) : 64; }

inline unsigned __funnelshift_r(unsigned low, unsigned high, unsigned shift) {
  return (uint64_t{high} << 32 | low) >> shift % 32;
}
inline unsigned __byte_perm(unsigned low, unsigned high, unsigned selectors) {
  unsigned word = 0;
  for (int i = 0; i < 4; ++i)
    word |= unsigned((uint64_t{high} << 32 | low) >> 8 * (selectors >> 4 * i & 7) & 255) << 8 * i;
  return word;
}
inline unsigned __dp2a_lo(unsigned halves, unsigned bytes, unsigned sum) {
  return sum + (halves & 65535) * (bytes & 255) + (halves >> 16) * (bytes >> 8 & 255);
}
inline unsigned __dp2a_hi(unsigned halves, unsigned bytes, unsigned sum) {
  return __dp2a_lo(halves, bytes >> 16, sum);
}
