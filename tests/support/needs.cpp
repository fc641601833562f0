#include "support/needs.h"

#include <fnmatch.h>

#include <cstdlib>

#include "runtime/device.h"

namespace maskforge::test {
namespace {

// Also one that cannot be opened: its tests must then fail.
bool has_gpu() {
  try {
    if (local_devices().front() != "cpu") return true;
  } catch (const Error&) {
    return true;
  }
  const char* const visible = std::getenv("CUDA_VISIBLE_DEVICES");
  if (visible != nullptr && (*visible == '\0' || *visible == '-')) return false;
  const auto is_gpu = [](const std::filesystem::directory_entry& file) {
    return ::fnmatch("nvidia[0-9]*", file.path().filename().c_str(), 0) == 0;
  };
  return std::ranges::any_of(std::filesystem::directory_iterator("/dev"), is_gpu);
}

}  // namespace

std::filesystem::path data_folder() {
  const char* const folder = std::getenv("MASKFORGE_TEST_DATA");
  return folder == nullptr ? "" : folder;
}

std::string missing_need(const std::vector<std::string>& arguments) {
  for (const std::string& argument : arguments) {
    if (argument.starts_with("[data]") && data_folder().empty())
      return "MASKFORGE_TEST_DATA is unset";
    if (argument.starts_with("[gpu]") && !has_gpu()) return "this machine has no GPU";
  }
  return "";
}

}  // namespace maskforge::test
