// The metadata kernels: a stable counting sort of the slots by expert. Atomics only count, so no result depends on timing.
#pragma once

#include <cassert>

#include "hopper.cuh"
#include "jobs.h"

namespace bridge {

constexpr int kRouteWarps = 16, kRouteThreads = 32 * kRouteWarps;
constexpr int kMostExperts = 512;  // (kRouteWarps + 3) rows of counters must fit in 48 KB

__device__ inline int inclusive_sum(int value) {
  for (int step = 1; step < 32; step *= 2) {
    const int below = __shfl_up_sync(kAllLanes, value, step);
    if (threadIdx.x % 32 >= step) value += below;
  }
  return value;
}

// -1 past the last slot, too.
__device__ inline int id_at(const RouteJob& job, int slot) {
  if (slot >= job.rows * job.slots) return -1;
  const int64_t id = job.wide_ids ? static_cast<const int64_t*>(job.ids)[slot] : static_cast<const int*>(job.ids)[slot];
  const bool local = id >= -1 && id < job.experts;
  assert(local && "an expert id is neither -1 nor a local expert");
  return local ? static_cast<int>(id) : -1;
}

// A warp owns `span` consecutive slots. It adds them to counters[expert], and their number to counters[L].
__device__ inline void count_span(const RouteJob& job, int span, int* counters) {
  const int first = (blockIdx.x * kRouteWarps + threadIdx.x / 32) * span + threadIdx.x % 32;
  int active = 0;
#pragma unroll 4
  for (int step = 0; step < span; step += 32) {
    const int id = id_at(job, first + step);
    if (id >= 0) atomicAdd(counters + id, 1), ++active;
  }
  active = __reduce_add_sync(kAllLanes, active);
  if (threadIdx.x % 32 == 0) atomicAdd(counters + job.experts, active);
}

__global__ void __launch_bounds__(kRouteThreads) count_routes(const RouteJob job, int span) {
  extern __shared__ int counters[];
  const int width = job.experts + 1;
  admit_successor();
  if ((blockIdx.x | threadIdx.x) == 0) *job.tickets = 0;
  for (int i = threadIdx.x; i < width; i += kRouteThreads) counters[i] = 0;
  __syncthreads();
  count_span(job, span, counters);
  __syncthreads();
  for (int i = threadIdx.x; i < width; i += kRouteThreads) job.scratch[blockIdx.x * width + i] = counters[i];
}

__global__ void __launch_bounds__(kRouteThreads) place_routes(const RouteJob job, int span) {
  extern __shared__ int counters[];
  const int width = job.experts + 1, warp = threadIdx.x / 32, lane = threadIdx.x % 32;
  int* const cursors = counters + warp * width;  // first this warp's counts, then where its next route goes
  int* const totals = counters + kRouteWarps * width;
  int* const earlier = totals + width;  // in the blocks before this one
  int* const starts = earlier + width;
  for (int i = threadIdx.x; i < (kRouteWarps + 2) * width; i += kRouteThreads) counters[i] = 0;
  __syncthreads();

  admit_successor();
  count_span(job, span, cursors);
  await_predecessor();
  for (int i = lane; i < width; i += 32) {
    int all = 0, before = 0;
#pragma unroll 8
    for (int block = warp; block < gridDim.x; block += kRouteWarps) {
      const int count = job.scratch[block * width + i];
      all += count;
      before += block < blockIdx.x ? count : 0;
    }
    atomicAdd(totals + i, all);
    atomicAdd(earlier + i, before);
  }
  __syncthreads();

  if (warp == 0) {
    int padded = 0;
    for (int base = 0; base < job.experts; base += 32) {
      const int expert = base + lane;
      const int size = expert < job.experts ? (totals[expert] + job.block - 1) / job.block * job.block : 0;
      const int end = padded + inclusive_sum(size);
      if (expert < job.experts) starts[expert] = end - size;
      padded = __shfl_sync(kAllLanes, end, 31);
    }
    if (lane == 0) starts[job.experts] = padded;
  }
  __syncthreads();
  // The host sized every result from its counts.
  if (totals[job.experts] != job.routes || starts[job.experts] != job.padded) {
    assert((blockIdx.x | threadIdx.x) != 0 && "counts do not match the ids");
    return;
  }

  for (int i = threadIdx.x; i < width; i += kRouteThreads) {
    int next = earlier[i] + (i < job.experts ? starts[i] : 0);
    for (int other = 0; other < kRouteWarps; ++other) {
      const int count = counters[other * width + i];
      counters[other * width + i] = next;
      next += count;
    }
    if (blockIdx.x == 0) {
      job.offsets[i] = starts[i];
      if (i < job.experts) job.ends[i] = starts[i] + totals[i];
      else job.token_offsets[job.rows] = job.routes;
    }
  }
  __syncthreads();

  const unsigned lower_lanes = (1u << lane) - 1;
  const int first = (blockIdx.x * kRouteWarps + warp) * span + lane;
  int routes_before = cursors[job.experts];
  for (int step = 0; step < span; step += 32) {
    const int slot = first + step, id = id_at(job, slot), token = slot / job.slots;
    const unsigned active = __ballot_sync(kAllLanes, id >= 0), peers = __match_any_sync(kAllLanes, id);
    const int route = routes_before + __popc(active & lower_lanes);
    const int row = id < 0 ? -1 : cursors[id] + __popc(peers & lower_lanes);
    routes_before += __popc(active);
    __syncwarp();
    if (id >= 0 && peers >> lane == 1) cursors[id] = row + 1;
    __syncwarp();
    if (token >= job.rows) continue;
    job.slot_to_row[slot] = row;
    if (slot == token * job.slots) job.token_offsets[token] = route;
    if (id < 0) continue;
    job.gather[row] = token;
    job.scatter[row] = route;
    job.reverse[route] = row;
    job.source[route] = slot;
    job.padded_scores[route] = job.scores[slot];
  }

  for (int expert = blockIdx.x; expert < job.experts; expert += gridDim.x)
    for (int row = starts[expert] + totals[expert] + threadIdx.x; row < starts[expert + 1]; row += kRouteThreads) {
      job.gather[row] = 0;
      job.scatter[row] = job.routes;
    }
  for (int i = job.routes + blockIdx.x * kRouteThreads + threadIdx.x; i < job.padded; i += gridDim.x * kRouteThreads)
    job.padded_scores[i] = 0.0f;
}

// A block is 8 words by 32 rows, so that it reads whole sectors. A thread stores rows r, r + 32, r + 64 and r + 96.
__global__ void __launch_bounds__(256) tile_scales(const RouteJob job) {
  const int word = blockIdx.y * 8 + threadIdx.x % 8, r = threadIdx.x / 8;
  if (word >= job.words) return;
  uint32_t words[4];
#pragma unroll
  for (int quarter = 0; quarter < 4; ++quarter) {
    const int row = blockIdx.x * kScaleTileRows + 32 * quarter + r;
    words[quarter] = row < job.padded ? job.scale_words[int64_t{job.gather[row]} * job.words + word] : kUnusedScales;
  }
  uint32_t* const tile = job.scale_tiles + (int64_t{blockIdx.x} * job.words + word) * kScaleTileWords;
  reinterpret_cast<uint4*>(tile)[r] = make_uint4(words[0], words[1], words[2], words[3]);
}

}  // namespace bridge
