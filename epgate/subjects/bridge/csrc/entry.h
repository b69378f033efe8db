// The entry points that the CPU and CUDA libraries share. Nothing outlives a call: no pointer, shape or stream.
#pragma once

#include "ffi.h"
#include "jobs.h"

namespace bridge {

// Each library defines these. `vet` declines what `run` cannot take, before anything is allocated or written.
void vet(const RouteJob& job, DLDevice device);
void run(const RouteJob& job, const RowsJob* gemm, DLDevice device);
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

// The matrix of BF16 or E4M3 `values`. The latter come with rows of `scale_stride` scale bytes.
inline Matrix rows_matrix(View values, const int* gather, const void* scales, int scale_stride) {
  Matrix m = matrix(values, gather);
  if (values.is(kE4M3)) m.scales = static_cast<const uint8_t*>(scales), m.scale_stride = scale_stride;
  return m;
}

// Three arguments: (values, gather?, scales?).
class Rows {
 public:
  explicit Rows(Arguments& arguments)
      : values_(arguments.tensor()), gather_(arguments.optional()), scales_(arguments.optional()) {}

  Matrix matrix(int64_t count) const {
    require(values_.is(scales_ ? kE4M3 : kBF16, {gather_ ? kAnySize : count, kAnySize}),
            "rows must be a matrix with a row for each route: BF16, or E4M3 with scales");
    require(!gather_ || gather_.dense(kI32, {count}), "gather must be contiguous int32 with an entry for each route");
    const int groups = narrow((values_.size(1) + kScaleChannels - 1) / kScaleChannels);
    require(!scales_ || scales_.dense(kU8, {values_.size(0), groups}), "scales must be contiguous uint8 [N,G]");
    return rows_matrix(values_, gather_.data<int>(), scales_.data<void>(), groups);
  }

 private:
  View values_, gather_, scales_;
};

inline Groups groups_of(View starts, View ends, int64_t rows) {
  require(ends.dense(kI32, {kAnySize}) && starts.dense(kI32, {ends.size(0)}), "bounds must be contiguous int32 [L]");
  return {starts.data<int>(), ends.data<int>(), narrow(ends.size(0)), narrow(rows)};
}

inline RowsJob rows_job(const Groups& groups, const Matrix& x, View weight, int64_t width) {
  require(weight.is(kBF16, {groups.experts, width, x.columns}), "the weight must be BF16 [L, out's width, x's width]");
  return {groups, x, matrix(weight, nullptr, 1), weight.stride(0)};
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
    for (int64_t width :
         {2 * intermediate, intermediate, 2 * intermediate / kScaleChannels, intermediate / kScaleChannels})
      carver.take<uint8_t>(padded * width);
  } else {
    gemm.out = carver.take<Bits>(padded * 2 * intermediate);
    gemm.post = carver.take<Bits>(padded * intermediate);
  }
  job.scratch = carver.take<int>(int64_t{kScratchRows} * (job.experts + 1));
  job.tickets = gemm.tickets = carver.take<int>(1);
  return carver.bytes();
}

// The first six arguments of both `route` and `gated`: (ids, scores, scales?, TK, P, block).
struct Routes {
  explicit Routes(Arguments& arguments)
      : ids(arguments.tensor()),
        scores(arguments.tensor()),
        scales(arguments.optional()),
        routes(narrow(arguments.integer())),
        padded(narrow(arguments.integer())),
        block(narrow(arguments.integer())) {}
  View ids, scores, scales;
  int routes, padded, block;
};

inline RouteJob route_job(const Routes& given, int experts, int hidden, DLDevice device) {
  const View ids = given.ids, scores = given.scores, scales = given.scales;
  RouteJob job{};
  job.experts = experts, job.routes = given.routes, job.padded = given.padded, job.block = given.block;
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
  vet(job, device);
  return job;
}

// (`Routes`, L, H, I, fp8) -> all the results in one allocation.
inline void route(Arguments& arguments, TVMFFIAny* result) {
  const Routes given(arguments);
  const int experts = narrow(arguments.integer()), hidden = narrow(arguments.integer());
  const int intermediate = narrow(arguments.integer());
  const bool fp8 = arguments.integer();
  RouteJob job = route_job(given, experts, hidden, arguments.device());
  RowsJob unused{};
  Allocation arena(carve(nullptr, job, unused, intermediate, fp8), arguments.device());
  carve(arena.data(), job, unused, intermediate, fp8);
  run(job, nullptr, arguments.device());
  arena.give(result);
}

// (`Routes`, L, x, weight, started?): as `route`, and it starts the gated GEMM too, so that no Python runs between the
// two.
inline void gated(Arguments& arguments, TVMFFIAny* result) {
  const Routes given(arguments);
  const int experts = narrow(arguments.integer());
  const View x = arguments.tensor(), weight = arguments.tensor(), started = arguments.optional();
  require(weight.is(kBF16, {experts, kAnySize, kAnySize}) && weight.size(1) % 2 == 0,
          "the weight must be BF16 [L,2I,H]");
  const int intermediate = narrow(weight.size(1)) / 2, hidden = narrow(weight.size(2));
  RouteJob job = route_job(given, experts, hidden, arguments.device());
  require(x.is(kBF16, {job.rows, hidden}) || (given.scales && x.is(kE4M3, {job.rows, hidden})),
          "x must be [N,H]: BF16, or E4M3 with scales");
  require(!started || started.dense(kI64, {1}), "started must be int64 [1]");

  RowsJob gemm{};
  Allocation arena(carve(nullptr, job, gemm, intermediate, false), arguments.device());
  carve(arena.data(), job, gemm, intermediate, false);
  gemm.groups = {job.offsets, job.ends, job.experts, job.padded};
  gemm.x = rows_matrix(x, job.gather, job.scale_words, 4 * job.words);
  gemm.weight = matrix(weight, nullptr, 1);
  gemm.expert_stride = weight.stride(0);
  gemm.started = started.data<int64_t>();
  run(job, &gemm, arguments.device());
  arena.give(result);
}

// (x as `Rows`, starts, ends, weight [L,M,H], out [P,M], post [P,M/2]?, started?)
inline void grouped_rows(Arguments& arguments, TVMFFIAny*) {
  const Rows x(arguments);
  const View starts = arguments.tensor(), ends = arguments.tensor(), weight = arguments.tensor();
  const View out = arguments.tensor(), post = arguments.optional(), started = arguments.optional();
  require(out.dense(kBF16, {kAnySize, kAnySize}), "out must be a contiguous BF16 matrix");
  const int64_t rows = out.size(0), width = out.size(1);
  RowsJob job = rows_job(groups_of(starts, ends, rows), x.matrix(rows), weight, width);
  require(!post || (width % 2 == 0 && post.dense(kBF16, {rows, width / 2})), "post must be half as wide as out");
  require(!started || started.dense(kI64, {1}), "started must be int64 [1]");
  job.out = out.data<Bits>(), job.post = post.data<Bits>(), job.started = started.data<int64_t>();
  run(job, arguments.device());
}

}  // namespace bridge

BRIDGE_EXPORT(route)
BRIDGE_EXPORT(gated)
BRIDGE_EXPORT(grouped_rows)
