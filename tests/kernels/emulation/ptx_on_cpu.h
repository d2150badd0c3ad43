// The PTX instructions that the kernels use, with the fragments that NVIDIA's PTX manual gives.
// `with_calls` turns each asm statement into a call of the function that is named after it.
#pragma once

#include <array>

namespace trt_deform {
extern uint4 shared[];
}

inline size_t __cvta_generic_to_shared(const void* pointer) {
  return static_cast<const char*>(pointer) - reinterpret_cast<char*>(trt_deform::shared);
}

// A copy's destination holds NaN until its thread waits.
void start_copy(void* to, const void* from, int bytes);

namespace ptx {

void cp_async_wait_all();

inline void cp_async_cg_shared_global(unsigned to, const void* from, int bytes) {
  if (to % 16 || reinterpret_cast<uintptr_t>(from) % 16) __builtin_trap();
  start_copy(trt_deform::shared + to / 16, from, bytes);
}
inline void cp_async_ca_shared_global(unsigned to, const void* from) {
  reinterpret_cast<uint2*>(trt_deform::shared)[to / 8] = __ldg(static_cast<const uint2*>(from));
}
inline void dp2a_lo_u32_s32(int& sum, unsigned halves, unsigned bytes) {
  sum += int(halves & 65535) * int8_t(bytes) + int(halves >> 16) * int8_t(bytes >> 8);
}
inline void dp2a_hi_u32_s32(int& sum, unsigned halves, unsigned bytes) {
  dp2a_lo_u32_s32(sum, halves, bytes >> 16);
}
inline void mov_u32(unsigned& to) { to = threadIdx.x; }  // it reads no other register
template <class... Operands>
void mma_sync_aligned_m16n8k32_row_col_s32_s8_s8_s32(Operands...) {
  __builtin_trap();
}

inline void ex2_approx_ftz_f32(float& x) { x = exp2f(x); }
inline void rcp_approx_ftz_f32(float& x) { x = 1 / x; }

inline void prefetch_global_L2(const void* address) { *static_cast<const volatile char*>(address); }

// Every lane's operands.
template <class T, size_t kCount>
const std::array<T, kCount>* of_warp(const std::array<T, kCount>& own) {
  static std::array<T, kCount> operands[2][32];
  static unsigned turns[1024];
  auto* all = operands[turns[threadIdx.x]++ % 2];  // a lane is at most one instruction ahead
  all[threadIdx.x % 32] = own;
  exchange(0);
  return all;
}

inline float half_of(unsigned word, int high) {
  return __half2float(bits_as<__half>(uint16_t(word >> 16 * high)));
}
inline float tf32_of(unsigned word) { return bits_as<float>(word & ~0x1fffu); }

inline void mma_sync_aligned_m16n8k16_row_col_f32_f16_f16_f32(float& d0, float& d1, float& d2,
                                                              float& d3, unsigned a0, unsigned a1,
                                                              unsigned a2, unsigned a3, unsigned b0,
                                                              unsigned b1) {
  std::array<float, 12> own;
  const unsigned words[] = {a0, a1, a2, a3, b0, b1};
  for (int i = 0; i < 12; ++i) own[i] = half_of(words[i / 2], i % 2);
  const auto* all = of_warp(own);
  const int group = threadIdx.x % 32 / 4, first = threadIdx.x % 4 * 2;
  float* d[] = {&d0, &d1, &d2, &d3};
  for (int i = 0; i < 4; ++i) {
    for (int k = 0; k < 16; ++k) {
      *d[i] += all[4 * group + k % 8 / 2][k / 8 * 4 + i / 2 * 2 + k % 2] *
               all[4 * (first + i % 2) + k % 8 / 2][8 + k / 8 * 2 + k % 2];
    }
  }
}

inline void mma_sync_aligned_m16n8k8_row_col_f32_tf32_tf32_f32(float& d0, float& d1, float& d2,
                                                               float& d3, unsigned a0, unsigned a1,
                                                               unsigned a2, unsigned a3,
                                                               unsigned b0, unsigned b1) {
  const auto* all = of_warp(std::array<unsigned, 6>{a0, a1, a2, a3, b0, b1});
  const int group = threadIdx.x % 32 / 4, first = threadIdx.x % 4 * 2;
  float* d[] = {&d0, &d1, &d2, &d3};
  for (int i = 0; i < 4; ++i) {
    for (int k = 0; k < 8; ++k) {
      *d[i] += tf32_of(all[4 * group + k % 4][k / 4 * 2 + i / 2]) *
               tf32_of(all[4 * (first + i % 2) + k % 4][4 + k / 4]);
    }
  }
}

inline void mma_sync_aligned_m8n8k4_row_col_f32_f16_f16_f32(float& d0, float& d1, float& d2,
                                                            float& d3, float& d4, float& d5,
                                                            float& d6, float& d7, unsigned a0,
                                                            unsigned a1, unsigned b0, unsigned b1) {
  std::array<float, 8> own;
  const unsigned words[] = {a0, a1, b0, b1};
  for (int i = 0; i < 8; ++i) own[i] = half_of(words[i / 2], i % 2);
  const auto* all = of_warp(own);
  const int lane = threadIdx.x % 32;
  const auto holder = [&](int index) { return (lane & 12) + index % 4 + index / 4 * 16; };
  float* d[] = {&d0, &d1, &d2, &d3, &d4, &d5, &d6, &d7};
  for (int i = 0; i < 8; ++i) {
    const int row = (lane & 1) + (i & 2) + lane / 16 * 4, column = (i & 4) + (lane & 2) + (i & 1);
    for (int k = 0; k < 4; ++k) *d[i] += all[holder(row)][k] * all[holder(column)][4 + k];
  }
}

}  // namespace ptx
