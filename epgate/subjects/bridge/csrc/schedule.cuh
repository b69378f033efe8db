// Hands out the tiles. A cluster draws a ticket whenever it is nearly done, and a ticket is a tile for each of its two
// blocks. So neighbouring tiles run at about the same time and find their operands in the L2 cache, however uneven the
// experts are and whatever else holds some of the SMs. No result depends on who computes it.
#pragma once

#include "tile.cuh"

namespace bridge {

constexpr int kBandTiles = 16;  // row tiles that go through all the columns together

struct Span {
  int first, count;
};

// Clamped, so that bad bounds cannot reach outside a tensor.
__device__ inline Span rows_of(const Groups& groups, int expert) {
  const int first = min(max(__ldg(groups.starts + expert), 0), groups.rows);
  return {first, min(max(__ldg(groups.ends + expert), first), groups.rows) - first};
}

// Down one column of a band and up the next. Tiles 2i and 2i + 1 then share their columns, except that the odd tiles
// at the foot of two columns, which are often nearly empty, go together.
__device__ inline int2 place_of(unsigned number, unsigned row_tiles, unsigned column_tiles) {
  const unsigned top = number / (kBandTiles * column_tiles) * kBandTiles, height = min(kBandTiles, row_tiles - top);
  const unsigned inside = number - top * column_tiles, column = inside / height, down = inside - column * height;
  return make_int2(top + (column % 2 ? height - 1 - down : down), column);
}

// For one thread of the cluster. It posts the cluster's next two tiles, the `serial`th, one in each block, and says
// whether there were any. `expert` only moves on, and `before` counts the tickets of those that it has passed.
template <Form kForm, bool kVisitsIdle>
__device__ inline bool post_tiles(const Product& product, uint32_t serial, int& expert, int& before) {
  constexpr bool kByWeights = kForm == Form::kWeights;
  const int ticket = atomicAdd(product.tickets, 1);
  int height = 0, row_tiles = 0;
  Span span{};
#pragma unroll 1
  for (; expert < product.groups.experts; ++expert) {
    span = rows_of(product.groups, expert);
    height = !kByWeights ? span.count : span.count || kVisitsIdle ? product.a.columns : 0;
    row_tiles = (height + kTileRows - 1) / kTileRows;
    const int tickets = (row_tiles * product.column_tiles + 1) / 2;
    if (ticket < before + tickets) break;
    before += tickets;
  }

  const bool done = expert == product.groups.experts;
  const int number = 2 * (ticket - before);
  int2 places[2] = {};
  if (!done) {
    places[0] = place_of(number, row_tiles, product.column_tiles);
    // A last tile with no partner gets one with no rows.
    const bool alone = number + 1 == row_tiles * product.column_tiles;
    places[1] = alone ? make_int2(row_tiles, places[0].y) : place_of(number + 1, row_tiles, product.column_tiles);
  }
  const int depth = kByWeights ? span.count : product.a.columns, steps = max(1, (depth + kPanel - 1) / kPanel);
#pragma unroll
  for (int rank = 0; rank < 2; ++rank) {
    const int top = places[rank].x * kTileRows, rows = min(max(height - top, 0), kTileRows);
    const int column = places[rank].y * (product.up_offset ? kTileColumns / 2 : kTileColumns);
    const uint32_t slot = in_block(shared_address(shared().tiles + serial % kPostedTiles), rank);
    const uint32_t posted = in_block(shared_address(shared().posted + serial % kPostedTiles), rank);
    arrive_remote_expecting(posted, sizeof(Tile));
    store_remote(slot, {done ? -1 : expert, kByWeights ? top : span.first + top, rows, column}, posted);
    store_remote(slot + 16, {kByWeights ? span.first : 0, depth, places[0].y == places[1].y, steps}, posted);
  }
  return !done;
}

// The loading warp tells the scheduling warp to draw the next ticket.
__device__ inline void give_notice() { asm volatile("bar.arrive 1, 64;" ::: "memory"); }
__device__ inline void await_notice() { asm volatile("bar.sync 1, 64;" ::: "memory"); }

// For one warp of the cluster's first block.
template <Form kForm, bool kVisitsIdle>
__device__ inline void schedule_tiles(const Product& product) {
  int expert = 0, before = 0;
  for (uint32_t serial = 0;; ++serial) {
    bool more = false;
    if (threadIdx.x % 32 == 0) more = post_tiles<kForm, kVisitsIdle>(product, serial, expert, before);
    if (!uniform(more)) return;
    await_notice();
  }
}

__device__ inline Tile await_tile(uint32_t serial) {
  await(shared_address(shared().posted + serial % kPostedTiles), serial / kPostedTiles % 2);
  const Tile tile = shared().tiles[serial % kPostedTiles];
  return {uniform(tile.expert), uniform(tile.row),   uniform(tile.rows),   uniform(tile.column),
          uniform(tile.first),  uniform(tile.depth), uniform(tile.paired), uniform(tile.steps)};
}

}  // namespace bridge
