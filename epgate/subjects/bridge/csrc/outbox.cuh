// Takes a warp's finished sums out of the tensor cores' registers at once, and writes them out while the next tile
// runs.
//
// The warp's 16 x 256 sums are two parts as BF16, or four as FP32. One part waits in the warp's strips, and the later
// ones in spare registers. A part leaves in four pieces of four rows, in which a lane has 16 bytes of each strip.
#pragma once

#include "numbers.cuh"
#include "tile.cuh"

namespace bridge {

// Where a lane's share of a piece belongs. `column` is the tile's.
struct Spot {
  int expert, row, column, part;
  bool inside;
};

template <typename Epilogue>
class Outbox {
  static constexpr bool kWide = Epilogue::kWide;
  static constexpr int kPieces = kWide ? 16 : 8, kHeldParts = kWide ? 2 : 1;
  // There is no room for all of FP32, so its first part goes at once.
  static constexpr int kFirstPiece = kPieces - 4 * (kHeldParts + 1);
  static constexpr int kPiecesAhead = kFirstPiece + 3;  // that are on their way into the L2 cache

 public:
  static constexpr int kLatePieces = kPieces - kFirstPiece;
  using Inputs = typename Epilogue::Inputs;

  __device__ Outbox(const Epilogue& epilogue, int warp)
      : epilogue_(epilogue), warp_(warp), strips_(shared_address(shared().strips[warp])) {}

  __device__ bool empty() const { return piece_ == kPieces; }

  // Shortly before `take`, for what the epilogue reads first.
  __device__ void expect(const Tile& tile) {
    const int row = warp_ * kWarpRows + threadIdx.x % kWarpRows;
    next_factor_ = row < tile.rows ? epilogue_.factor(tile.row + row) : 0.0f;
#pragma unroll
    for (int piece = 0; piece < kPiecesAhead; ++piece) {
      const int mine = warp_ * kWarpRows + row_of(piece);
      epilogue_.hint({tile.expert, tile.row + mine, tile.column, piece / 4, mine < tile.rows});
    }
  }

  __device__ void take(const Tile& tile, const float (&sums)[128]) {
    expert_ = tile.expert, row_ = tile.row + warp_ * kWarpRows, rows_ = tile.rows - warp_ * kWarpRows,
    column_ = tile.column;
    factor_ = next_factor_;
    uint32_t words[32];
    if constexpr (kFirstPiece > 0) {
      Inputs inputs[4];
#pragma unroll
      for (int piece = 0; piece < 4; ++piece) inputs[piece] = epilogue_.read(spot(piece));
      convert(sums, 0, words);
      stage(words);
#pragma unroll
      for (int piece = 0; piece < 4; ++piece) write(piece, inputs[piece]);
    }
    convert(sums, kFirstPiece / 4, words);
    stage(words);
#pragma unroll
    for (int part = 0; part < kHeldParts; ++part) convert(sums, kFirstPiece / 4 + 1 + part, held_[part]);
    piece_ = kFirstPiece;
  }

  // What the next piece needs from memory.
  __device__ Inputs read(bool wanted) const {
    Spot next = spot(piece_);
    next.inside = next.inside && wanted;
    return epilogue_.read(next);
  }

  __device__ void send_piece(const Inputs& inputs) {
#pragma unroll
    for (int part = 0; part < kHeldParts; ++part)
      if (piece_ == kFirstPiece + 4 * (part + 1)) stage(held_[part]);
    if (piece_ + kPiecesAhead < kPieces) epilogue_.hint(spot(piece_ + kPiecesAhead));
    write(piece_++, inputs);
  }

  __device__ void send_rest() {
#pragma unroll 1
    while (!empty()) send_piece(read(true));
  }

  // Until the strips may change.
  __device__ void await_strips() const {
    if constexpr (Epilogue::kWholeStrips) await_boxes_read();
    __syncwarp();
  }

 private:
  __device__ static void convert(const float (&sums)[128], int part, uint32_t (&words)[32]) {
#pragma unroll
    for (int i = 0; i < 32; ++i) {
      // After a plain copy, ptxas takes these for the tensor cores' registers and waits for every product.
      if constexpr (kWide) words[i] = __float_as_uint(__fadd_rn(sums[32 * part + i], 0.0f));
      else words[i] = round_pair(sums[64 * part + 2 * i], sums[64 * part + 2 * i + 1]);
    }
  }

  __device__ void stage(const uint32_t (&words)[32]) const {
    const uint32_t lane = threadIdx.x % 32;
    const uint32_t first =
        strips_ + (kWide ? swizzled(lane / 4, lane % 4 / 2) + lane % 2 * 8 : swizzled(lane % 16, lane / 16));
    await_strips();
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      const uint32_t to = (first ^ i % 4 * 32) + i / 4 * kStripBytes;
      if constexpr (kWide) {
        store_shared(to, words[4 * i], words[4 * i + 1]);
        store_shared(to + 8 * 128, words[4 * i + 2], words[4 * i + 3]);
      } else {
        store_matrices(to, words + 4 * i);
      }
    }
    if constexpr (Epilogue::kWholeStrips) publish_shared();
    __syncwarp();
  }

  __device__ static int row_of(uint32_t piece) { return piece % 4 * 4 + threadIdx.x % 32 / 8; }

  __device__ Spot spot(uint32_t piece) const {
    return {expert_, row_ + row_of(piece), column_, static_cast<int>(piece / 4), row_of(piece) < rows_};
  }

  __device__ void write(uint32_t piece, const Inputs& inputs) const {
    if constexpr (Epilogue::kWholeStrips) {
      if (piece % 4 == 0 && threadIdx.x % 32 == 0 && rows_ > 0) epilogue_.write_strips(spot(piece), strips_);
    } else {
      const uint32_t from = strips_ + swizzled(row_of(piece), threadIdx.x % 8);
      const float factor = Epilogue::kHasFactors ? __shfl_sync(kAllLanes, factor_, row_of(piece)) : 0.0f;
      const uint4 chunks[2] = {load_shared(from), load_shared(from + kStripBytes)};
      epilogue_.write(spot(piece), chunks, inputs, factor);
    }
  }

  const Epilogue& epilogue_;
  const int warp_;
  const uint32_t strips_;
  int piece_ = kPieces, expert_ = 0, row_ = 0, rows_ = 0, column_ = 0;
  float factor_ = 0.0f, next_factor_ = 0.0f;
  uint32_t held_[kHeldParts][32] = {};
};

}  // namespace bridge
