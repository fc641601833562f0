#include "runtime/os/shared_library.h"

#include <dlfcn.h>
#include <link.h>

namespace maskforge {

SharedLibrary::SharedLibrary(std::string_view what, std::span<const std::string> names,
                             std::string_view remedy) {
  std::string first_error;
  for (const std::string& name : names) {
    handle_ = ::dlopen(name.c_str(), RTLD_NOW | RTLD_LOCAL);
    name_ = name;
    if (handle_ != nullptr) return;
    if (first_error.empty()) first_error = ::dlerror();
  }
  fail("cannot load {} ({}); {}", what, printable(first_error), remedy);
}

void* SharedLibrary::symbol(const char* name) const {
  void* const address = ::dlsym(handle_, name);
  if (address == nullptr) fail("{} has no {}, so it is too old", printable(name_), name);
  return address;
}

std::filesystem::path file_holding(const void* address) {
  Dl_info info{};
  link_map* file = nullptr;
  if (::dladdr1(address, &info, reinterpret_cast<void**>(&file), RTLD_DL_LINKMAP) == 0) return {};
  // The program itself has no name here, and `info` has only the word that it was started by.
  std::error_code ignored;
  return std::filesystem::canonical(*file->l_name == '\0' ? "/proc/self/exe" : file->l_name,
                                    ignored);
}

}  // namespace maskforge
