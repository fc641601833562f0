#include "runtime/cuda/toolkit.h"

#include <cstdlib>

#include "runtime/cuda/driver.h"

namespace maskforge::cuda {

SharedLibrary open_toolkit_library(std::string_view what, std::string_view stem,
                                   const char* variable) {
  const std::string remedy = fmt::format(
      "install the CUDA Toolkit, 12 or later, or set {} to the library's path", variable);
  if (const char* const path = std::getenv(variable); path != nullptr && *path != '\0') {
    return {what, std::vector<std::string>{path}, remedy};
  }
  std::vector<std::string> folders{""};
  for (const char* name : {"CUDA_HOME", "CUDA_PATH"}) {
    if (const char* const home = std::getenv(name))
      folders.push_back(fmt::format("{}/lib64/", home));
  }
  folders.insert(folders.end(), {"/usr/local/cuda/lib64/", MASKFORGE_CUDA_LIBRARY_DIR "/"});

  std::vector<std::string> names;
  for (const int major :
       driver_version() / 1000 == 12 ? std::vector{12, 13} : std::vector{13, 12}) {
    for (const std::string& folder : folders)
      names.push_back(fmt::format("{}{}.{}", folder, stem, major));
  }
  return {what, names, remedy};
}

}  // namespace maskforge::cuda
