// Runs an AOTInductor package that takes one float32 matrix, and prints its first output.
//
// run_package PACKAGE ROWS COLUMNS [DEVICE] < numbers
#include <ATen/ops/empty.h>
#include <torch/csrc/inductor/aoti_package/model_package_loader.h>

#include <iomanip>
#include <iostream>
#include <span>

int main(int argc, char** argv) try {
  TORCH_CHECK(argc == 4 || argc == 5, "give PACKAGE ROWS COLUMNS [DEVICE]");
  const at::Tensor x = at::empty({std::stol(argv[2]), std::stol(argv[3])}, at::kFloat);
  for (float& value : std::span(x.data_ptr<float>(), x.numel())) std::cin >> value;
  TORCH_CHECK(std::cin, "standard input has fewer than ", x.numel(), " numbers");

  torch::inductor::AOTIModelPackageLoader package(argv[1]);
  const at::Device device(argc == 5 ? argv[4] : "cpu");
  const at::Tensor y = package.run({x.to(device)}).front().to(at::kCPU, at::kFloat).contiguous();
  for (const float value : std::span(y.data_ptr<float>(), y.numel()))
    std::cout << std::setprecision(9) << value << '\n';
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
