#include "support/needs.h"

#include <cstdlib>

#include "runtime/device.h"

namespace maskforge::test {

std::filesystem::path data_folder() {
  const char* const folder = std::getenv("MASKFORGE_TEST_DATA");
  return folder == nullptr ? "" : folder;
}

std::string missing_need(const std::vector<std::string>& arguments) {
  for (const std::string& argument : arguments) {
    if (argument.starts_with("[data]") && data_folder().empty())
      return "MASKFORGE_TEST_DATA is unset";
    try {
      if (argument.starts_with("[gpu]")) open_device("cuda");
    } catch (const Error& error) {
      return error.what();
    }
  }
  return "";
}

}  // namespace maskforge::test
