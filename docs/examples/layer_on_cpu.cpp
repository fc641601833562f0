// Requests a layer on the CPU, tuning it if the database lacks it, and checks one product.
//
//   layer_on_cpu model.db

#include <maskforge/maskforge.h>

#include <cstdio>

int main(int argc, char** argv) try {
  using namespace maskforge;
  constexpr std::int64_t kSize = 200;
  constexpr std::int64_t kBlock = 10;
  const Library library(
      {.database = argc > 1 ? argv[1] : "", .device = "cpu", .on_miss = MissPolicy::tune});
  const Mask mask = patterns::uniform({kSize, kSize}, {kBlock, kBlock}, 0.2);
  const LinearLayer layer =
      library.linear(mask, {.dtype = DType::f32, .batches = {1}, .threads = 2});

  const std::vector<float> ones(kSize * kSize, 1);
  const Weights weights = layer.pack({ones.data(), DType::f32, {kSize, kSize}});
  const Workspace workspace = layer.make_workspace();
  std::vector<float> y(kSize);
  layer.run({.x = ones.data(), .weights = weights, .y = y.data(), .batch = 1}, workspace);

  // With ones everywhere, each output counts the stored values of its row.
  for (std::int64_t row = 0; row < kSize; ++row) {
    if (y[row] != static_cast<float>(mask.columns(row / kBlock).size() * kBlock)) return 1;
  }
  const KernelInfo& kernel = layer.kernels().front();
  std::printf("%s on %s: %.2f us\n", kernel.family.c_str(), library.device().c_str(),
              kernel.time_us.value_or(0));
} catch (const maskforge::Error& error) {
  std::fprintf(stderr, "%s\n", error.what());
  return 1;
}
