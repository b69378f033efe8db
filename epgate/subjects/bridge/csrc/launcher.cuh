// Starts kernels on the caller's current stream.
#pragma once

#include <cuda_runtime.h>

#include <algorithm>
#include <atomic>
#include <optional>

#include "entry.h"
#include "gemm.cuh"

namespace bridge {

inline void check(cudaError_t status) {
  if (status != cudaSuccess) throw Error{"RuntimeError", cudaGetErrorString(status)};
}

inline int tiles(int64_t size, int tile) { return static_cast<int>((size + tile - 1) / tile); }

struct Grid {
  dim3 blocks;
  int threads, shared_bytes = 0;
  bool early = false;  // the kernel may start before its predecessor ends
};

// Makes the tensors' device current while it lives.
class Launcher {
 public:
  explicit Launcher(DLDevice device) : device_(device) {
    require(device.device_type == kDLCUDA, "this library takes CUDA tensors");
    stream_ = static_cast<cudaStream_t>(TVMFFIEnvGetStream(kDLCUDA, device.device_id));
    check(cudaGetDevice(&previous_));
    // Even if it is the same: a new thread has no context, which making a tensor map needs.
    check(cudaSetDevice(device.device_id));
  }
  Launcher(const Launcher&) = delete;
  ~Launcher() {
    if (previous_ != device_.device_id) cudaSetDevice(previous_);
  }

  DLDevice device() const { return device_; }

  template <auto kKernel, typename... Values>
  void launch(Grid grid, const Values&... values) const {
    if (grid.blocks.x == 0 || grid.blocks.y == 0) return;
    cudaLaunchAttribute early{cudaLaunchAttributeProgrammaticStreamSerialization};
    early.val.programmaticStreamSerializationAllowed = 1;
    const cudaLaunchConfig_t config{grid.blocks, dim3(grid.threads), size_t(grid.shared_bytes), stream_,
                                    &early,      grid.early};
    check(cudaLaunchKernelEx(&config, kKernel, values...));
  }

  // A product that brings its own tickets follows the kernel that cleared them, and starts early.
  template <Form kForm, typename Epilogue>
  void launch_product(Product product, int64_t most_tiles, const Epilogue& epilogue) const {
    constexpr auto kKernel = multiply<kForm, Epilogue>;
    static std::atomic<uint64_t> allowed{0};  // a bit for each device on which the kernel may have its shared memory
    const uint64_t bit = device_.device_id < 64 ? uint64_t{1} << device_.device_id : 0;
    if (!(allowed.load() & bit)) {
      check(cudaFuncSetAttribute(kKernel, cudaFuncAttributeMaxDynamicSharedMemorySize, sizeof(Shared)));
      allowed |= bit;
    }
    int processors;
    check(cudaDeviceGetAttribute(&processors, cudaDevAttrMultiProcessorCount, device_.device_id));
    const int clusters = std::min(processors / 2, narrow(most_tiles));
    std::optional<Allocation> tickets;
    if (!product.tickets) {
      product.tickets = reinterpret_cast<int*>(tickets.emplace(sizeof(int), device_).data());
      check(cudaMemsetAsync(product.tickets, 0, sizeof(int), stream_));
    }
    launch<kKernel>({dim3(2 * clusters), kTileThreads, sizeof(Shared), !tickets}, product, epilogue);
  }

 private:
  DLDevice device_;
  int previous_;
  cudaStream_t stream_;
};

}  // namespace bridge
