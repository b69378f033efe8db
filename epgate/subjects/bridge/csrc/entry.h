// The entry points that the CPU and CUDA libraries share. Nothing outlives a call: no pointer, shape or stream.
#pragma once

#include "ffi.h"
#include "jobs.h"

namespace bridge {

// Each library defines these. `vet` declines what `run` cannot take, before anything is allocated or written.
void vet(const RouteJob& job, DLDevice device);
void run(const RouteJob& job, DLDevice device);
void run(const RowsJob& job, DLDevice device);

// Leaves room to round an index up to a tile without overflow.
inline int narrow(int64_t size) {
  require(size >= 0 && size < INT32_MAX - (1 << 20), "a size does not fit the bridge's 32-bit indices");
  return static_cast<int>(size);
}

inline Matrix matrix(View view, const int* gather, int first_axis = 0) {
  const int r = first_axis, c = first_axis + 1;
  return {view.data<Bits>(), view.stride(r), view.stride(c), gather, narrow(view.size(r)), narrow(view.size(c))};
}

inline const int* gather_of(View gather, View rows, int64_t count) {
  require(rows.is(kBF16, {gather ? kAnySize : count, kAnySize}), "rows must be a BF16 matrix with a row for each route");
  require(!gather || gather.dense(kI32, {count}), "gather must be contiguous int32 with an entry for each route");
  return gather.data<int>();
}

inline Groups groups_of(View starts, View ends, int64_t rows) {
  require(ends.dense(kI32, {kAnySize}) && starts.dense(kI32, {ends.size(0)}), "bounds must be contiguous int32 [L]");
  return {starts.data<int>(), ends.data<int>(), narrow(ends.size(0)), narrow(rows)};
}

// Lays the results out one after another. `carve` in metadata.py reads them back in the same order.
class Carver {
 public:
  explicit Carver(char* base) : base_(reinterpret_cast<uintptr_t>(base)) {}
  template <typename T>
  T* take(int64_t count) {
    const uintptr_t at = base_ + bytes_;
    bytes_ += (count * static_cast<int64_t>(sizeof(T)) + 255) / 256 * 256;
    return reinterpret_cast<T*>(at);
  }
  int64_t bytes() const { return bytes_; }

 private:
  uintptr_t base_;
  int64_t bytes_ = 0;
};

inline int64_t carve(char* base, RouteJob& job, RowsJob& gemm, int64_t intermediate, bool fp8) {
  Carver carver(base);
  const int64_t padded = job.padded, tiles = (padded + kScaleTileRows - 1) / kScaleTileRows;
  job.slot_to_row = carver.take<int64_t>(int64_t{job.rows} * job.slots);
  job.offsets = carver.take<int>(job.experts + 1);
  job.ends = carver.take<int>(job.experts);
  job.gather = carver.take<int>(padded);
  job.scatter = carver.take<int>(padded);
  job.reverse = carver.take<int>(job.routes);
  job.token_offsets = carver.take<int>(job.rows + 1);
  job.source = carver.take<int>(job.routes);
  job.padded_scores = carver.take<float>(padded);
  job.scale_tiles = carver.take<uint32_t>(tiles * job.words * kScaleTileWords);
  if (fp8) {
    for (int64_t width : {2 * intermediate, intermediate, 2 * intermediate / kScaleChannels, intermediate / kScaleChannels})
      carver.take<uint8_t>(padded * width);
  } else {
    gemm.out = carver.take<Bits>(padded * 2 * intermediate);
    gemm.post = carver.take<Bits>(padded * intermediate);
  }
  job.scratch = carver.take<int>(int64_t{kScratchRows} * (job.experts + 1));
  return carver.bytes();
}

// (ids, scores, scales?, L, TK, P, block, I, fp8, H, x?, weight?, started?) -> all the results in one allocation.
// Given x and the weight, it starts the gated GEMM too, so that no Python runs between the two.
inline void route(Arguments& arguments, TVMFFIAny* result) {
  const View ids = arguments.tensor(), scores = arguments.tensor(), scales = arguments.optional();
  RouteJob job{};
  job.experts = narrow(arguments.integer());
  job.routes = narrow(arguments.integer());
  job.padded = narrow(arguments.integer());
  job.block = narrow(arguments.integer());
  const int64_t intermediate = narrow(arguments.integer());
  const bool fp8 = arguments.integer();
  const int hidden = narrow(arguments.integer());
  const View x = arguments.optional(), weight = arguments.optional(), started = arguments.optional();

  job.wide_ids = ids.is(kI64, {kAnySize, kAnySize});
  require(job.wide_ids || ids.is(kI32, {kAnySize, kAnySize}), "ids must be an int32 or int64 matrix");
  require(scores.is(kF32, {ids.size(0), ids.size(1)}), "scores must be FP32 of the shape of ids");
  job.rows = narrow(ids.size(0));
  job.slots = narrow(ids.size(1));
  require(job.experts > 0 && job.block > 0 && job.slots > 0, "experts, block and top-k must be positive");
  require(job.routes <= job.padded && job.routes <= narrow(ids.size(0) * ids.size(1)), "more routes than slots");
  if (!ids.contiguous() || !scores.contiguous()) throw Declined{"ids or scores are not contiguous"};
  job.ids = ids.data<void>();
  job.scores = scores.data<float>();
  if (scales) {
    const int groups = (hidden + kScaleChannels - 1) / kScaleChannels;
    job.scale_words = scales.data<uint32_t>();
    job.words = groups / 4;
    const bool bytes = scales.dense(kU8, {job.rows, groups}) || scales.dense(kE8M0, {job.rows, groups});
    if (groups % 4 || !(bytes || scales.dense(kI32, {job.rows, job.words})))
      throw Declined{"a row's scales are not whole, adjacent words"};
    if (reinterpret_cast<uintptr_t>(job.scale_words) % 4) throw Declined{"the scales are not aligned to a word"};
  }
  RowsJob gemm{};
  if (x) {
    require(!fp8 && x.is(kBF16, {job.rows, hidden}) && weight.is(kBF16, {job.experts, 2 * intermediate, hidden}),
            "x must be BF16 [N,H] and the weight BF16 [L,2I,H]");
    require(!started || started.dense(kI64, {1}), "started must be int64 [1]");
  }
  vet(job, arguments.device());

  Allocation arena(carve(nullptr, job, gemm, intermediate, fp8), arguments.device());
  carve(arena.data(), job, gemm, intermediate, fp8);
  run(job, arguments.device());
  if (x) {
    gemm.groups = {job.offsets, job.ends, job.experts, job.padded};
    gemm.x = matrix(x, job.gather);
    gemm.weight = matrix(weight, nullptr, 1);
    gemm.expert_stride = weight.stride(0);
    gemm.started = started.data<int64_t>();
    run(gemm, arguments.device());
  }
  arena.give(result);
}

// (x, gather?, starts, ends, weight [L,M,H], out [P,M], post [P,M/2]?, started?)
inline void grouped_rows(Arguments& arguments, TVMFFIAny*) {
  const View x = arguments.tensor(), gather = arguments.optional();
  const View starts = arguments.tensor(), ends = arguments.tensor(), weight = arguments.tensor();
  const View out = arguments.tensor(), post = arguments.optional(), started = arguments.optional();
  require(out.dense(kBF16, {kAnySize, kAnySize}), "out must be a contiguous BF16 matrix");
  const int64_t rows = out.size(0), width = out.size(1);
  const int* index = gather_of(gather, x, rows);
  const Groups groups = groups_of(starts, ends, rows);
  require(weight.is(kBF16, {groups.experts, width, x.size(1)}), "the weight must be BF16 [L, out's width, x's width]");
  require(!post || (width % 2 == 0 && post.dense(kBF16, {rows, width / 2})), "post must be half as wide as out");
  require(!started || started.dense(kI64, {1}), "started must be int64 [1]");
  run(RowsJob{groups, matrix(x, index), matrix(weight, nullptr, 1), weight.stride(0), out.data<Bits>(),
              post.data<Bits>(), started.data<int64_t>()},
      arguments.device());
}

}  // namespace bridge

BRIDGE_EXPORT(route)
BRIDGE_EXPORT(grouped_rows)
