// What the entry points hand to the CPU and CUDA code: plain pointers and sizes, built anew on every call.
// N received rows, K slots, L local experts, TK routes, P routes with padding.
#pragma once

#include <cstdint>

namespace bridge {

using Bits = uint16_t;  // one BF16

constexpr int kScaleChannels = 32, kScaleTileRows = 128, kScaleTileWords = 128;
constexpr uint32_t kUnusedScales = 0x01010101;
constexpr int kScratchRows = 128;  // of L + 1 counters each

struct RouteJob {
  const void* ids;  // [N,K]
  bool wide_ids;    // int64, not int32
  const float* scores;
  const uint32_t* scale_words;  // [N,words], or null
  int rows, slots, experts, routes, padded, block, words;

  int64_t* slot_to_row;
  int *offsets, *ends, *gather, *scatter, *reverse, *token_offsets, *source;
  float* padded_scores;
  uint32_t* scale_tiles;
  int* scratch;
  int* tickets;  // cleared, for the GEMM that follows
};

// Row r is data[gather[r]], or data[r] if there is no gather. It is BF16, or E4M3 if there are scales.
struct Matrix {
  const void* data;
  int64_t row_stride, column_stride;
  const int* gather;
  int rows, columns;                // of `data`
  const uint8_t* scales = nullptr;  // E8M0, one for each kScaleChannels columns of a row of `data`
  int scale_stride = 0;
};

// Expert e owns rows starts[e] up to ends[e], of `rows` in all.
struct Groups {
  const int *starts, *ends;
  int experts, rows;
};

// out[r] = weights[expert of r] @ x[r]. With `post`, also post[r] = silu(first half of out[r]) * second half.
struct RowsJob {
  Groups groups;
  Matrix x, weight;  // `weight` is expert 0's
  int64_t expert_stride;
  Bits *out = nullptr, *post = nullptr;
  int64_t* started = nullptr;  // if given, takes the device's clock as the GEMM starts
  int* tickets = nullptr;
};

}  // namespace bridge
