// The grouped GEMMs and the SwiGLU backward on Hopper. Every element of a result has one writer.
#pragma once

#include <cuda_bf16.h>

#include "route.cuh"
#include "tile.cuh"

namespace bridge {

__device__ inline float widen(Bits bits) { return __uint_as_float(uint32_t{bits} << 16); }
__device__ inline Bits round_to_bf16(float value) { return __bfloat16_as_ushort(__float2bfloat16_rn(value)); }
__device__ inline float sigmoid(float value) { return 1.0f / (1.0f + expf(-value)); }

__device__ inline int64_t clock_ns() {
  int64_t now;
  asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(now));
  return now;
}

struct Span {
  int first, last;
};

// Clamped, so that bad bounds cannot reach outside a tensor.
__device__ inline Span rows_of(const Groups& groups, int expert) {
  const int first = min(max(groups.starts[expert], 0), groups.rows);
  return {first, min(max(groups.ends[expert], first), groups.rows)};
}

struct Place {
  int expert, row, row_end, column_tile;  // expert is -1 for a spare block
};

// The host launches enough blocks for any counts, and each finds its tile here. Blocks that run together share an expert.
__device__ inline Place find_place(const Groups& groups, int column_tiles) {
  int before = 0;
  for (int base = 0; base < groups.experts; base += 32) {
    const int expert = base + threadIdx.x % 32;
    const Span span = expert < groups.experts ? rows_of(groups, expert) : Span{0, 0};
    const int row_tiles = (span.last - span.first + kTileRows - 1) / kTileRows;
    const int end = before + inclusive_sum(row_tiles * column_tiles);
    if (const unsigned past = __ballot_sync(kAllLanes, static_cast<int>(blockIdx.x) < end)) {
      const int lane = __ffs(past) - 1, tiles = __shfl_sync(kAllLanes, row_tiles, lane);
      const int tile = blockIdx.x - (__shfl_sync(kAllLanes, end, lane) - tiles * column_tiles);
      return {base + lane, __shfl_sync(kAllLanes, span.first, lane) + tile % tiles * kTileRows,
              __shfl_sync(kAllLanes, span.last, lane), tile / tiles};
    }
    before = __shfl_sync(kAllLanes, end, 31);
  }
  return {-1, 0, 0, 0};
}

// With kTransposed, job.weight is [inner, width]. A gated tile holds 128 gate columns, then their 128 up columns.
template <bool kAligned, bool kTransposed>
__global__ void __launch_bounds__(kTileThreads, 1) multiply_rows(const RowsJob job, int column_tiles) {
  if (job.started && (blockIdx.x | threadIdx.x) == 0) *job.started = clock_ns();
  const Place place = find_place(job.groups, column_tiles);
  if (place.expert < 0) return;
  constexpr int kHalf = kTileColumns / 2;
  const int depth = job.x.columns, width = kTransposed ? job.weight.columns : job.weight.rows;
  const int left = place.column_tile * (job.post ? kHalf : kTileColumns), left_end = job.post ? width / 2 : width;
  const int right = left + (job.post ? width / 2 : kHalf);
  Matrix weight = job.weight;
  weight.data += place.expert * job.expert_stride;
  weight.gather = nullptr;

  const float* const sums = multiply_tile<false, kTransposed>(depth, [&](char* stage, int k) {
#pragma unroll
    for (int p = 0; p < 2; ++p)
      load_panel<kAligned>(stage + p * kPanelBytes, job.x, place.row + p * kPanel, place.row_end, k, depth);
#pragma unroll
    for (int p = 0; p < 4; ++p) {
      const int column = (p < 2 ? left : right) + p % 2 * kPanel, end = p < 2 ? left_end : width;
      if constexpr (kTransposed) load_panel<kAligned>(stage + (2 + p) * kPanelBytes, weight, k, depth, column, end);
      else load_panel<kAligned>(stage + (2 + p) * kPanelBytes, weight, column, end, k, depth);
    }
  });

  const int j = threadIdx.x % kHalf, rows = min(kTileRows, place.row_end - place.row);
  if (left + j >= left_end) return;
#pragma unroll 4
  for (int r = threadIdx.x / kHalf; r < rows; r += 2) {
    const int64_t row = place.row + r;
    const Bits a = round_to_bf16(sums[r * kSumStride + j]), b = round_to_bf16(sums[r * kSumStride + kHalf + j]);
    job.out[row * width + left + j] = a;
    if (right + j < width) job.out[row * width + right + j] = b;
    if (job.post) job.post[row * left_end + left + j] = round_to_bf16(widen(a) * sigmoid(widen(a)) * widen(b));
  }
}

enum class Epilogue { kOverwriteBF16, kBeta, kTmaReduce };

// out[e] gets left[rows of e]^T @ right[rows of e].
struct WeightJob {
  Groups groups;
  Matrix left, right;
  void* out;
  int64_t expert_stride, row_stride, column_stride;
  Epilogue epilogue;
};

template <bool kAligned>
__global__ void __launch_bounds__(kTileThreads, 1) multiply_weight(const WeightJob job, int row_tiles, int column_tiles) {
  const int expert = blockIdx.x / (row_tiles * column_tiles);
  const int row = blockIdx.x / column_tiles % row_tiles * kTileRows, column = blockIdx.x % column_tiles * kTileColumns;
  const Span span = rows_of(job.groups, expert);
  if (span.first == span.last && job.epilogue != Epilogue::kOverwriteBF16) return;

  const float* const sums = multiply_tile<true, true>(span.last - span.first, [&](char* stage, int k) {
#pragma unroll
    for (int p = 0; p < 2; ++p)
      load_panel<kAligned>(stage + p * kPanelBytes, job.left, span.first + k, span.last, row + p * kPanel, job.left.columns);
#pragma unroll
    for (int p = 0; p < 4; ++p)
      load_panel<kAligned>(stage + (2 + p) * kPanelBytes, job.right, span.first + k, span.last, column + p * kPanel,
                           job.right.columns);
  });

  const int rows = min(kTileRows, job.left.columns - row), columns = min(kTileColumns, job.right.columns - column);
  const int64_t corner = expert * job.expert_stride + row * job.row_stride + column * job.column_stride;
  const int t = threadIdx.x;
  if (job.epilogue == Epilogue::kTmaReduce) {
    // The copy engine adds a row as it stores it. The SM never reads the accumulator.
    if (t >= rows) return;
    asm volatile(
        "cp.reduce.async.bulk.global.shared::cta.bulk_group.add.f32 [%0], [%1], %2;"
        "cp.async.bulk.commit_group; cp.async.bulk.wait_group 0;" ::"l"(static_cast<float*>(job.out) + corner + t * job.row_stride),
        "r"(shared_address(sums + t * kSumStride)), "r"(4 * columns)
        : "memory");
    return;
  }
  if (t >= columns) return;
  const int64_t top = corner + t * job.column_stride;
  float* const out = static_cast<float*>(job.out);
  if (job.epilogue == Epilogue::kBeta) {
    constexpr int kBatch = 32;  // loads in flight
    for (int base = 0; base < rows; base += kBatch) {
      float old[kBatch];
#pragma unroll
      for (int r = 0; r < kBatch; ++r) old[r] = base + r < rows ? out[top + (base + r) * job.row_stride] : 0.0f;
#pragma unroll
      for (int r = 0; r < kBatch; ++r)
        if (base + r < rows) out[top + (base + r) * job.row_stride] = old[r] + sums[(base + r) * kSumStride + t];
    }
  } else {
    for (int r = 0; r < rows; ++r)
      static_cast<Bits*>(job.out)[top + r * job.row_stride] = round_to_bf16(sums[r * kSumStride + t]);
  }
}

struct SwigluJob {
  const Bits *d_post, *pre, *post;  // by padded row; d_post is not yet weighted
  const float* scores;              // by route
  const int *reverse, *target;      // d_scores[target[route]], or d_scores[route] without a target
  Bits *d_pre, *weighted_post;
  float* d_scores;
  int intermediate;
};

constexpr int kSwigluWarps = 8;

// One block a route, so the order of a score gradient's sum depends on the width alone.
__global__ void __launch_bounds__(32 * kSwigluWarps) differentiate_swiglu(const SwigluJob job) {
  __shared__ float partials[kSwigluWarps];
  const int route = blockIdx.x, width = job.intermediate;
  const int64_t narrow_row = int64_t{job.reverse[route]} * width, wide_row = 2 * narrow_row;
  const float score = job.scores[route];
  float dot = 0.0f;
#pragma unroll 4
  for (int j = threadIdx.x; j < width; j += 32 * kSwigluWarps) {
    const float d = widen(__ldg(job.d_post + narrow_row + j)), post = widen(__ldg(job.post + narrow_row + j));
    const float gate = widen(__ldg(job.pre + wide_row + j)), up = widen(__ldg(job.pre + wide_row + width + j));
    const float s = sigmoid(gate), weighted = d * score;
    dot = fmaf(d, post, dot);
    job.d_pre[wide_row + j] = round_to_bf16(weighted * up * (s * (1.0f + gate * (1.0f - s))));
    job.d_pre[wide_row + width + j] = round_to_bf16(weighted * (gate * s));
    job.weighted_post[narrow_row + j] = round_to_bf16(post * score);
  }
  for (int step = 16; step > 0; step /= 2) dot += __shfl_xor_sync(kAllLanes, dot, step);
  if (threadIdx.x % 32 == 0) partials[threadIdx.x / 32] = dot;
  __syncthreads();
  if (threadIdx.x != 0) return;
  for (int warp = 1; warp < kSwigluWarps; ++warp) dot += partials[warp];
  job.d_scores[job.target ? job.target[route] : route] = dot;
}

}  // namespace bridge
