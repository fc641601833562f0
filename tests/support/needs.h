// What tests with the tags [gpu] and [data] need of the machine.
#pragma once

#include <filesystem>
#include <string>
#include <vector>

namespace maskforge::test {

// Why the tests that these arguments select cannot run; empty if they can.
std::string missing_need(const std::vector<std::string>& arguments);

// The folder that MASKFORGE_TEST_DATA names; empty if it is unset.
std::filesystem::path data_folder();

}  // namespace maskforge::test
