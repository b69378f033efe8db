// Conversions and the activation, on the GPU.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp8.h>

#include "jobs.h"

namespace bridge {

// Two BF16 in a word, the first in the low half.
__device__ inline float2 widen_pair(uint32_t word) {
  return {__uint_as_float(word << 16), __uint_as_float(word & 0xffff0000)};
}
__device__ inline uint32_t round_pair(float first, float second) {
  uint32_t word;
  asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(word) : "f"(second), "f"(first));
  return word;
}

// By the hardware's exponential and reciprocal, whose errors are far below BF16's. It is exactly 1 for large values.
__device__ inline float sigmoid(float value) {
  float power, result;
  asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(power) : "f"(value * -1.4426950408889634f));
  asm("rcp.approx.ftz.f32 %0, %1;" : "=f"(result) : "f"(1.0f + power));
  return result;
}

__device__ inline uint32_t swiglu_pair(float2 gate, float2 sigmoids, float2 up) {
  return round_pair(gate.x * sigmoids.x * up.x, gate.y * sigmoids.y * up.y);
}

// E8M0: byte b is 2^(b - 127), and 255 is NaN.
__device__ inline float scale_of(uint32_t byte) {
  return __uint_as_float(byte << 23 | (byte == 0 || byte == 255) << 22);
}

// Two E4M3 codes times their scale, as BF16. That is exact unless it leaves BF16's normal range.
__device__ inline uint32_t scale_pair(uint16_t codes, float scale) {
  const float2 values = __half22float2(__nv_cvt_fp8x2_to_halfraw2(codes, __NV_E4M3));
  return round_pair(values.x * scale, values.y * scale);
}
__device__ inline uint4 scale_eight(uint2 codes, float scale) {
  return {scale_pair(codes.x, scale), scale_pair(codes.x >> 16, scale), scale_pair(codes.y, scale),
          scale_pair(codes.y >> 16, scale)};
}

}  // namespace bridge
