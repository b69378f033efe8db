// The bridge's native operations on the CPU.
#include <algorithm>
#include <cmath>
#include <vector>

#include "entry.h"

namespace bridge {
namespace {

constexpr int kPanel = 16;  // output columns that are summed side by side

double widen(Bits bits) {
  const uint32_t word = uint32_t{bits} << 16;
  float value;
  std::memcpy(&value, &word, 4);
  return value;
}

// Through FP32, as PyTorch converts.
Bits round_to_bf16(double wide) {
  const float value = static_cast<float>(wide);
  if (value != value) return 0x7fc0;
  uint32_t word;
  std::memcpy(&word, &value, 4);
  return static_cast<Bits>((word + 0x7fff + (word >> 16 & 1)) >> 16);
}

double e4m3(uint8_t code) {
  const int exponent = code >> 3 & 15, mantissa = code & 7;
  const double size = (code & 127) == 127 ? NAN : exponent ? std::ldexp(8 + mantissa, exponent - 10) : std::ldexp(mantissa, -9);
  return code & 128 ? -size : size;
}

// FP8 rows times their scales, as contiguous BF16.
std::vector<Bits> scaled(const Matrix& m) {
  std::vector<Bits> values;
  values.reserve(int64_t{m.rows} * m.columns);
  for (int64_t row = 0; row < m.rows; ++row)
    for (int column = 0; column < m.columns; ++column) {
      const uint8_t code = static_cast<const uint8_t*>(m.data)[row * m.row_stride + column * m.column_stride];
      const int scale = m.scales[row * m.scale_stride + column / kScaleChannels];
      values.push_back(round_to_bf16(scale == 255 ? NAN : std::ldexp(e4m3(code), scale - 127)));
    }
  return values;
}

int64_t id_at(const RouteJob& job, int slot) {
  return job.wide_ids ? static_cast<const int64_t*>(job.ids)[slot] : static_cast<const int*>(job.ids)[slot];
}

void tile_scales(const RouteJob& job) {
  const int rows = (job.padded + kScaleTileRows - 1) / kScaleTileRows * kScaleTileRows;
  for (int row = 0; row < rows; ++row)
    for (int word = 0; word < job.words; ++word) {
      const int64_t tile = int64_t{row / kScaleTileRows} * job.words + word;
      job.scale_tiles[tile * kScaleTileWords + row % 32 * 4 + row % kScaleTileRows / 32] =
          row < job.padded ? job.scale_words[int64_t{job.gather[row]} * job.words + word] : kUnusedScales;
    }
}

// Each element is one FP64 sum in the order of the inner index, whatever the other rows are.
void multiply(const RowsJob& job, int expert, int first, int last) {
  const int depth = job.x.columns, width = job.weight.rows;
  const Bits* weight = static_cast<const Bits*>(job.weight.data) + expert * job.expert_stride;
  std::vector<double> panel(size_t{kPanel} * depth);
  for (int column = 0; column < width; column += kPanel) {
    const int count = std::min(kPanel, width - column);
    for (int k = 0; k < depth; ++k)
      for (int j = 0; j < count; ++j)
        panel[size_t{kPanel} * k + j] = widen(weight[(column + j) * job.weight.row_stride + k * job.weight.column_stride]);
    for (int row = first; row < last; ++row) {
      const int source = job.x.gather ? job.x.gather[row] : row;
      require(source >= 0 && source < job.x.rows, "a gather index is out of range");
      const Bits* x = static_cast<const Bits*>(job.x.data) + source * job.x.row_stride;
      double sums[kPanel] = {};
      for (int k = 0; k < depth; ++k) {
        const double value = widen(x[k * job.x.column_stride]);
#pragma omp simd
        for (int j = 0; j < kPanel; ++j) sums[j] += value * panel[size_t{kPanel} * k + j];
      }
      for (int j = 0; j < count; ++j) job.out[int64_t{row} * width + column + j] = round_to_bf16(sums[j]);
    }
  }
}

}  // namespace

void vet(const RouteJob&, DLDevice device) { require(device.device_type == kDLCPU, "this library takes CPU tensors"); }

void run(const RouteJob& job, const RowsJob* gemm, DLDevice device) {
  const int slots = job.rows * job.slots;
  std::vector<int> counts(job.experts);
  int64_t routes = 0, padded = 0;
  for (int slot = 0; slot < slots; ++slot) {
    const int64_t id = id_at(job, slot);
    require(id >= -1 && id < job.experts, "an expert id is neither -1 nor a local expert");
    if (id >= 0) ++counts[id], ++routes;
  }
  for (int expert = 0; expert < job.experts; ++expert) {
    job.offsets[expert] = job.ends[expert] = static_cast<int>(padded);
    padded += (int64_t{counts[expert]} + job.block - 1) / job.block * job.block;
  }
  require(routes == job.routes && padded == job.padded, "counts do not match the ids");
  job.offsets[job.experts] = job.padded;
  std::fill_n(job.gather, job.padded, 0);
  std::fill_n(job.scatter, job.padded, job.routes);
  std::fill_n(job.padded_scores, job.padded, 0.0f);

  int route = 0;
  for (int slot = 0; slot < slots; ++slot) {
    if (slot % job.slots == 0) job.token_offsets[slot / job.slots] = route;
    const int64_t id = id_at(job, slot);
    const int row = id < 0 ? -1 : job.ends[id]++;
    job.slot_to_row[slot] = row;
    if (row < 0) continue;
    job.gather[row] = slot / job.slots;
    job.scatter[row] = route;
    job.reverse[route] = row;
    job.source[route] = slot;
    std::memcpy(job.padded_scores + route++, job.scores + slot, sizeof(float));
  }
  job.token_offsets[job.rows] = route;
  tile_scales(job);
  if (gemm) run(*gemm, device);
}

void run(const RowsJob& job, DLDevice device) {
  require(device.device_type == kDLCPU, "this library takes CPU tensors");
  if (job.x.scales) {
    const std::vector<Bits> values = scaled(job.x);
    RowsJob plain = job;
    plain.x = {values.data(), job.x.columns, 1, job.x.gather, job.x.rows, job.x.columns};
    return run(plain, device);
  }
  const int half = job.weight.rows / 2;
  for (int expert = 0; expert < job.groups.experts; ++expert) {
    const int first = job.groups.starts[expert], last = job.groups.ends[expert];
    require(0 <= first && first <= last && last <= job.groups.rows, "an expert's rows are out of range");
    if (first == last) continue;
    multiply(job, expert, first, last);
    for (int64_t row = first; job.post && row < last; ++row)
      for (int j = 0; j < half; ++j) {
        const double gate = widen(job.out[row * 2 * half + j]), up = widen(job.out[row * 2 * half + half + j]);
        job.post[row * half + j] = round_to_bf16(gate / (1 + std::exp(-gate)) * up);
      }
  }
}

}  // namespace bridge
