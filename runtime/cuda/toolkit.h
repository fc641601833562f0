#pragma once

#include "runtime/os/shared_library.h"

namespace maskforge::cuda {

// Opens a library of the CUDA Toolkit, such as "libnvrtc.so". The file that `variable` names, if
// it is set, is the only one tried. Otherwise the newest major version that the driver can run is
// sought on the loader's path, in $CUDA_HOME, in $CUDA_PATH, in /usr/local/cuda, and where the
// build found CUDA.
SharedLibrary open_toolkit_library(std::string_view what, std::string_view stem,
                                   const char* variable);

}  // namespace maskforge::cuda
