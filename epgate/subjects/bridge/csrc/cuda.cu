// The bridge's native operations on Hopper. No call waits for the device, and each uses the caller's current stream.
#include <utility>

#include "operand.cuh"
#include "route.cuh"

namespace bridge {
namespace {

bool aligned(const Output& out, int chunk) {
  return on_16_bytes(out.data) && out.column_stride == 1 && out.width % chunk == 0 && out.row_stride % chunk == 0 &&
         out.expert_stride % chunk == 0;
}

// `Finish<true>` needs results of whole, aligned chunks. `Finish<false>` takes any, but no transposed weights.
template <template <bool> typename Finish, typename... Fields>
void multiply_rows(const Launcher& launcher, const RowsJob& job, bool aligned_results, const Fields&... fields) {
  const int width = job.weight.rows, rows = job.groups.rows, experts = job.groups.experts;
  const int column_tiles = tiles(width, kTileColumns);
  const int64_t most_tiles = int64_t{rows / kTileRows + std::min(rows, experts)} * column_tiles;
  if (!most_tiles) return;
  require(job.x.columns > 0, "the rows have no columns");
  const bool transposed = aligned_results && is_ready(transpose(job.weight), job.expert_stride);
  const Operand x(launcher, job.x, rows, aligned_results && Finish<true>::kMayGather);
  const Operand weights(launcher, transposed ? transpose(job.weight) : job.weight, experts, job.expert_stride);
  const Product product{x.map(),      weights.map(), job.groups, x.matrix(), job.post ? width / 2 : 0,
                        column_tiles, job.tickets,   job.started};
  if (transposed) launcher.launch_product<Form::kRowsTransposed>(product, most_tiles, Finish<true>{{}, fields...});
  else if (aligned_results) launcher.launch_product<Form::kRows>(product, most_tiles, Finish<true>{{}, fields...});
  else launcher.launch_product<Form::kRows>(product, most_tiles, Finish<false>{{}, fields...});
}

void multiply_rows(const Launcher& launcher, const RowsJob& job) {
  const int width = job.weight.rows;
  const Output out{job.out, 0, width, 1, width};
  if (!job.post) return multiply_rows<Store>(launcher, job, aligned(out, 8), out);
  const bool aligned_results = on_16_bytes(job.out) && on_16_bytes(job.post) && width % 16 == 0;
  multiply_rows<Swiglu>(launcher, job, aligned_results, job.out, job.post, width / 2);
}

template <typename Epilogue>
void multiply_weights(const Launcher& launcher, const Groups& groups, const Matrix& left, const Matrix& right,
                      const Epilogue& epilogue) {
  const int column_tiles = tiles(right.columns, kTileColumns);
  // Gathering along the inner index costs the GEMM more than a copy takes.
  const Operand a(launcher, left, groups.rows, false), b(launcher, right, groups.rows, false);
  launcher.launch_product<Form::kWeights>({a.map(), b.map(), groups, a.matrix(), 0, column_tiles},
                                          int64_t{groups.experts} * tiles(left.columns, kTileRows) * column_tiles,
                                          epilogue);
}

__global__ void write_clock(int64_t* out) { *out = clock_ns(); }

}  // namespace

void vet(const RouteJob& job, DLDevice) {
  if (job.experts > kMostExperts) throw Declined{"there are more than 512 local experts"};
  if (job.block > 1 << 16 || job.words > 1 << 16) throw Declined{"the block or a row of scales is too large"};
}

void run(const RouteJob& job, const RowsJob* gemm, DLDevice device) {
  const Launcher launcher(device);
  const int slots = std::max(1, job.rows * job.slots), counters = static_cast<int>(sizeof(int)) * (job.experts + 1);
  const int span = 32 * tiles(slots, kScratchRows * kRouteThreads), blocks = tiles(slots, span * kRouteWarps);
  launcher.launch<count_routes>({dim3(blocks), kRouteThreads, counters}, job, span);
  launcher.launch<place_routes>({dim3(blocks), kRouteThreads, (kRouteWarps + 3) * counters, true}, job, span);
  if (gemm) multiply_rows(launcher, *gemm);
  // Last, because the GEMM does not need them in tiles.
  launcher.launch<tile_scales>({dim3(tiles(job.padded, kScaleTileRows), tiles(job.words, 8)), 256}, job);
}

void run(const RowsJob& job, DLDevice device) { multiply_rows(Launcher(device), job); }

// (left and right as `Rows`, starts, ends, P, out, add on store) -> the name of the epilogue.
// An FP32 `out` is added to, and a BF16 one overwritten.
void grouped_weight(Arguments& arguments, TVMFFIAny* result) {
  const Rows left(arguments), right(arguments);
  const View starts = arguments.tensor(), ends = arguments.tensor();
  const int64_t rows = arguments.integer();
  const View out = arguments.tensor();
  const bool add_on_store = arguments.integer(), overwrite = out.is(kBF16);
  const Groups groups = groups_of(starts, ends, rows);
  Matrix a = left.matrix(rows), b = right.matrix(rows);
  require(out.is(overwrite ? kBF16 : kF32, {groups.experts, a.columns, b.columns}),
          "out must be FP32 or BF16 [L, left's width, right's width]");
  Output output{out.data<void>(), out.stride(0), out.stride(1), out.stride(2)};
  // Storage with the other axis innermost takes the transposed product, so that stores stay contiguous.
  if (output.column_stride != 1 && output.row_stride == 1) {
    std::swap(a, b);
    std::swap(output.row_stride, output.column_stride);
  }
  output.width = b.columns;
  const bool chunks = aligned(output, overwrite ? 8 : 4);
  if (groups.experts && a.columns && b.columns) {
    const Launcher launcher(arguments.device());
    const auto into = [&](const auto& epilogue) { multiply_weights(launcher, groups, a, b, epilogue); };
    if (overwrite && chunks) into(Store<true>{{}, output});
    else if (overwrite) into(Store<false>{{}, output});
    // Where TMA cannot reach, atomics are no stand-in: they flush subnormals.
    else if (!chunks) into(Beta<false>{{}, output});
    else if (add_on_store) into(AddOnStore{{}, describe_accumulator(output, a.columns, groups.experts)});
    else into(Beta<true>{{}, output});
  }
  const char* const name = overwrite       ? "BF16 store"
                           : !add_on_store ? "beta epilogue"
                           : chunks        ? "add on store by TMA reduce"
                                           : "beta epilogue (TMA needs an accumulator of aligned 16-byte units)";
  if (give(name, result) != 0) throw Raised{};
}

// (d_out as `Rows`, starts, ends, weight [L,I,H], pre, scores, scatter, reverse, target?, d_pre, weighted_post,
// d_scores): the down projection's input gradient, and SwiGLU's backward pass on it. The indices are `route`'s.
void swiglu_backward(Arguments& arguments, TVMFFIAny*) {
  const Rows d_out(arguments);
  const View starts = arguments.tensor(), ends = arguments.tensor(), weight = arguments.tensor();
  const View pre = arguments.tensor(), scores = arguments.tensor();
  const View scatter = arguments.tensor(), reverse = arguments.tensor(), target = arguments.optional();
  const View d_pre = arguments.tensor(), weighted_post = arguments.tensor(), d_scores = arguments.tensor();
  require(weighted_post.dense(kBF16, {kAnySize, kAnySize}) && reverse.dense(kI32, {kAnySize}),
          "post or reverse is malformed");
  const int64_t rows = weighted_post.size(0), width = weighted_post.size(1), routes = reverse.size(0);
  require(pre.dense(kBF16, {rows, 2 * width}) && d_pre.dense(kBF16, {rows, 2 * width}),
          "activations must be contiguous BF16 [P,I] and [P,2I]");
  require(routes <= rows && scores.dense(kF32, {rows}) && scatter.dense(kI32, {rows}) &&
              (!target || target.dense(kI32, {routes})) && d_scores.dense(kF32, {target ? kAnySize : rows}),
          "scores, their gradient and its indices do not match the activations");
  const RowsJob job = rows_job(groups_of(starts, ends, rows), d_out.matrix(rows), weight, width);
  if (!routes || !width) return;

  const Launcher launcher(arguments.device());
  const int parts = tiles(width, kDotColumns);
  const Allocation dots(rows * parts * sizeof(float), arguments.device());
  const SwigluGradients gradients{pre.data<Bits>(),
                                  scores.data<float>(),
                                  scatter.data<int>(),
                                  d_pre.data<Bits>(),
                                  weighted_post.data<Bits>(),
                                  reinterpret_cast<float*>(dots.data()),
                                  narrow(width),
                                  parts};
  const bool aligned_results = on_16_bytes(gradients.pre) && on_16_bytes(gradients.d_pre) &&
                               on_16_bytes(gradients.weighted_post) && width % 8 == 0;
  multiply_rows<SwigluBackward>(launcher, job, aligned_results, gradients);
  launcher.launch<add_dots>({dim3(tiles(routes, kPassThreads)), kPassThreads}, gradients.dots, parts,
                            reverse.data<int>(), target.data<int>(), narrow(routes), d_scores.data<float>());
}

// (int64 [1]): the device's clock in nanoseconds, to compare with a GEMM's `started`.
void stamp(Arguments& arguments, TVMFFIAny*) {
  const View out = arguments.tensor();
  require(out.dense(kI64, {1}), "out must be int64 [1]");
  Launcher(arguments.device()).launch<write_clock>({dim3(1), 1}, out.data<int64_t>());
}

}  // namespace bridge

BRIDGE_EXPORT(grouped_weight)
BRIDGE_EXPORT(swiglu_backward)
BRIDGE_EXPORT(stamp)
