// A layer of the C API that takes tensors, and the masks that a layer's buffers hold.
#pragma once

#include <ATen/core/Tensor.h>
#include <ATen/ops/empty.h>
#include <dlfcn.h>

#include <algorithm>
#include <map>
#include <memory>
#include <mutex>
#include <string>
#include <vector>

#include "maskforge/layer_c.h"

namespace maskforge::libtorch {

inline void check(maskforge_status status) {
  TORCH_CHECK(status == MASKFORGE_OK, "maskforge: ", maskforge_last_error());
}

template <class Handle>
using Owned = std::unique_ptr<Handle, void (*)(Handle*)>;

// Calls a function of the C API whose last argument takes the handle.
template <class Handle, class Create, class... Arguments>
Owned<Handle> make(void (*destroy)(Handle*), Create create, Arguments... arguments) {
  Handle* handle = nullptr;
  check(create(arguments..., &handle));
  return {handle, destroy};
}

template <class Number>
std::vector<Number> on_host(const at::Tensor& tensor) {
  const at::Tensor own = tensor.to(at::kCPU, c10::CppTypeToScalarType<Number>::value).contiguous();
  return {own.const_data_ptr<Number>(), own.const_data_ptr<Number>() + own.numel()};
}

// The tensors NAME_shape, NAME_row_start and NAME_columns of docs/models.md.
class Indices {
 public:
  Indices(at::TensorList stored, maskforge_shape block)
      : block_(block), row_start_(on_host<int64_t>(stored[1])) {
    const std::vector<int64_t> shape = on_host<int64_t>(stored[0]);
    const std::vector<int64_t> entries = on_host<int64_t>(stored[2]);
    TORCH_CHECK(shape.size() == 2 && block.rows > 0 && block.cols > 0 && shape[1] > 0 &&
                    std::ssize(row_start_) == (shape[0] + block.rows - 1) / block.rows + 1 &&
                    std::ranges::is_sorted(row_start_) && row_start_.front() == 0,
                "maskforge: the layer's buffers are no mask");
    shape_ = {shape[0], shape[1]};
    const bool in_order = entries.empty() || entries.front() >= 0;
    std::vector<std::pair<int64_t, int32_t>> blocks;  // column or place, and slot
    for (int32_t slot = 0; slot < std::ssize(entries); ++slot) {
      if (in_order ? slot < row_start_.back() : entries[slot] < -1)
        blocks.emplace_back(in_order ? entries[slot] : -2 - entries[slot], slot);
    }
    TORCH_CHECK(std::ssize(blocks) == row_start_.back(), "maskforge: the mask has ", blocks.size(),
                " blocks, but its row starts end at ", row_start_.back());
    if (!in_order) std::ranges::sort(blocks);
    for (const auto& [place, slot] : blocks) {
      columns_.push_back(static_cast<int32_t>(place % ((shape[1] + block.cols - 1) / block.cols)));
      slots_.push_back(slot);
    }
  }

  maskforge_shape shape() const { return shape_; }
  const std::vector<int32_t>& slots() const { return slots_; }

  // The matrices of so many rows that lie one below the other, each filled up to whole blocks.
  std::vector<Owned<maskforge_mask>> masks(int64_t rows) const {
    const int64_t height = (rows + block_.rows - 1) / block_.rows;
    std::vector<Owned<maskforge_mask>> parts;
    for (auto first = row_start_.begin(); row_start_.end() - first > height; first += height) {
      std::vector<int64_t> starts(first, first + height + 1);
      for (int64_t& start : starts) start -= *first;
      parts.push_back(make(maskforge_mask_destroy, maskforge_mask_create,
                           maskforge_shape{rows, shape_.cols}, block_, starts.data(),
                           columns_.data() + *first));
    }
    return parts;
  }

 private:
  maskforge_shape shape_{};
  maskforge_shape block_;
  std::vector<int64_t> row_start_;
  std::vector<int32_t> columns_;
  std::vector<int32_t> slots_;
};

inline const maskforge_library* library_for(const at::Device& device) {
  static std::mutex mutex;
  // It is never destroyed, since at exit the driver may be gone.
  static auto& libraries = *new std::map<std::string, maskforge_library*>;
  const std::lock_guard lock(mutex);
  const std::string name = device.is_cpu() ? "cpu" : device.str();
  maskforge_library*& library = libraries[name];
  if (library == nullptr) {
    maskforge_library_options options{};
    options.struct_size = sizeof options;
    options.device = name.c_str();
    check(maskforge_library_create(&options, &library));
  }
  return library;
}

// It is found by name, so that this library needs neither CUDA's headers nor libtorch_cuda.
inline void* current_stream(const at::Device& device) {
  if (device.is_cpu()) return nullptr;
  static const auto get = [] {
    void* const cuda = ::dlopen("libtorch_cuda.so", RTLD_LAZY | RTLD_NOLOAD);
    void* const found = ::dlsym(cuda, "aoti_torch_get_current_cuda_stream");
    return reinterpret_cast<int32_t (*)(int32_t, void**)>(found);
  }();
  void* stream = nullptr;
  TORCH_CHECK(get != nullptr && get(device.index(), &stream) == 0,
              "maskforge: PyTorch gives no stream for ", device);
  return stream;
}

// Aligned as packed weights and workspaces must be.
inline at::Tensor aligned_bytes(size_t size, const at::Device& device) {
  constexpr int64_t kAlignment = 256;
  const auto length = static_cast<int64_t>(size);
  const at::Tensor memory = at::empty({length + kAlignment}, at::dtype(at::kByte).device(device));
  const auto start =
      static_cast<int64_t>(-reinterpret_cast<uintptr_t>(memory.data_ptr()) % kAlignment);
  return memory.narrow(0, start, length);
}

// The forward pass of one layer.
class Kernel {
 public:
  // `settings` are members of a JSON object, and `operands` the names of what `launch` takes.
  Kernel(const at::Device& device, const std::string& settings,
         const std::vector<Owned<maskforge_mask>>& masks, const std::string& operands)
      : device_(device) {
    std::vector<const maskforge_mask*> handles;
    for (const auto& mask : masks) handles.push_back(mask.get());
    layer_ = make(maskforge_layer_destroy, maskforge_layer_create, library_for(device),
                  (R"({"passes": ["forward"], )" + settings + "}").c_str(), handles.data(),
                  handles.size());
    binding_ = make(maskforge_binding_destroy, maskforge_layer_bind, layer_.get(), "forward",
                    (operands + " stream workspace workspace_bytes").c_str());
  }

  void set_slots(const maskforge_mask* mask, const std::vector<int32_t>& slots) {
    check(maskforge_layer_set_masks(layer_.get(), &mask, 1, slots.data()));
  }

  void pack(const maskforge_quantized_values& values) {
    weights_ = make(maskforge_weights_destroy, maskforge_layer_pack_quantized, layer_.get(),
                    &values, nullptr);
  }
  const maskforge_weights* weights() const { return weights_.get(); }

  void launch(std::vector<maskforge_operand> operands) const {
    const size_t own = operands.size();
    operands.resize(own + 3);
    size_t bytes = 0;
    check(maskforge_binding_get_workspace_bytes(binding_.get(), operands.data(), &bytes));
    const at::Tensor workspace = bytes == 0 ? at::Tensor() : aligned_bytes(bytes, device_);
    operands[own].pointer = current_stream(device_);
    operands[own + 1].pointer = bytes == 0 ? nullptr : workspace.data_ptr();
    operands[own + 2].integer = static_cast<int64_t>(bytes);
    check(maskforge_binding_launch(binding_.get(), operands.data()));
  }

 private:
  at::Device device_;
  Owned<maskforge_layer> layer_{nullptr, maskforge_layer_destroy};
  Owned<maskforge_binding> binding_{nullptr, maskforge_binding_destroy};
  Owned<maskforge_weights> weights_{nullptr, maskforge_weights_destroy};
};

}  // namespace maskforge::libtorch
