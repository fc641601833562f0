// Makes the call among guard bytes, and compares its outputs with the true ones.
#include <cmath>

#include "support/attention_call/random_call.h"

namespace maskforge::test {
namespace attention_call {

constexpr i64 kMargin = 1024;  // bytes around each buffer

void RandomCall::upload(A::Buffer buffer, ByteView bytes, std::uint8_t around) {
  Bytes image(bytes.size() + 2 * kMargin, around);
  std::ranges::copy(bytes, image.begin() + kMargin);
  void* const memory = memory_.emplace_back(device_.allocate(std::ssize(image))).get();
  device_.copy(memory, image.data(), std::ssize(image));
  call_.buffers[buffer] = static_cast<char*>(memory) + kMargin;
}

std::string RandomCall::output_error(A::Buffer buffer) const {
  const Tensor& tensor = tensors_[buffer];
  const i64 size = size_of(tensor.dtype);
  Bytes image(tensor.values.size() * size + 2 * kMargin);
  device_.copy(image.data(), static_cast<const char*>(call_.buffers[buffer]) - kMargin,
               std::ssize(image));
  for (i64 i = 0; i < std::ssize(tensor.values); ++i) {
    if (std::isnan(tensor.values[i])) continue;
    const double value = load_element(tensor.dtype, &image[kMargin], i);
    const bool is_near =
        value == tensor.values[i] || std::abs(value - tensor.values[i]) <= tensor.tolerances[i];
    if (std::isnan(tensor.tolerances[i]) ? !std::isnan(value) : !is_near) {
      return fmt::format("element {} (strides {}, {}, {}) is {}, but should be {} within {:.3g}", i,
                         tensor.strides[0], tensor.strides[1], tensor.strides[2], value,
                         tensor.values[i], tensor.tolerances[i]);
    }
    std::fill_n(&image[kMargin + i * size], size, kGuard);
  }
  return image == Bytes(image.size(), kGuard) ? kNoError : "it wrote outside its rows";
}

std::string RandomCall::error(const std::function<void(Call)>& launch) {
  for (int buffer = 0; buffer < std::ssize(tensors_); ++buffer) {
    const Tensor& tensor = tensors_[buffer];
    if (tensor.values.empty()) continue;
    const i64 size = size_of(tensor.dtype);
    const std::uint8_t filler = tensor.is_output ? kGuard : kNan;
    Bytes bytes(tensor.values.size() * size, filler);
    for (i64 i = 0; i < std::ssize(tensor.values); ++i) {
      const double unwritten = tensor.is_output && std::isnan(tensor.tolerances[i]) ? 0 : NAN;
      if (!std::isnan(tensor.values[i]))
        store_element(tensor.dtype, bytes.data(), i,
                      tensor.is_output ? unwritten : tensor.values[i]);
    }
    upload(static_cast<A::Buffer>(buffer), bytes, filler);
  }
  launch(call_);
  device_.synchronize();

  constexpr std::array kNames{"Q", "K", "V", "O", "dO", "dQ", "dK", "dV", "LSE", "dLSE"};
  std::string errors;
  for (int buffer = 0; buffer < std::ssize(tensors_); ++buffer) {
    if (!tensors_[buffer].is_output) continue;
    const std::string error = output_error(static_cast<A::Buffer>(buffer));
    if (!error.empty())
      errors += fmt::format("{}: {}; ", buffer == A::kDsinks ? "dSinks" : kNames[buffer], error);
  }
  if (errors.empty()) return kNoError;
  constexpr std::array kForms{"whole", "padded", "packed"};
  errors += fmt::format("{} sequences of at most {}x{}:", kForms[static_cast<int>(form_)],
                        queries_.most, keys_.most);
  for (i64 i = 0; i < sequences_; ++i)
    errors += fmt::format(" {}x{}", queries_.lengths[i], keys_.lengths[i]);
  return errors;
}

}  // namespace attention_call

std::string attention_error(const Device& device, const Attention& operation,
                            const std::function<void(Call)>& launch, Random& random) {
  return attention_call::RandomCall(device, operation, random).error(launch);
}

}  // namespace maskforge::test
