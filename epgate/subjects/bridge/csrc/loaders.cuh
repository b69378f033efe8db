// What fills a stage. It gets zeros outside the tile's rows and past the inner index: another expert's rows, and
// padding, are never read. A loader is made for each tile, and `fill` is called for each step. It waits until the
// stage is free.
#pragma once

#include "tile.cuh"

namespace bridge {

__device__ inline void await_free(Stage stage) { await(stage.empty(), stage.parity() ^ 1); }

constexpr int kFar = 1 << 30;

// In a map from `describe_rows`: a panel of `count` rows, then zeros.
__device__ inline int4 rows_box(int column, int first, int count) {
  count = min(max(count, 0), kPanel);
  return {column, kFar - count, first + count, kFar};
}

// One warp, which drives the copy engine. Paired blocks fetch half of B each, for both.
template <Form kForm>
struct BoxLoader {
  __device__ BoxLoader(const Product&, const Tile&) {}

  __device__ static int4 a_box(const Tile& tile, int panel, int k) {
    const int top = tile.row + panel * kPanel;
    if constexpr (kForm == Form::kWeights) return rows_box(top, tile.first + k, tile.depth - k);
    else return rows_box(k, top, tile.rows - panel * kPanel);
  }

  __device__ static int4 b_box(const Product& product, const Tile& tile, uint32_t panel, int k) {
    // A gated tile is 64 gate columns and their 64 up columns, twice.
    const int column =
        tile.column + (product.up_offset ? panel / 2 * kPanel + panel % 2 * product.up_offset : panel * kPanel);
    if constexpr (kForm == Form::kWeights) return rows_box(column, tile.first + k, tile.depth - k);
    else return kForm == Form::kRows ? int4{k, column, tile.expert, 0} : int4{column, k, tile.expert, 0};
  }

  __device__ void fill(const Product& product, const Tile& tile, Stage stage, int k) const {
    await_free(stage);
    if (!elected()) return;
    const int a_panels = product.a.gather ? 0 : (tile.rows + kPanel - 1) / kPanel;
    arrive_expecting(stage.full(), (4 + a_panels) * kPanelBytes);
    if (tile.paired) {
#pragma unroll
      for (uint32_t half = 0; half < 2; ++half) {
        const uint32_t panel = 2 * cluster_rank() + half;
        copy_box_to_both(stage.panel(2 + panel), product.b_map, b_box(product, tile, panel, k), stage.full());
      }
    } else {
#pragma unroll
      for (int panel = 0; panel < 4; ++panel)
        copy_box(stage.panel(2 + panel), product.b_map, b_box(product, tile, panel, k), stage.full());
    }
#pragma unroll
    for (int panel = 0; panel < 2; ++panel)
      if (panel < a_panels) copy_box(stage.panel(panel), product.a_map, a_box(tile, panel, k), stage.full());
  }
};

constexpr int kGatherThreads = 64;

// Two warps, which bring gathered rows of A in 16-byte chunks, because the copy engine cannot gather.
class GatherLoader {
  static constexpr int kRowsAPass = kGatherThreads / 8, kPasses = kTileRows / kRowsAPass;

 public:
  __device__ GatherLoader(const Product& product, const Tile& tile) {
    const Matrix& a = product.a;
#pragma unroll
    for (int pass = 0; pass < kPasses; ++pass) {
      const int row = first_row() + pass * kRowsAPass;
      sources_[pass] = row < tile.rows ? min(unsigned(__ldg(a.gather + tile.row + row)), a.rows - 1u) : 0;
    }
  }

  __device__ void fill(const Product& product, const Tile& tile, Stage stage, int k) const {
    const uint32_t to = stage.panel(0) + swizzled(first_row(), threadIdx.x % 8);
    const int column = k + threadIdx.x % 8 * 8, rows = column < product.a.columns ? tile.rows - first_row() : 0;
    // Every address is ready before the wait, in registers of its own. Reusing one would wait for the copy before.
    const void* from[kPasses];
#pragma unroll
    for (int pass = 0; pass < kPasses; ++pass)
      asm volatile("mad.wide.u32 %0, %1, %2, %3;"
                   : "=l"(from[pass])
                   : "r"(sources_[pass]), "r"(2 * uint32_t(product.a.row_stride)),
                     "l"(static_cast<const Bits*>(product.a.data) + column));
    await_free(stage);
#pragma unroll
    for (int pass = 0; pass < kPasses; ++pass) {
      if (pass == kPasses / 2 && tile.rows <= kPanel) break;
      copy_chunk(to + pass * kRowsAPass * 128, from[pass], pass * kRowsAPass < rows);
    }
    arrive_after_chunks(stage.full());
  }

 private:
  __device__ static int first_row() { return threadIdx.x % kGatherThreads / 8; }

  uint32_t sources_[kPasses];
};

}  // namespace bridge
