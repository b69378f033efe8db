// Arguments and errors across apache-tvm-ffi's C ABI, which builds in a fraction of the time of its C++ headers.
#pragma once

#include <tvm/ffi/c_api.h>
#include <tvm/ffi/extra/c_env_api.h>

#include <cstdint>
#include <cstring>
#include <initializer_list>
#include <new>

namespace bridge {

// Becomes the Python exception of this name.
struct Error {
  const char* kind;
  const char* message;
};
// The arguments are legal, but this code cannot take them. Python gets the reason and runs its fallback.
struct Declined {
  const char* reason;
};
// The FFI library has already recorded an error.
struct Raised {};

inline void require(bool holds, const char* message) {
  if (!holds) throw Error{"ValueError", message};
}

constexpr DLDataType kBF16{kDLBfloat, 16, 1}, kF32{kDLFloat, 32, 1}, kU8{kDLUInt, 8, 1};
constexpr DLDataType kI32{kDLInt, 32, 1}, kI64{kDLInt, 64, 1}, kE8M0{kDLFloat8_e8m0fnu, 8, 1};
constexpr DLDataType kE4M3{kDLFloat8_e4m3fn, 8, 1};
constexpr int64_t kAnySize = -1;

// One tensor's descriptor, good for the current call only.
struct View {
  const DLTensor* tensor;  // null for None

  explicit operator bool() const { return tensor != nullptr; }
  int64_t size(int axis) const { return tensor->shape[axis]; }
  int64_t stride(int axis) const { return tensor->strides[axis]; }
  template <typename T>
  T* data() const {
    return tensor ? reinterpret_cast<T*>(static_cast<char*>(tensor->data) + tensor->byte_offset) : nullptr;
  }
  bool is(DLDataType type) const { return tensor->dtype.code == type.code && tensor->dtype.bits == type.bits; }
  bool is(DLDataType type, std::initializer_list<int64_t> shape) const {
    if (!tensor || !is(type) || tensor->ndim != static_cast<int>(shape.size())) return false;
    int axis = 0;
    for (int64_t wanted : shape) {
      if (wanted != kAnySize && wanted != size(axis)) return false;
      ++axis;
    }
    return true;
  }
  bool contiguous() const {
    int64_t step = 1;
    bool dense = true;
    for (int axis = tensor->ndim - 1; axis >= 0; --axis) {
      dense = dense && (size(axis) == 1 || stride(axis) == step);
      step *= size(axis);
    }
    return dense || step == 0;
  }
  bool dense(DLDataType type, std::initializer_list<int64_t> shape) const { return is(type, shape) && contiguous(); }
};

// Read in order. The first is a tensor, and every other tensor must be on its device.
class Arguments {
 public:
  Arguments(const TVMFFIAny* values, int count) : values_(values), count_(count) {
    device_ = unwrap(take())->device;
    next_ = 0;
  }
  DLDevice device() const { return device_; }
  View optional() {
    const TVMFFIAny& value = take();
    if (value.type_index == kTVMFFINone) return View{nullptr};
    const DLTensor* found = unwrap(value);
    require(found->device.device_type == device_.device_type && found->device.device_id == device_.device_id,
            "the tensors are on different devices");
    return View{found};
  }
  View tensor() {
    View view = optional();
    if (!view) throw Error{"TypeError", "a tensor is required, not None"};
    return view;
  }
  int64_t integer() {
    const TVMFFIAny& value = take();
    if (value.type_index != kTVMFFIInt && value.type_index != kTVMFFIBool) throw Error{"TypeError", "an int is required"};
    return value.v_int64;
  }

 private:
  const TVMFFIAny& take() {
    if (next_ >= count_) throw Error{"TypeError", "too few arguments"};
    return values_[next_++];
  }
  static const DLTensor* unwrap(const TVMFFIAny& value) {
    if (value.type_index != kTVMFFITensor) throw Error{"TypeError", "a tensor is required"};
    const DLTensor* found = TVMFFITensorGetDLTensorPtr(value.v_obj);
    require(found->strides != nullptr, "a tensor without strides");
    return found;
  }

  const TVMFFIAny* values_;
  int count_, next_ = 0;
  DLDevice device_;
};

// Bytes from the calling framework's allocator. They are freed unless they become the call's result.
class Allocation {
 public:
  Allocation(int64_t bytes, DLDevice device) {
    DLTensor prototype{nullptr, device, 1, kU8, &bytes, nullptr, 0};
    if (TVMFFIEnvTensorAlloc(&prototype, &handle_) != 0) throw Raised{};
  }
  Allocation(const Allocation&) = delete;
  ~Allocation() {
    if (handle_) TVMFFIObjectDecRef(handle_);
  }
  char* data() const { return View{TVMFFITensorGetDLTensorPtr(handle_)}.data<char>(); }
  void give(TVMFFIAny* result) {
    result->type_index = kTVMFFITensor;
    result->v_obj = static_cast<TVMFFIObject*>(handle_);
    handle_ = nullptr;
  }

 private:
  TVMFFIObjectHandle handle_ = nullptr;
};

inline int give(const char* text, TVMFFIAny* result) {
  TVMFFIByteArray bytes{text, std::strlen(text)};
  return TVMFFIStringFromByteArray(&bytes, result);
}

inline int guarded(void (*function)(Arguments&, TVMFFIAny*), const TVMFFIAny* values, int count, TVMFFIAny* result) {
  try {
    Arguments arguments(values, count);
    function(arguments, result);
    return 0;
  } catch (const Declined& declined) {
    return give(declined.reason, result);
  } catch (const Error& error) {
    TVMFFIErrorSetRaisedFromCStr(error.kind, error.message);
  } catch (const std::bad_alloc&) {
    TVMFFIErrorSetRaisedFromCStr("MemoryError", "out of host memory");
  } catch (const Raised&) {
  }
  return -1;
}

}  // namespace bridge

#define BRIDGE_EXPORT(name)                                                                                        \
  extern "C" TVM_FFI_DLL_EXPORT int __tvm_ffi_##name(void*, const TVMFFIAny* values, int32_t count, TVMFFIAny* out) { \
    return bridge::guarded(bridge::name, values, count, out);                                                      \
  }
