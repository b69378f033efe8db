// Brings a tensor into the form that the GEMM reads, and describes it to the copy engine.
#pragma once

#include "launcher.cuh"
#include "passes.cuh"

namespace bridge {

inline bool on_16_bytes(const void* pointer) { return reinterpret_cast<uintptr_t>(pointer) % 16 == 0; }

// Rows of whole, aligned chunks of eight elements.
inline bool in_chunks(const Matrix& m, int64_t expert_stride) {
  return on_16_bytes(m.data) && m.column_stride == 1 && m.columns % 8 == 0 && m.row_stride % 8 == 0 &&
         expert_stride % 8 == 0;
}

inline bool is_ready(const Matrix& m, int64_t expert_stride = 0) {
  return in_chunks(m, expert_stride) && !m.scales && m.rows > 0 && m.row_stride > 0 && m.row_stride < 1 << 30;
}

inline Matrix transpose(const Matrix& m) { return {m.data, m.column_stride, m.row_stride, nullptr, m.columns, m.rows}; }

// Four axes, innermost first, in boxes of 128 bytes by `box_rows`. Whatever lies outside reads as zero.
template <typename T>
CUtensorMap describe_tensor(const void* data, const int (&sizes)[4], const int64_t (&strides)[3], unsigned box_rows) {
  // Through the runtime, so that the build needs no driver.
  static const auto encode = [] {
    void* found = nullptr;
#if CUDART_VERSION >= 12050
    check(cudaGetDriverEntryPointByVersion("cuTensorMapEncodeTiled", &found, 12000, cudaEnableDefault, nullptr));
#else
    check(cudaGetDriverEntryPoint("cuTensorMapEncodeTiled", &found, cudaEnableDefault, nullptr));
#endif
    if (!found) throw Error{"RuntimeError", "the driver has no tensor maps"};
    return reinterpret_cast<decltype(&cuTensorMapEncodeTiled)>(found);
  }();
  const cuuint64_t extents[] = {cuuint64_t(sizes[0]), cuuint64_t(sizes[1]), cuuint64_t(sizes[2]), cuuint64_t(sizes[3])};
  const cuuint64_t pitches[] = {strides[0] * sizeof(T), strides[1] * sizeof(T), strides[2] * sizeof(T)};
  const cuuint32_t box[] = {128 / sizeof(T), box_rows, 1, 1}, steps[] = {1, 1, 1, 1};
  CUtensorMap map;
  if (encode(&map, sizeof(T) == 4 ? CU_TENSOR_MAP_DATA_TYPE_FLOAT32 : CU_TENSOR_MAP_DATA_TYPE_BFLOAT16, 4,
             const_cast<void*>(data), extents, pitches, box, steps, CU_TENSOR_MAP_INTERLEAVE_NONE,
             CU_TENSOR_MAP_SWIZZLE_128B, CU_TENSOR_MAP_L2_PROMOTION_L2_256B,
             CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE) != CUDA_SUCCESS)
    throw Error{"RuntimeError", "the driver refused a tensor map"};
  return map;
}

inline CUtensorMap describe_accumulator(const Output& out, int rows, int experts) {
  return describe_tensor<float>(out.data, {out.width, rows, experts, 1}, {out.row_stride, out.expert_stride, 0},
                                kWarpRows);
}

// A panel must end at any row, though a map's bounds are fixed. So two axes both step by rows: a box that starts n
// places before the first one's end has n rows, and then runs out of bounds. The second chooses the rows, and the last
// axis takes the first one's 2^30 rows off again, modulo 2^64 bytes. That keeps the map's base inside the tensor.
inline CUtensorMap describe_rows(const Matrix& m) {
  const int64_t stride = m.row_stride, back = (int64_t{1} << 33) - stride;
  return describe_tensor<Bits>(m.data, {m.columns, kFar, m.rows + 1, kFar + 1}, {stride, stride, back}, kPanel);
}

// The tensor itself if the GEMM can read it, or else a BF16 copy that lives as long as this does.
class Operand {
 public:
  // `rows` GEMM rows. With `may_gather` the GEMM gathers, and FP8 is widened once however many routes a row has.
  Operand(const Launcher& launcher, const Matrix& m, int rows, bool may_gather) : matrix_(m) {
    if (m.gather && may_gather && m.scales && m.columns % 8 == 0 && 0 < m.rows && m.rows < rows) {
      matrix_.gather = nullptr;
      pack(launcher, m.rows, 1, 0);
      matrix_.gather = m.gather;
    } else if (!is_ready(m) || (m.gather && !may_gather)) {
      pack(launcher, rows, 1, 0);
    }
    if (!matrix_.gather) map_ = describe_rows(matrix_);
  }

  // One matrix for each expert.
  Operand(const Launcher& launcher, const Matrix& m, int experts, int64_t expert_stride) : matrix_(m) {
    if (!is_ready(m, expert_stride)) {
      pack(launcher, m.rows, experts, expert_stride);
      expert_stride = m.rows * matrix_.row_stride;
    }
    map_ = describe_tensor<Bits>(matrix_.data, {m.columns, m.rows, experts, 1}, {matrix_.row_stride, expert_stride, 0},
                                 kPanel);
  }

  const Matrix& matrix() const { return matrix_; }
  const CUtensorMap& map() const { return map_; }

 private:
  void pack(const Launcher& launcher, int rows, int experts, int64_t expert_stride) {
    const int pitch = 8 * tiles(matrix_.columns, 8), blocks = narrow(int64_t{rows} * experts);
    const int64_t bytes = int64_t{std::max(blocks, 1)} * pitch * sizeof(Bits);
    Bits* const out = reinterpret_cast<Bits*>(copy_.emplace(bytes, launcher.device()).data());
    const Grid grid{dim3(blocks), kPassThreads};
    if (in_chunks(matrix_, expert_stride))
      launcher.launch<pack_rows<true>>(grid, matrix_, rows, expert_stride, out, pitch);
    else launcher.launch<pack_rows<false>>(grid, matrix_, rows, expert_stride, out, pitch);
    matrix_ = {out, pitch, 1, nullptr, rows, matrix_.columns};
  }

  Matrix matrix_;
  CUtensorMap map_{};
  std::optional<Allocation> copy_;
};

}  // namespace bridge
