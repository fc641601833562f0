// Runs f32 layers of a PyTorch checkpoint with their tuned kernels, and never compiles. It reads
// rows of numbers from standard input, puts a ReLU between the layers, and prints the result.
//
//   maskforge tune model.safetensors --device cpu --batch 1 --db model.db
//   checkpoint_on_cpu model.db model.safetensors:0.weight model.safetensors:2.weight < x.txt

#include <maskforge/maskforge.h>

#include <algorithm>
#include <cstdio>
#include <iostream>

#include "checkpoint.h"

namespace {

// The tensor X.bias beside FILE:X.weight. Empty if there is none.
std::vector<char> bias_of(const std::string& layer, std::int64_t outputs) {
  const std::size_t colon = layer.rfind(':');
  if (colon == std::string::npos || !layer.ends_with("weight")) return {};
  const std::string name = layer.substr(colon + 1, layer.rfind("weight") - colon - 1) + "bias";
  std::vector<char> bytes = Checkpoint(layer.substr(0, colon)).read({name});
  if (!bytes.empty() && bytes.size() != outputs * sizeof(float))
    throw maskforge::InputError(name + " must have an f32 for each output");
  return bytes;
}

}  // namespace

int main(int argc, char** argv) try {
  using namespace maskforge;
  if (argc < 3) throw InputError("usage: checkpoint_on_cpu DATABASE FILE:TENSOR...");
  const Library library({.database = argv[1], .device = "cpu", .on_miss = MissPolicy::fail});

  std::vector<float> x;
  for (float value = 0; std::cin >> value;) x.push_back(value);
  for (int i = 2; i < argc; ++i) {
    const SparseMatrix matrix = SparseMatrix::load(argv[i]);
    const auto [outputs, inputs] = matrix.mask().shape();
    const std::vector<char> bias = bias_of(argv[i], outputs);
    const LinearLayer layer =
        library.linear(matrix.mask(), {.dtype = DType::f32, .bias = !bias.empty()});
    const Weights weights = layer.pack(matrix.values());

    const std::int64_t batch = std::ssize(x) / inputs;
    std::vector<float> y(batch * outputs);
    layer.run({.x = x.data(),
               .weights = weights,
               .bias = bias.empty() ? nullptr : bias.data(),
               .y = y.data(),
               .batch = batch},
              layer.make_workspace());
    if (i + 1 < argc) {
      for (float& value : y) value = std::max(value, 0.0F);
    }
    x = std::move(y);
  }
  for (const float value : x) std::printf("%.9g\n", value);
} catch (const std::exception& error) {
  std::fprintf(stderr, "%s\n", error.what());
  return 1;
}
