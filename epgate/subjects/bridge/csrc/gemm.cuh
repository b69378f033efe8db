// The grouped GEMM on Hopper: one persistent kernel, put together from a form and an epilogue.
//
// Each element is summed by one warp, 16 inner indices at a time from the first to the last, wherever its tile
// lies. That is why a row's result depends on that row and its expert's weights alone.
#pragma once

#include "epilogues.cuh"
#include "loaders.cuh"
#include "schedule.cuh"

namespace bridge {

// How many steps before a tile's end the next is drawn, and the epilogue is told to prepare.
constexpr int kStepsOfNotice = 4;

template <typename Loader>
__device__ inline void load_tiles(const Product& product, bool gives_notice) {
  Stage stage;
  for (uint32_t serial = 0;; ++serial) {
    const Tile tile = await_tile(serial);
    if (tile.expert < 0) return;
    Loader loader(product, tile);
#pragma unroll 1
    for (int step = 0; step < tile.steps; ++step, ++stage.count) {
      loader.fill(product, tile, stage, step * kPanel);
      __syncwarp();
      if (gives_notice && step == max(0, tile.steps - kStepsOfNotice)) give_notice();
    }
  }
}

// Either block may write to this stage of the other, so each warp tells both.
__device__ inline void release(Stage stage) {
  if (threadIdx.x % 32 < 2) arrive_remote(in_block(stage.empty(), threadIdx.x % 32));
}

template <Form kForm, typename Epilogue>
__device__ inline void multiply_tiles(const Epilogue& epilogue, int warp) {
  constexpr bool kTransposedA = kForm == Form::kWeights, kTransposedB = kForm != Form::kRows;
  Outbox<Epilogue> outbox(epilogue, warp);
  Stage stage;
  float sums[128] = {};
  for (uint32_t serial = 0;; ++serial) {
    const Tile tile = await_tile(serial);
    if (tile.expert < 0) break;
    const int steps = tile.steps;
    if (warp / 4 * kPanel >= tile.rows) {
      for (int step = 0; step < steps; ++step, ++stage.count) {
        await(stage.full(), stage.parity());
        __syncwarp();
        release(stage);
      }
      continue;
    }
    // The last tile's pieces are spread over this one's steps, and if there is room the warpgroups take turns.
    const int every = steps >= 4 * outbox.kLatePieces ? 4 : steps >= 2 * outbox.kLatePieces ? 2 : 1;
#pragma unroll 1
    for (int step = 0; step < steps; ++step, ++stage.count) {
      await(stage.full(), stage.parity());
      const bool sends = (step & (every - 1)) == warp / 4 * every / 2 && !outbox.empty();
      // Here, and not a step earlier: waiting on a barrier also waits for every load.
      const typename Epilogue::Inputs inputs = outbox.read(sends);
      open_products();
#pragma unroll
      for (int slice = 0; slice < kPanel / 16; ++slice)
        multiply_add<kTransposedA, kTransposedB>(sums, describe<kTransposedA>(stage.panel(warp / 4), slice),
                                                 describe<kTransposedB>(stage.panel(2), slice), step || slice);
      close_products();
      await_earlier_products();
      if (step) release({stage.count - 1});
      if (step == max(0, steps - kStepsOfNotice)) outbox.expect(tile);
      if (sends) outbox.send_piece(inputs);
    }
    await_products(sums);
    release({stage.count - 1});
    outbox.send_rest();
    outbox.take(tile, sums);
  }
  outbox.send_rest();
  outbox.await_strips();
}

template <Form kForm, typename Epilogue>
__global__ void __cluster_dims__(2) __launch_bounds__(kTileThreads, 1)
    multiply(const __grid_constant__ Product product, const __grid_constant__ Epilogue epilogue) {
  if (threadIdx.x == 0) {
    for (uint64_t& barrier : shared().posted) make_barrier(shared_address(&barrier), 1);
    for (uint64_t& barrier : shared().full)
      make_barrier(shared_address(&barrier), product.a.gather ? 1 + kGatherThreads : 1);
    for (uint64_t& barrier : shared().empty) make_barrier(shared_address(&barrier), 2 * kMultiplyingWarps);
    publish_barriers();
    prefetch_map(product.b_map);
  }
  sync_cluster();
  await_predecessor();
  if (product.started && (blockIdx.x | threadIdx.x) == 0) *product.started = clock_ns();

  // The three warpgroups start with 168 registers a thread.
  constexpr int kLoadingRegisters = Epilogue::kMayGather ? 88 : 40;
  const int warp = uniform(threadIdx.x / 32);
  if (warp < 4) {
    shrink_registers<kLoadingRegisters>();
    const bool first_block = cluster_rank() == 0;
    if (warp == 0) load_tiles<BoxLoader<kForm>>(product, first_block);
    else if (warp == 1 && first_block) schedule_tiles<kForm, Epilogue::kVisitsIdle>(product);
    else if (warp > 1 && Epilogue::kMayGather && product.a.gather) load_tiles<GatherLoader>(product, false);
  } else {
    grow_registers<(504 - kLoadingRegisters) / 2>();
    multiply_tiles<kForm>(epilogue, warp - 4);
  }
  // A block's barriers must outlive the other's last arrival.
  sync_cluster();
}

}  // namespace bridge
