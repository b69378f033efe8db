// What becomes of a tile's sums. Every element of a result has one writer.
#pragma once

#include "outbox.cuh"

namespace bridge {

// A lane's 16 bytes of a row of `width` elements. kAligned promises whole, aligned chunks with a stride of 1.
template <bool kAligned, typename T>
__device__ inline uint4 read_chunk(const T* row, int column, int width, int64_t stride = 1) {
  if (column >= width) return {};
  if constexpr (kAligned) return __ldcs(reinterpret_cast<const uint4*>(row + column));
  constexpr int kInWord = 4 / sizeof(T);
  uint32_t words[4] = {};
#pragma unroll
  for (int j = 0; j < 4 * kInWord; ++j)
    if (column + j < width) words[j / kInWord] |= uint32_t{row[(column + j) * stride]} << j % kInWord * 16;
  return {words[0], words[1], words[2], words[3]};
}

template <bool kAligned, typename T>
__device__ inline void write_chunk(T* row, int column, int width, uint4 chunk, int64_t stride = 1) {
  if (column >= width) return;
  if constexpr (kAligned) return __stcs(reinterpret_cast<uint4*>(row + column), chunk);
  constexpr int kInWord = 4 / sizeof(T);
  const uint32_t words[4] = {chunk.x, chunk.y, chunk.z, chunk.w};
#pragma unroll
  for (int j = 0; j < 4 * kInWord; ++j)
    if (column + j < width) row[(column + j) * stride] = static_cast<T>(words[j / kInWord] >> j % kInWord * 16);
}

__device__ inline uint32_t& word_of(uint4& chunk, int i) {
  return i == 0 ? chunk.x : i == 1 ? chunk.y : i == 2 ? chunk.z : chunk.w;
}

// The first column of a lane's chunk, in a tile whose strips lie side by side.
template <typename T>
__device__ inline int column_of(const Spot& spot, int strip) {
  return spot.column + ((2 * spot.part + strip) * 8 + threadIdx.x % 8) * (16 / static_cast<int>(sizeof(T)));
}

// What an epilogue is, unless it says otherwise.
struct Defaults {
  static constexpr bool kWide = false;         // it takes FP32 sums, not their BF16 roundings
  static constexpr bool kWholeStrips = false;  // it has `write_strips` in place of `write`
  static constexpr bool kHasFactors = false;   // `write` needs its row's `factor`
  static constexpr bool kVisitsIdle = true;    // an expert with no rows still has weight tiles
  static constexpr bool kMayGather = false;    // it leaves the registers that gathering A needs
  struct Inputs {};

  __device__ float factor(int) const { return 0.0f; }
  __device__ void hint(const Spot&) const {}  // that `read` will follow
  __device__ Inputs read(const Spot&) const { return {}; }
};

struct Output {
  void* data;
  int64_t expert_stride, row_stride, column_stride;
  int width;

  template <typename T>
  __device__ T* row(const Spot& spot) const {
    return static_cast<T*>(data) + spot.expert * expert_stride + spot.row * row_stride;
  }
};

template <bool kAligned>
struct Store : Defaults {
  Output out;

  __device__ void write(const Spot& spot, const uint4 (&chunks)[2], Inputs, float) const {
    if (!spot.inside) return;
#pragma unroll
    for (int strip = 0; strip < 2; ++strip)
      write_chunk<kAligned>(out.row<Bits>(spot), column_of<Bits>(spot, strip), out.width, chunks[strip],
                            out.column_stride);
  }
};

// One strip is gate columns, and the other their up columns.
template <bool kAligned>
struct Swiglu : Defaults {
  static constexpr bool kMayGather = kAligned;
  Bits *pre, *post;
  int width;  // of `post`

  __device__ void write(const Spot& spot, const uint4 (&chunks)[2], Inputs, float) const {
    if (!spot.inside) return;
    const int column = spot.column + spot.part * kPanel + threadIdx.x % 8 * 8;
    const int64_t start = int64_t{spot.row} * width;
    uint4 gates = chunks[0], ups = chunks[1], activations;
    write_chunk<kAligned>(pre + 2 * start, column, width, gates);
    write_chunk<kAligned>(pre + 2 * start + width, column, width, ups);
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const float2 gate = widen_pair(word_of(gates, i));
      word_of(activations, i) = swiglu_pair(gate, {sigmoid(gate.x), sigmoid(gate.y)}, widen_pair(word_of(ups, i)));
    }
    write_chunk<kAligned>(post + start, column, width, activations);
  }
};

constexpr int kDotColumns = kTileColumns / 2;

// The sums are the unweighted gradient of `post`, which is computed again from `pre` and never read.
struct SwigluGradients {
  const Bits* pre;
  const float* scores;  // by route
  const int* scatter;
  Bits *d_pre, *weighted_post;
  float* dots;  // [P, parts]: each 128 columns' share of a score's gradient
  int width, parts;
};

template <bool kAligned>
struct SwigluBackward : Defaults, SwigluGradients {
  static constexpr bool kHasFactors = true;
  struct Inputs {
    uint4 gates[2], ups[2];
  };

  __device__ float factor(int row) const { return scores[scatter[row]]; }

  __device__ void hint(const Spot& spot) const {
#pragma unroll
    for (int strip = 0; strip < 2; ++strip) {
      const int column = column_of<Bits>(spot, strip);
      const Bits* const gate = pre + 2 * int64_t{spot.row} * width + column;
      if (spot.inside && column < width) prefetch(gate), prefetch(gate + width);
    }
  }

  __device__ Inputs read(const Spot& spot) const {
    Inputs inputs = {};
    if (!spot.inside) return inputs;
    const Bits* const row = pre + 2 * int64_t{spot.row} * width;
#pragma unroll
    for (int strip = 0; strip < 2; ++strip) {
      inputs.gates[strip] = read_chunk<kAligned>(row, column_of<Bits>(spot, strip), width);
      inputs.ups[strip] = read_chunk<kAligned>(row + width, column_of<Bits>(spot, strip), width);
    }
    return inputs;
  }

  __device__ static float gate_slope(float gate, float s) { return s * fmaf(gate, 1.0f - s, 1.0f); }

  __device__ void write(const Spot& spot, const uint4 (&chunks)[2], Inputs inputs, float score) const {
    const int64_t start = int64_t{spot.row} * width;
    float dot = 0.0f;
#pragma unroll
    for (int strip = 0; strip < 2; ++strip) {
      uint4 gradients = chunks[strip], d_gates, d_ups, weighted;
      const int column = column_of<Bits>(spot, strip);
      if (!spot.inside || column >= width) continue;
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const float2 gate = widen_pair(word_of(inputs.gates[strip], i)), up = widen_pair(word_of(inputs.ups[strip], i));
        const float2 s = {sigmoid(gate.x), sigmoid(gate.y)}, post = widen_pair(swiglu_pair(gate, s, up));
        const float2 d = widen_pair(word_of(gradients, i)), scaled = {d.x * score, d.y * score};
        if (kAligned || column + 2 * i < width) dot = fmaf(d.x, post.x, dot);
        if (kAligned || column + 2 * i + 1 < width) dot = fmaf(d.y, post.y, dot);
        word_of(d_gates, i) =
            round_pair(scaled.x * up.x * gate_slope(gate.x, s.x), scaled.y * up.y * gate_slope(gate.y, s.y));
        word_of(d_ups, i) = round_pair(scaled.x * (gate.x * s.x), scaled.y * (gate.y * s.y));
        word_of(weighted, i) = round_pair(post.x * score, post.y * score);
      }
      write_chunk<kAligned>(d_pre + 2 * start, column, width, d_gates);
      write_chunk<kAligned>(d_pre + 2 * start + width, column, width, d_ups);
      write_chunk<kAligned>(weighted_post + start, column, width, weighted);
    }
#pragma unroll
    for (int step = 1; step < 8; step *= 2) dot += __shfl_xor_sync(kAllLanes, dot, step);
    const int part = spot.column / kDotColumns + spot.part;
    if (spot.inside && part < parts && threadIdx.x % 8 == 0) dots[int64_t{spot.row} * parts + part] = dot;
  }
};

// Reads an FP32 accumulator and stores the sum.
template <bool kAligned>
struct Beta : Defaults {
  static constexpr bool kWide = true, kVisitsIdle = false;
  struct Inputs {
    uint4 old[2];
  };
  Output out;

  __device__ void hint(const Spot& spot) const {
#pragma unroll
    for (int strip = 0; strip < 2; ++strip) {
      const int column = column_of<float>(spot, strip);
      if (spot.inside && column < out.width)
        prefetch(out.row<float>(spot) + column * (kAligned ? 1 : out.column_stride));
    }
  }

  __device__ Inputs read(const Spot& spot) const {
    Inputs inputs = {};
    if (!spot.inside) return inputs;
#pragma unroll
    for (int strip = 0; strip < 2; ++strip)
      inputs.old[strip] =
          read_chunk<kAligned>(out.row<uint32_t>(spot), column_of<float>(spot, strip), out.width, out.column_stride);
    return inputs;
  }

  __device__ void write(const Spot& spot, const uint4 (&chunks)[2], Inputs inputs, float) const {
    if (!spot.inside) return;
#pragma unroll
    for (int strip = 0; strip < 2; ++strip) {
      uint4 sums = chunks[strip];
#pragma unroll
      for (int i = 0; i < 4; ++i)
        word_of(sums, i) =
            __float_as_uint(__uint_as_float(word_of(inputs.old[strip], i)) + __uint_as_float(word_of(sums, i)));
      write_chunk<kAligned>(out.row<uint32_t>(spot), column_of<float>(spot, strip), out.width, sums, out.column_stride);
    }
  }
};

// The copy engine adds a strip as it stores it. The SM never reads the accumulator.
struct AddOnStore : Defaults {
  static constexpr bool kWide = true, kWholeStrips = true, kVisitsIdle = false;
  CUtensorMap map;

  __device__ void write_strips(const Spot& spot, uint32_t strips) const {
#pragma unroll
    for (int strip = 0; strip < 2; ++strip)
      add_box(map, {column_of<float>(spot, strip), spot.row, spot.expert}, strips + strip * kStripBytes);
  }
};

}  // namespace bridge
