// The tile that a block multiplies, and how a block's shared memory is laid out.
#pragma once

#include "hopper.cuh"
#include "jobs.h"

namespace bridge {

constexpr int kTileRows = 128, kTileColumns = 256;
// One warpgroup loads. Each of the other two multiplies 64 rows.
constexpr int kTileThreads = 3 * 128, kMultiplyingWarps = 8, kWarpRows = 16;
// Operands arrive in square panels, each row of which is one 128-byte swizzle. A stage is two for A, then four for B.
constexpr int kPanel = 64, kPanelBytes = kPanel * kPanel * 2, kStageBytes = 6 * kPanelBytes, kStages = 4;
// Results leave through two strips for each warp, swizzled like panels.
constexpr int kStripBytes = kWarpRows * 128;
// The stages keep every reader within kStages tiles of the scheduler, so a slot of this ring is free when it comes
// round.
constexpr int kPostedTiles = 2 * kStages;

enum class Form {
  kRows,            // out = A @ B[expert]^T
  kRowsTransposed,  // out = A @ B[expert]
  kWeights,         // out[expert] = A^T @ B, over the expert's rows
};

// What one launch multiplies. B comes through its map, and so does A unless it has a gather.
struct Product {
  CUtensorMap a_map, b_map;
  Groups groups;
  Matrix a;
  int up_offset;  // of a gated product's up columns from its gate columns; else 0
  int column_tiles;
  int* tickets;  // zero at the launch
  int64_t* started;
};

struct alignas(16) Tile {
  int expert;  // -1 when none is left
  int row, rows, column;
  int first, depth;  // of the inner index
  int paired;        // whether the cluster's other block has the same columns, and so needs the same B
  int steps;
};

struct Shared {
  char stages[kStages][kStageBytes];
  char strips[kMultiplyingWarps][2 * kStripBytes];
  Tile tiles[kPostedTiles];
  uint64_t posted[kPostedTiles], full[kStages], empty[kStages];
};

__device__ inline Shared& shared() {
  extern __shared__ __align__(1024) char bytes[];
  return *reinterpret_cast<Shared*>(bytes);
}

// Where a row's 16-byte chunk lies in a panel or a strip.
__device__ inline uint32_t swizzled(uint32_t row, uint32_t chunk) { return row * 128 + (chunk ^ row % 8) * 16; }

// Goes round the stages.
struct Stage {
  uint32_t count = 0;

  __device__ uint32_t parity() const { return count / kStages % 2; }
  __device__ uint32_t panel(int number) const {
    return shared_address(shared().stages[count % kStages]) + number * kPanelBytes;
  }
  __device__ uint32_t full() const { return shared_address(shared().full + count % kStages); }
  __device__ uint32_t empty() const { return shared_address(shared().empty + count % kStages); }
};

// The 16 inner indices from 16 * slice on, for the tensor cores. They are a panel's columns, or its rows if
// kTransposed.
template <bool kTransposed>
__device__ inline uint64_t describe(uint32_t panel, int slice) {
  constexpr uint32_t kToNextPanel = kTransposed ? kPanelBytes : 16, kToNext8Rows = 8 * 128, kSwizzle128 = 1;
  const uint32_t start = ((panel & 0x3ffff) >> 4) + slice * (kTransposed ? 128 : 2);
  return uint64_t{kToNext8Rows >> 4 | kSwizzle128 << 30} << 32 | (start + (kToNextPanel >> 4 << 16));
}

}  // namespace bridge
