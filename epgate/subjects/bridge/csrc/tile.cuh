// One 128 x 256 tile of a BF16 product on Hopper's tensor cores.
//
// The tile's shape and the order of its sum never change, and the sum is never split. That is why a row's result
// depends on that row and its expert's weights alone.
#pragma once

#include "jobs.h"

namespace bridge {

constexpr int kTileRows = 128, kTileColumns = 256, kTileThreads = 256;
// Operands arrive in square panels, each row of which is one 128-byte swizzle: two for A, then four for B.
constexpr int kPanel = 64, kPanelBytes = kPanel * kPanel * 2, kStageBytes = 6 * kPanelBytes, kStages = 4;
constexpr int kTileSharedBytes = kStages * kStageBytes + 1024;
// The finished FP32 tile takes the stages' place. Its rows are padded against bank conflicts.
constexpr int kSumStride = kTileColumns + 8;

__device__ inline uint32_t shared_address(const void* pointer) {
  return static_cast<uint32_t>(__cvta_generic_to_shared(pointer));
}

// Rows from `row` and columns from `column`, with zeros from `row_end` and `column_end` on: nothing there is read.
// kAligned promises rows of whole, aligned 16-byte chunks. Either way the panel gets the same bytes.
template <bool kAligned>
__device__ inline void load_panel(char* panel, const Matrix& m, int row, int row_end, int column, int column_end) {
  const int chunk = threadIdx.x % 8;
  column += 8 * chunk;
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    const int r = threadIdx.x / 8 + 32 * half;
    bool inside = row + r < row_end && column < column_end;
    const int source = inside && m.gather ? __ldg(m.gather + row + r) : row + r;
    inside = inside && static_cast<unsigned>(source) < static_cast<unsigned>(m.rows);
    char* const to = panel + r * 128 + (chunk ^ r % 8) * 16;
    if constexpr (kAligned) {
      const Bits* const from = inside ? m.data + source * m.row_stride + column : m.data;
      asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(shared_address(to)), "l"(from), "r"(inside ? 16 : 0));
    } else {
      uint32_t words[4] = {};
#pragma unroll
      for (int j = 0; j < 8; ++j)
        if (inside && column + j < column_end)
          words[j / 2] |= uint32_t{m.data[source * m.row_stride + (column + j) * m.column_stride]} << j % 2 * 16;
      *reinterpret_cast<uint4*>(to) = make_uint4(words[0], words[1], words[2], words[3]);
    }
  }
}

// The 16 inner indices from 16 * step on. A panel's columns are the inner index, or its rows if kTransposed.
template <bool kTransposed>
__device__ inline uint64_t describe(const char* panel, int step) {
  const uint64_t address = shared_address(panel) + step * (kTransposed ? 16 * 128 : 16 * 2);
  const uint64_t to_next_panel = kTransposed ? kPanelBytes : 16, to_next_8_rows = 8 * 128, swizzle_128 = 1;
  return (address & 0x3ffff) >> 4 | to_next_panel >> 4 << 16 | to_next_8_rows >> 4 << 32 | swizzle_128 << 62;
}

#define BRIDGE_4(i) "+f"(d[i]), "+f"(d[i + 1]), "+f"(d[i + 2]), "+f"(d[i + 3])
#define BRIDGE_16(i) BRIDGE_4(i), BRIDGE_4(i + 4), BRIDGE_4(i + 8), BRIDGE_4(i + 12)
#define BRIDGE_64(i) BRIDGE_16(i), BRIDGE_16(i + 16), BRIDGE_16(i + 32), BRIDGE_16(i + 48)

template <bool kTransposedA, bool kTransposedB>
__device__ inline void multiply_add(float (&d)[128], uint64_t a, uint64_t b) {
  asm volatile(
      "{.reg .pred keep; setp.eq.b32 keep, 0, 0; wgmma.mma_async.sync.aligned.m64n256k16.f32.bf16.bf16 {"
      "%0, %1, %2, %3, %4, %5, %6, %7, %8, %9, %10, %11, %12, %13, %14, %15, "
      "%16, %17, %18, %19, %20, %21, %22, %23, %24, %25, %26, %27, %28, %29, %30, %31, "
      "%32, %33, %34, %35, %36, %37, %38, %39, %40, %41, %42, %43, %44, %45, %46, %47, "
      "%48, %49, %50, %51, %52, %53, %54, %55, %56, %57, %58, %59, %60, %61, %62, %63, "
      "%64, %65, %66, %67, %68, %69, %70, %71, %72, %73, %74, %75, %76, %77, %78, %79, "
      "%80, %81, %82, %83, %84, %85, %86, %87, %88, %89, %90, %91, %92, %93, %94, %95, "
      "%96, %97, %98, %99, %100, %101, %102, %103, %104, %105, %106, %107, %108, %109, %110, %111, "
      "%112, %113, %114, %115, %116, %117, %118, %119, %120, %121, %122, %123, %124, %125, %126, %127"
      "}, %128, %129, keep, 1, 1, %130, %131;}"
      : BRIDGE_64(0), BRIDGE_64(64)
      : "l"(a), "l"(b), "n"(int{kTransposedA}), "n"(int{kTransposedB}));
}

// Sums over `depth` inner indices, and returns the FP32 tile in shared memory, ready for any thread or for TMA.
// `load(stage, k)` fills a stage's six panels for the inner indices from k on.
template <bool kTransposedA, bool kTransposedB, typename Load>
__device__ inline float* multiply_tile(int depth, Load load) {
  extern __shared__ char shared[];
  char* const stages = shared + (1024 - shared_address(shared) % 1024) % 1024;
  const int steps = (depth + kPanel - 1) / kPanel, warp = threadIdx.x / 32, lane = threadIdx.x % 32;
  const auto fetch = [&](int step) {
    if (step < steps) load(stages + step % kStages * kStageBytes, step * kPanel);
    asm volatile("cp.async.commit_group;" ::: "memory");
  };

  float d[128] = {};
#pragma unroll 1
  for (int step = 0; step < 2; ++step) fetch(step);
#pragma unroll 1
  for (int step = 0; step < steps; ++step) {
    asm volatile("cp.async.wait_group 1; fence.proxy.async.shared::cta;" ::: "memory");
    // Past this barrier this step's panels have landed, and nobody reads those of two steps ago.
    __syncthreads();
    const char* const stage = stages + step % kStages * kStageBytes;
    asm volatile("wgmma.fence.sync.aligned;" ::: "memory");
#pragma unroll
    for (int k = 0; k < kPanel / 16; ++k)
      multiply_add<kTransposedA, kTransposedB>(d, describe<kTransposedA>(stage + warp / 4 * kPanelBytes, k),
                                               describe<kTransposedB>(stage + 2 * kPanelBytes, k));
    asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory");
    fetch(step + 2);
    asm volatile("wgmma.wait_group.sync.aligned 1;" ::: "memory");
  }
  asm volatile("wgmma.wait_group.sync.aligned 0; cp.async.wait_all;" : BRIDGE_64(0), BRIDGE_64(64)::"memory");
  __syncthreads();

  float* const sums = reinterpret_cast<float*>(stages);
  float* const mine = sums + (16 * warp + lane / 4) * kSumStride + 2 * (lane % 4);
#pragma unroll
  for (int j = 0; j < kTileColumns / 8; ++j) {
    *reinterpret_cast<float2*>(mine + 8 * j) = make_float2(d[4 * j], d[4 * j + 1]);
    *reinterpret_cast<float2*>(mine + 8 * j + 8 * kSumStride) = make_float2(d[4 * j + 2], d[4 * j + 3]);
  }
  asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
  __syncthreads();
  return sums;
}

}  // namespace bridge
