#pragma once

#include <filesystem>

#include "base/basics.h"

namespace maskforge {

// A library opened at run time. It is never closed: NVIDIA's libraries leave threads and exit
// handlers behind.
class SharedLibrary {
 public:
  // Opens the first that loads; if none does, the error names `what` and gives `remedy`.
  SharedLibrary(std::string_view what, std::span<const std::string> names, std::string_view remedy);

  template <class Function>
  void find(Function*& function, const char* name) const {
    function = reinterpret_cast<Function*>(symbol(name));
  }

 private:
  void* symbol(const char* name) const;

  std::string name_;
  void* handle_ = nullptr;
};

// The library or program that holds an address.
std::filesystem::path file_holding(const void* address);

}  // namespace maskforge
