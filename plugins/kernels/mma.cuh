// One product of a warp on tensor cores, from Orin on: 16 rows by 8 columns, along 32 bytes of K.
#pragma once

#include "memory.cuh"

namespace trt_deform {

TD_INLINE void mma(__half, float (&d)[4], const unsigned (&a)[4], unsigned b0, unsigned b1) {
#if TD_ARCH >= 80
  asm("mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, "
      "{%8, %9}, {%0, %1, %2, %3};"
      : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3])
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1));
#endif
}

TD_INLINE void mma(int8_t, int (&d)[4], const unsigned (&a)[4], unsigned b0, unsigned b1) {
#if TD_ARCH >= 80
  asm("mma.sync.aligned.m16n8k32.row.col.s32.s8.s8.s32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, "
      "{%8, %9}, {%0, %1, %2, %3};"
      : "+r"(d[0]), "+r"(d[1]), "+r"(d[2]), "+r"(d[3])
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1));
#endif
}

TD_INLINE void mma_tf32(float (&d)[4], const unsigned (&a)[4], unsigned b0, unsigned b1) {
#if TD_ARCH >= 80
  asm("mma.sync.aligned.m16n8k8.row.col.f32.tf32.tf32.f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, "
      "{%8, %9}, {%0, %1, %2, %3};"
      : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3])
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1));
#endif
}

// Xavier's: each 8 lanes multiply 8 rows by 8 columns along 4 of K. A lane sums two rows' quads.
TD_INLINE void mma_884(float (&d)[4], float (&e)[4], unsigned a0, unsigned a1, unsigned b0,
                       unsigned b1) {
#if TD_ARCH >= 70
  asm("mma.sync.aligned.m8n8k4.row.col.f32.f16.f16.f32 {%0, %1, %2, %3, %4, %5, %6, %7}, "
      "{%8, %9}, {%10, %11}, {%0, %1, %2, %3, %4, %5, %6, %7};"
      : "+f"(d[0]), "+f"(d[1]), "+f"(e[0]), "+f"(e[1]), "+f"(d[2]), "+f"(d[3]), "+f"(e[2]),
        "+f"(e[3])
      : "r"(a0), "r"(a1), "r"(b0), "r"(b1));
#endif
}

// The bits of a float that TF32 holds, and what is left of it.
TD_INLINE unsigned head(unsigned x) { return x & 0xffffe000u; }
TD_INLINE unsigned rest(unsigned x) {
  return __float_as_uint(__uint_as_float(x) - __uint_as_float(head(x)));
}

// FP32's accuracy from three TF32 products. Tensor cores round sums towards zero, which would
// build up along K, so the long sum is kept outside them.
TD_INLINE void mma(float, float (&d)[4], const unsigned (&a)[4], unsigned b0, unsigned b1) {
  const unsigned heads[] = {head(a[0]), head(a[1]), head(a[2]), head(a[3])};
  const unsigned rests[] = {rest(a[0]), rest(a[1]), rest(a[2]), rest(a[3])};
  float product[4] = {};
  mma_tf32(product, rests, head(b0), head(b1));
  mma_tf32(product, heads, rest(b0), rest(b1));
  mma_tf32(product, heads, head(b0), head(b1));
#pragma unroll
  for (int i = 0; i < 4; ++i) d[i] += product[i];
}

// A thread holds 2 columns of each fragment. This order makes those of 4 fragments adjacent
// channels, so that outputs are stored 16 bytes at a time with no trip through shared memory.
TD_INLINE int fragment_output(unsigned row) {
  return row / 32 * 32 + row % 8 / 2 * 8 + row % 32 / 8 * 2 + row % 2;
}

}  // namespace trt_deform
