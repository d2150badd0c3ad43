// Loads, stores and copies that the kernels share.
#pragma once

#include <cuda_fp16.h>
#include <cuda_runtime.h>

#include <cstdint>

#include "element.h"

#ifdef __CUDA_ARCH__
#define TD_ARCH (__CUDA_ARCH__ / 10)
#else
#define TD_ARCH 0
#endif

#define TD_INLINE __device__ __forceinline__

// For a kernel that takes every block size. Nano and TX2 cannot launch 1,024 threads of 64
// registers, and ptxas would halve the registers.
#define TD_ANY_BLOCK __launch_bounds__(TD_ARCH >= 70 ? 1024 : 512, TD_ARCH >= 70 ? 1 : 2)

namespace trt_deform {

constexpr unsigned kWholeWarp = 0xffffffffu;
constexpr bool kCuda11 = __CUDACC_VER_MAJOR__ < 12;  // or older: these need more registers

// threadIdx.x, read afresh. What is computed from it cannot be hoisted out of an outer loop, where
// it would hold registers all through the inner one.
TD_INLINE unsigned fresh_thread_index() {
  unsigned index;
  asm volatile("mov.u32 %0, %%tid.x;" : "=r"(index));
  return index;
}

// The same for blockIdx.y.
TD_INLINE unsigned fresh_block_row() {
  unsigned index;
  asm volatile("mov.u32 %0, %%ctaid.y;" : "=r"(index));
  return index;
}

template <class T>
TD_INLINE T* dynamic_shared() {
  extern __shared__ uint4 shared[];
  return reinterpret_cast<T*>(shared);
}

TD_INLINE float to_float(float value) { return value; }
TD_INLINE float to_float(__half value) { return __half2float(value); }
TD_INLINE void store_one(float* to, float value) { *to = value; }
TD_INLINE void store_one(__half* to, float value) { *to = __float2half(value); }

TD_INLINE __half2 as_half2(unsigned bits) { return *reinterpret_cast<const __half2*>(&bits); }
TD_INLINE unsigned as_bits(__half2 pair) { return *reinterpret_cast<const unsigned*>(&pair); }
TD_INLINE unsigned pack_halves(float low, float high) {
  return as_bits(__floats2half2_rn(low, high));
}

__host__ TD_INLINE bool is_aligned(const void* address) {
  return reinterpret_cast<uintptr_t>(address) % 16 == 0;
}

TD_INLINE uint2 load8(const void* from) { return __ldg(static_cast<const uint2*>(from)); }
TD_INLINE uint4 load16(const void* from) { return __ldg(static_cast<const uint4*>(from)); }

TD_INLINE void store8(float* to, const float* v) {
  *reinterpret_cast<float2*>(to) = make_float2(v[0], v[1]);
}
TD_INLINE void store8(__half* to, const float* v) {
  *reinterpret_cast<uint2*>(to) = make_uint2(pack_halves(v[0], v[1]), pack_halves(v[2], v[3]));
}
TD_INLINE void store16(float* to, const float* v) {
  *reinterpret_cast<float4*>(to) = make_float4(v[0], v[1], v[2], v[3]);
}
TD_INLINE void store16(__half* to, const float* v) {
  *reinterpret_cast<uint4*>(to) = make_uint4(pack_halves(v[0], v[1]), pack_halves(v[2], v[3]),
                                             pack_halves(v[4], v[5]), pack_halves(v[6], v[7]));
}

// Four values times `factor`, each rounded to the nearest INT8.
TD_INLINE unsigned pack_bytes(const float* v, float factor = 1.f) {
  unsigned word = 0;
#pragma unroll
  for (int i = 0; i < 4; ++i)
    word |= (max(min(__float2int_rn(v[i] * factor), 127), -128) & 255u) << 8 * i;
  return word;
}
TD_INLINE void store16(int8_t* to, const float* v) {
  *reinterpret_cast<uint4*>(to) =
      make_uint4(pack_bytes(v), pack_bytes(v + 4), pack_bytes(v + 8), pack_bytes(v + 12));
}
// Eight values, divided by the quantization scale and rounded to INT8.
TD_INLINE void store_quantized(int8_t* to, const float* v, float scale) {
  const float inverse = __frcp_rn(scale);
  *reinterpret_cast<uint2*>(to) = make_uint2(pack_bytes(v, inverse), pack_bytes(v + 4, inverse));
}

// For one of RealTypes, which a launcher checks before a kernel can ask.
TD_INLINE bool is_half(Element real) { return real != Element::kFloat; }

// A tensor that is FP32 or FP16 as decided at run time. Loading and converting are separate, so
// that a load can be issued long before its value is needed.
struct Reals {
  const void* data;
  Element type;

  TD_INLINE unsigned bits(unsigned i) const {
    return is_half(type) ? __ldg(static_cast<const unsigned short*>(data) + i)
                         : __ldg(static_cast<const unsigned*>(data) + i);
  }
  TD_INLINE float value(unsigned bits) const {
    return is_half(type) ? __low2float(as_half2(bits)) : __uint_as_float(bits);
  }
  TD_INLINE float operator[](unsigned i) const { return value(bits(i)); }

  // Elements from `first` on, in an aligned tensor. It and kCount are multiples of 4.
  template <int kCount>
  TD_INLINE void load(unsigned first, float* to) const {
    if (is_half(type)) {
#pragma unroll
      for (int i = 0; i < kCount; i += 4) {
        const uint2 v = load8(static_cast<const __half*>(data) + first + i);
        const float2 low = __half22float2(as_half2(v.x)), high = __half22float2(as_half2(v.y));
        to[i] = low.x, to[i + 1] = low.y, to[i + 2] = high.x, to[i + 3] = high.y;
      }
      return;
    }
#pragma unroll
    for (int i = 0; i < kCount; i += 4) {
      const float4 v = __ldg(static_cast<const float4*>(data) + (first + i) / 4);
      to[i] = v.x, to[i + 1] = v.y, to[i + 2] = v.z, to[i + 3] = v.w;
    }
  }
};

#if TD_ARCH >= 80
TD_INLINE unsigned shared_address(const void* pointer) { return __cvta_generic_to_shared(pointer); }
#endif

// Fills 16 bytes of shared memory with `bytes` (even, at most 16) from global memory and then
// zeros. The copy is complete after finish_copies().
TD_INLINE void copy16(void* to, const void* from, int bytes = 16) {
#if TD_ARCH >= 80
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(shared_address(to)), "l"(from),
               "r"(bytes)
               : "memory");
#else
  *static_cast<uint4*>(to) = bytes == 16 ? load16(from) : make_uint4(0, 0, 0, 0);
#pragma unroll 1
  for (int i = 0; i < bytes % 16; ++i)
    static_cast<char*>(to)[i] = static_cast<const char*>(from)[i];
#endif
}

TD_INLINE void copy8(void* to, const void* from) {
#if TD_ARCH >= 80
  asm volatile("cp.async.ca.shared.global [%0], [%1], 8;" ::"r"(shared_address(to)), "l"(from)
               : "memory");
#else
  *static_cast<uint2*>(to) = load8(from);
#endif
}

TD_INLINE void prefetch_to_l2(const void* address) {
  asm volatile("prefetch.global.L2 [%0];" ::"l"(address));
}

TD_INLINE void finish_copies() {
#if TD_ARCH >= 80
  asm volatile("cp.async.wait_all;" ::: "memory");
#endif
}

template <class Args>
cudaError_t launch_kernel(void (*kernel)(Args), dim3 grid, int threads, int shared_bytes,
                          cudaStream_t stream, Args args) {
  if (!kernel) return cudaErrorNotSupported;
  const void* function = reinterpret_cast<const void*>(kernel);
  if (shared_bytes > 48 * 1024) {
    // The limit belongs to the context. It is raised to the device's, not to this launch's, so
    // that threads which launch one kernel with different sizes cannot lower it for each other.
    int device = 0, most = 0;
    cudaError_t status = cudaGetDevice(&device);
    if (!status)
      status = cudaDeviceGetAttribute(&most, cudaDevAttrMaxSharedMemoryPerBlockOptin, device);
    if (!status)
      status = cudaFuncSetAttribute(function, cudaFuncAttributeMaxDynamicSharedMemorySize, most);
    if (status) return status;
  }
  void* arguments[] = {&args};
  return cudaLaunchKernel(function, grid, dim3(threads), arguments, shared_bytes, stream);
}

}  // namespace trt_deform
