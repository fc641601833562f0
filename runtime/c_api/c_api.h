// What the files of the C API share: the handles, and the crossing of errors and structs.
#pragma once

#include <algorithm>
#include <cstring>

#include "base/basics.h"
#include "maskforge/maskforge.h"
#include "maskforge/maskforge_c.h"

// NOLINTBEGIN(readability-identifier-naming)
struct maskforge_mask {
  maskforge::Mask mask;
  std::int64_t entries = 0;
};

struct maskforge_library {
  maskforge::Library library;
  std::string device;
};
// NOLINTEND(readability-identifier-naming)

namespace maskforge::c_api {

// Keeps the message of the exception being handled for this thread, and returns its status.
maskforge_status record_error() noexcept;

template <class Action>
maskforge_status guarded(Action action) noexcept {
  try {
    action();
    return MASKFORGE_OK;
  } catch (...) {
    return record_error();
  }
}

template <class T>
T& required(T* pointer, std::string_view name) {
  if (pointer == nullptr) refuse("{} is null", name);
  return *pointer;
}

// Puts a new handle, with the members that `make` returns, into `*out`.
template <class Handle, class Make>
maskforge_status create(Handle** out, Make make) {
  return guarded([&] {
    Handle*& place = required(out, "the place for the new handle");
    place = new Handle{make()};
  });
}

// The size that a caller's struct declares. Refuses one that no release has had.
std::size_t declared_size(const void* given, std::string_view name);

// A caller's struct as this release has it. Fields that an older caller lacks are zero, and those
// that only a newer one has must be.
template <class Struct>
Struct read_struct(const Struct* given, std::string_view name) {
  const std::size_t size = declared_size(given, name);
  if (size == sizeof(Struct)) return *given;
  const auto* const bytes = reinterpret_cast<const char*>(given);
  const std::size_t known = std::min(size, sizeof(Struct));
  if (std::any_of(bytes + known, bytes + size, [](char byte) { return byte != 0; })) {
    refuse("{} sets a field that maskforge {} does not have", name, version());
  }
  Struct own{};
  std::memcpy(&own, bytes, known);
  return own;
}

template <class Struct>
Struct read_struct_or_defaults(const Struct* given, std::string_view name) {
  return given == nullptr ? Struct{} : read_struct(given, name);
}

// Fills as much of a caller's struct as it declares, with zeros in fields that this release lacks.
template <class Struct>
void write_struct(Struct* to, Struct own) {
  own.struct_size = declared_size(to, "the struct to fill");
  std::memset(to, 0, own.struct_size);
  std::memcpy(to, &own, std::min(own.struct_size, sizeof(Struct)));
}

template <class T>
std::vector<T> items_of(const T* first, std::size_t count, std::string_view name) {
  if (count > 0) required(first, name);
  return {first, first + count};
}

inline std::string text_or_empty(const char* text) { return text == nullptr ? "" : text; }

DType dtype_from(i32 number);

template <class T>
std::optional<T> unless_zero(T value) {
  return value == T{} ? std::nullopt : std::optional(value);
}

void describe(const std::vector<KernelInfo>& kernels, std::size_t index,
              maskforge_kernel_info* info);

}  // namespace maskforge::c_api
