#include "io/formats/pickle.h"

#include <algorithm>
#include <array>

#include "base/files.h"
#include "io/formats/npy.h"
#include "io/formats/safetensors.h"
#include "io/formats/zip.h"

namespace maskforge {

bool has_pickle_extension(const std::filesystem::path& path) {
  constexpr std::array kExtensions{".pt", ".pth", ".bin", ".ckpt", ".pkl", ".pickle"};
  return std::ranges::count(kExtensions, lower_case_extension(path)) > 0;
}

void check_not_pickled(ByteView file, const std::filesystem::path& path) {
  if (is_safetensors(file) || is_npy(file)) return;
  const bool bare = file.size() > 2 && file[0] == 0x80 && file[1] >= 2 && file[1] <= 5;
  // torch.save writes an archive whose first member is the pickle.
  const bool archived =
      is_zip(file) && text_of(file).substr(0, 512).find("/data.pkl") != std::string_view::npos;
  if (bare || archived || has_pickle_extension(path)) refuse("{}", kPickleAdvice);
}

}  // namespace maskforge
