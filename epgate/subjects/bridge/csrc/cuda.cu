// The bridge's native operations on Hopper. No call waits for the device, and each uses the caller's current stream.
#include <cuda_runtime.h>

#include <algorithm>
#include <atomic>
#include <utility>

#include "entry.h"
#include "gemm.cuh"

namespace bridge {
namespace {

void check(cudaError_t status) {
  if (status != cudaSuccess) throw Error{"RuntimeError", cudaGetErrorString(status)};
}

int tiles(int64_t size, int tile) { return static_cast<int>((size + tile - 1) / tile); }

// Makes the tensors' device current while it lives.
class Launcher {
 public:
  explicit Launcher(DLDevice device) : device_(device.device_id) {
    require(device.device_type == kDLCUDA, "this library takes CUDA tensors");
    stream_ = static_cast<cudaStream_t>(TVMFFIEnvGetStream(kDLCUDA, device_));
    check(cudaGetDevice(&previous_));
    if (previous_ != device_) check(cudaSetDevice(device_));
  }
  Launcher(const Launcher&) = delete;
  ~Launcher() {
    if (previous_ != device_) cudaSetDevice(previous_);
  }
  template <auto kKernel, typename... Values>
  void launch(dim3 grid, int threads, int shared_bytes, Values... values) const {
    if (grid.x == 0 || grid.y == 0) return;
    kKernel<<<grid, threads, shared_bytes, stream_>>>(values...);
    check(cudaGetLastError());
  }
  template <auto kKernel, typename... Values>
  void launch_tiles(int64_t blocks, Values... values) const {
    static std::atomic<uint64_t> allowed{0};  // a bit for each device on which the kernel may have its shared memory
    const uint64_t bit = device_ < 64 ? uint64_t{1} << device_ : 0;
    if (!(allowed.load() & bit)) {
      check(cudaFuncSetAttribute(kKernel, cudaFuncAttributeMaxDynamicSharedMemorySize, kTileSharedBytes));
      allowed |= bit;
    }
    launch<kKernel>(narrow(blocks), kTileThreads, kTileSharedBytes, values...);
  }

 private:
  int device_, previous_;
  cudaStream_t stream_;
};

bool on_16_bytes(const void* pointer) { return reinterpret_cast<uintptr_t>(pointer) % 16 == 0; }

bool aligned(const Matrix& m) {
  return on_16_bytes(m.data) && m.column_stride == 1 && m.row_stride % 8 == 0 && m.columns % 8 == 0;
}

Matrix transposed(const Matrix& m) { return {m.data, m.column_stride, m.row_stride, nullptr, m.columns, m.rows}; }

__global__ void write_clock(int64_t* out) { *out = clock_ns(); }

}  // namespace

void vet(const RouteJob& job, DLDevice) {
  if (job.experts > kMostExperts) throw Declined{"there are more than 512 local experts"};
  if (job.block > 1 << 16 || job.words > 1 << 16) throw Declined{"the block or a row of scales is too large"};
}

void run(const RouteJob& job, DLDevice device) {
  const Launcher launcher(device);
  const int slots = std::max(1, job.rows * job.slots), counters = static_cast<int>(sizeof(int)) * (job.experts + 1);
  const int span = 32 * tiles(slots, kScratchRows * kRouteThreads), blocks = tiles(slots, span * kRouteWarps);
  launcher.launch<count_routes>(blocks, kRouteThreads, counters, job, span);
  launcher.launch<place_routes>(blocks, kRouteThreads, (kRouteWarps + 3) * counters, job, span);
  launcher.launch<tile_scales>(dim3(tiles(job.padded, kScaleTileRows), tiles(job.words, 8)), 256, 0, job);
}

void run(const RowsJob& job, DLDevice device) {
  const Launcher launcher(device);
  const int width = job.weight.rows, rows = job.groups.rows, column_tiles = tiles(width, kTileColumns);
  const int64_t blocks = int64_t{rows / kTileRows + std::min(rows, job.groups.experts)} * column_tiles;
  RowsJob flipped = job;
  flipped.weight = transposed(job.weight);
  const bool rest_aligned = aligned(job.x) && job.expert_stride % 8 == 0;
  if (rest_aligned && aligned(job.weight))
    launcher.launch_tiles<multiply_rows<true, false>>(blocks, job, column_tiles);
  else if (rest_aligned && aligned(flipped.weight) && !(job.post && width % 16))
    launcher.launch_tiles<multiply_rows<true, true>>(blocks, flipped, column_tiles);
  else
    launcher.launch_tiles<multiply_rows<false, false>>(blocks, job, column_tiles);
}

// (left, its gather?, right, its gather?, starts, ends, P, out, add on store) -> the name of the epilogue.
// An FP32 `out` is added to, and a BF16 one overwritten.
void grouped_weight(Arguments& arguments, TVMFFIAny* result) {
  const View left = arguments.tensor(), left_gather = arguments.optional();
  const View right = arguments.tensor(), right_gather = arguments.optional();
  const View starts = arguments.tensor(), ends = arguments.tensor();
  const int64_t rows = arguments.integer();
  const View out = arguments.tensor();
  const bool add_on_store = arguments.integer(), overwrite = out.is(kBF16);
  WeightJob job{groups_of(starts, ends, rows), matrix(left, gather_of(left_gather, left, rows)),
                matrix(right, gather_of(right_gather, right, rows))};
  require(out.is(overwrite ? kBF16 : kF32, {job.groups.experts, job.left.columns, job.right.columns}),
          "out must be FP32 or BF16 [L, left's width, right's width]");
  job.out = out.data<void>();
  job.expert_stride = out.stride(0), job.row_stride = out.stride(1), job.column_stride = out.stride(2);
  // Storage with the other axis innermost takes the transposed product, so that stores stay contiguous.
  if (job.column_stride != 1 && job.row_stride == 1) {
    std::swap(job.left, job.right);
    std::swap(job.row_stride, job.column_stride);
  }
  const bool bulk = on_16_bytes(job.out) && job.column_stride == 1 && job.row_stride % 4 == 0 &&
                    job.expert_stride % 4 == 0 && job.right.columns % 4 == 0;
  // Where TMA cannot reach, atomics are no stand-in: they flush subnormals.
  job.epilogue = overwrite ? Epilogue::kOverwriteBF16 : add_on_store && bulk ? Epilogue::kTmaReduce : Epilogue::kBeta;

  const Launcher launcher(arguments.device());
  const int row_tiles = tiles(job.left.columns, kTileRows), column_tiles = tiles(job.right.columns, kTileColumns);
  const int64_t blocks = int64_t{job.groups.experts} * row_tiles * column_tiles;
  if (aligned(job.left) && aligned(job.right))
    launcher.launch_tiles<multiply_weight<true>>(blocks, job, row_tiles, column_tiles);
  else
    launcher.launch_tiles<multiply_weight<false>>(blocks, job, row_tiles, column_tiles);
  const char* const name = overwrite       ? "BF16 store"
                           : !add_on_store ? "beta epilogue"
                           : bulk          ? "add on store by TMA reduce"
                                           : "beta epilogue (TMA needs an accumulator of aligned 16-byte units)";
  if (give(name, result) != 0) throw Raised{};
}

// (d_post, pre, post, scores, reverse, target?, d_pre, weighted_post, d_scores). The indices are `route`'s.
void swiglu_backward(Arguments& arguments, TVMFFIAny*) {
  const View d_post = arguments.tensor(), pre = arguments.tensor(), post = arguments.tensor();
  const View scores = arguments.tensor(), reverse = arguments.tensor(), target = arguments.optional();
  const View d_pre = arguments.tensor(), weighted_post = arguments.tensor(), d_scores = arguments.tensor();
  require(post.dense(kBF16, {kAnySize, kAnySize}) && reverse.dense(kI32, {kAnySize}), "post or reverse is malformed");
  const int64_t rows = post.size(0), width = post.size(1), routes = reverse.size(0);
  require(d_post.dense(kBF16, {rows, width}) && weighted_post.dense(kBF16, {rows, width}) &&
              pre.dense(kBF16, {rows, 2 * width}) && d_pre.dense(kBF16, {rows, 2 * width}),
          "activations must be contiguous BF16 [P,I] and [P,2I]");
  require(routes <= rows && scores.dense(kF32, {rows}) && (!target || target.dense(kI32, {routes})) &&
              d_scores.dense(kF32, {target ? kAnySize : rows}),
          "scores, their gradient and its indices do not match the activations");
  const SwigluJob job{d_post.data<Bits>(),        pre.data<Bits>(),       post.data<Bits>(),  scores.data<float>(),
                      reverse.data<int>(),        target.data<int>(),     d_pre.data<Bits>(), weighted_post.data<Bits>(),
                      d_scores.data<float>(),     narrow(width)};
  Launcher(arguments.device()).launch<differentiate_swiglu>(narrow(routes), 32 * kSwigluWarps, 0, job);
}

// (int64 [1]): the device's clock in nanoseconds, to compare with a GEMM's `started`.
void stamp(Arguments& arguments, TVMFFIAny*) {
  const View out = arguments.tensor();
  require(out.dense(kI64, {1}), "out must be int64 [1]");
  Launcher(arguments.device()).launch<write_clock>(1, 1, 0, out.data<int64_t>());
}

}  // namespace bridge

BRIDGE_EXPORT(grouped_weight)
BRIDGE_EXPORT(swiglu_backward)
BRIDGE_EXPORT(stamp)
