// The small kernels round the GEMMs.
#pragma once

#include "numbers.cuh"

namespace bridge {

constexpr int kPassThreads = 256;

// One block a row: `rows` GEMM rows of each expert's matrix, as BF16 rows that lie `pitch` elements apart.
// kAligned promises whole, aligned chunks of eight elements.
template <bool kAligned>
__global__ void __launch_bounds__(kPassThreads)
    pack_rows(const Matrix m, int rows, int64_t expert_stride, Bits* out, int pitch) {
  const int row = blockIdx.x % rows, source = m.gather ? m.gather[row] : row;
  if (source < 0 || source >= m.rows) return;
  const int64_t start = blockIdx.x / rows * expert_stride + source * m.row_stride;
  const Bits* const values = static_cast<const Bits*>(m.data) + start;
  const uint8_t* const codes = static_cast<const uint8_t*>(m.data) + start;
  const auto scale = [&](int column) {
    return scale_of(__ldg(m.scales + int64_t{source} * m.scale_stride + column / kScaleChannels));
  };
  out += int64_t{blockIdx.x} * pitch;
  if constexpr (!kAligned) {
    for (int column = threadIdx.x; column < m.columns; column += kPassThreads)
      out[column] =
          m.scales ? scale_pair(codes[column * m.column_stride], scale(column)) : values[column * m.column_stride];
  } else if (m.scales) {
#pragma unroll 4
    for (int column = 8 * threadIdx.x; column < m.columns; column += 8 * kPassThreads)
      *reinterpret_cast<uint4*>(out + column) =
          scale_eight(__ldg(reinterpret_cast<const uint2*>(codes + column)), scale(column));
  } else {
#pragma unroll 4
    for (int column = 8 * threadIdx.x; column < m.columns; column += 8 * kPassThreads)
      *reinterpret_cast<uint4*>(out + column) = __ldg(reinterpret_cast<const uint4*>(values + column));
  }
}

// One thread a route: its score's gradient, from the parts that `SwigluBackward` left, in their order.
__global__ void __launch_bounds__(kPassThreads)
    add_dots(const float* dots, int parts, const int* reverse, const int* target, int routes, float* d_scores) {
  const int route = blockIdx.x * kPassThreads + threadIdx.x;
  if (route >= routes) return;
  const float* const mine = dots + int64_t{reverse[route]} * parts;
  float sum = 0.0f;
#pragma unroll 8
  for (int part = 0; part < parts; ++part) sum += mine[part];
  d_scores[target ? target[route] : route] = sum;
}

}  // namespace bridge
