// Serves a model's layers from a tuned database, in one CUDA graph, and checks them against a dense
// product on the host.
//
//   maskforge tune FOLDER --grid --block 32 --batch 128,4096 --db model.db
//   model_in_graph FOLDER model.db

#include <cuda_runtime.h>
#include <maskforge/maskforge.h>

#include <algorithm>
#include <bit>
#include <chrono>
#include <cmath>
#include <cstdio>
#include <random>

namespace {

using Clock = std::chrono::steady_clock;
using Bf16 = std::uint16_t;

constexpr std::int64_t kBlock = 32;
constexpr std::int64_t kMostTokens = 4096;
// Tokens repeat with this period, which keeps the dense product on the host short.
constexpr std::int64_t kDistinctTokens = 13;

void check(cudaError_t status) {
  if (status != cudaSuccess) throw std::runtime_error(cudaGetErrorString(status));
}

double microseconds_since(Clock::time_point start) {
  return std::chrono::duration<double, std::micro>(Clock::now() - start).count();
}

float widen(Bf16 value) { return std::bit_cast<float>(std::uint32_t{value} << 16); }

std::vector<Bf16> random_values(std::int64_t count) {
  static std::minstd_rand generator;
  std::uniform_real_distribution<float> uniform(-1, 1);
  std::vector<Bf16> values(count);
  for (Bf16& value : values) value = std::bit_cast<std::uint32_t>(uniform(generator)) >> 16;
  return values;
}

std::shared_ptr<Bf16> device_array(std::int64_t count) {
  Bf16* memory = nullptr;
  check(cudaMalloc(&memory, count * sizeof(Bf16)));
  return {memory, cudaFree};
}

// A layer with random weights and inputs.
struct Layer {
  maskforge::LinearLayer kernel;
  std::int64_t n = kernel.mask().shape().rows;
  std::int64_t k = kernel.mask().shape().cols;
  std::vector<Bf16> dense = random_values(n * k);  // pack() ignores what lies outside the mask
  std::vector<Bf16> tokens = random_values(kDistinctTokens * k);
  maskforge::Weights weights = kernel.pack({dense.data(), maskforge::DType::bf16, {n, k}});
  maskforge::Workspace workspace = kernel.make_workspace();
  std::shared_ptr<Bf16> x = device_array(kMostTokens * k);
  std::shared_ptr<Bf16> y = device_array(kMostTokens * n);

  void upload_inputs() const {
    std::vector<Bf16> all(kMostTokens * k);
    for (std::size_t i = 0; i < all.size(); ++i) all[i] = tokens[i % tokens.size()];
    check(cudaMemcpy(x.get(), all.data(), all.size() * sizeof(Bf16), cudaMemcpyHostToDevice));
  }

  void run(std::int64_t batch, cudaStream_t stream) const {
    kernel.run({.x = x.get(), .weights = weights, .y = y.get(), .batch = batch}, workspace, stream);
  }

  std::vector<double> dense_product() const {
    std::vector<double> sums(kDistinctTokens * n);
    for (std::int64_t row = 0; row < n; ++row) {
      std::vector<float> masked(k);
      for (const std::int64_t block : kernel.mask().columns(row / kBlock)) {
        std::transform(&dense[row * k + block * kBlock], &dense[row * k + block * kBlock] + kBlock,
                       &masked[block * kBlock], widen);
      }
      for (std::int64_t token = 0; token < kDistinctTokens; ++token) {
        double sum = 0;
        for (std::int64_t col = 0; col < k; ++col)
          sum += masked[col] * widen(tokens[token * k + col]);
        sums[token * n + row] = sum;
      }
    }
    return sums;
  }

  // Each output may be off by its rounding to bf16, and a little for the f32 sums.
  bool is_right(std::int64_t batch) const {
    std::vector<Bf16> actual(batch * n);
    check(cudaMemcpy(actual.data(), y.get(), actual.size() * sizeof(Bf16), cudaMemcpyDeviceToHost));
    const std::vector<double> expected = dense_product();
    for (std::size_t i = 0, at = 0; i < actual.size();
         ++i, at = at + 1 == expected.size() ? 0 : at + 1) {
      if (!(std::abs(widen(actual[i]) - expected[at]) <= std::abs(expected[at]) / 256 + 1e-3))
        return false;
    }
    return true;
  }
};

std::vector<Layer> request_layers(const maskforge::Library& library, const char* folder) {
  std::vector<Layer> layers;
  std::vector<double> times;
  for (const auto& file : std::filesystem::directory_iterator(folder)) {
    const auto mask = maskforge::Mask::load(file, {.block = {kBlock, kBlock}, .grid = true});
    const auto start = Clock::now();
    const auto kernel =
        library.linear(mask, {.dtype = maskforge::DType::bf16, .batches = {128, 4096}});
    times.push_back(microseconds_since(start) / 1000);
    layers.push_back({kernel});
    layers.back().upload_inputs();
  }
  if (layers.empty()) throw std::runtime_error("the folder has no masks");
  std::ranges::sort(times);
  std::printf("%zu requests: median %.2f ms, longest %.2f ms\n", times.size(),
              times[times.size() / 2], times.back());
  return layers;
}

bool run_in_graph(const std::vector<Layer>& layers, std::int64_t batch, cudaStream_t stream) {
  cudaGraph_t graph = nullptr;
  cudaGraphExec_t instance = nullptr;
  check(cudaStreamBeginCapture(stream, cudaStreamCaptureModeGlobal));
  for (const Layer& layer : layers) layer.run(batch, stream);
  check(cudaStreamEndCapture(stream, &graph));
  check(cudaGraphInstantiate(&instance, graph));
  for (const Layer& layer : layers)
    check(cudaMemsetAsync(layer.y.get(), 0xff, batch * layer.n * sizeof(Bf16), stream));
  check(cudaGraphLaunch(instance, stream));
  check(cudaStreamSynchronize(stream));
  check(cudaGraphExecDestroy(instance));
  check(cudaGraphDestroy(graph));
  return std::ranges::all_of(layers, [&](const Layer& layer) { return layer.is_right(batch); });
}

// What one launch outside a graph costs the host.
double launch_microseconds(const std::vector<Layer>& layers, std::int64_t batch,
                           cudaStream_t stream) {
  std::vector<double> times;
  for (int round = 0; round < 21; ++round) {
    const auto start = Clock::now();
    for (const Layer& layer : layers) layer.run(batch, stream);
    times.push_back(microseconds_since(start) / static_cast<double>(layers.size()));
    check(cudaStreamSynchronize(stream));
  }
  std::ranges::sort(times);
  return times[times.size() / 2];
}

}  // namespace

int main(int argc, char** argv) try {
  if (argc != 3) throw std::runtime_error("usage: model_in_graph FOLDER DATABASE");
  const maskforge::Library library({.database = argv[2], .on_miss = maskforge::MissPolicy::fail});
  const std::vector<Layer> layers = request_layers(library, argv[1]);
  cudaStream_t stream = nullptr;
  check(cudaStreamCreate(&stream));
  for (const int batch : {128, 4096}) {
    if (!run_in_graph(layers, batch, stream)) throw std::runtime_error("an output is wrong");
    std::printf("batch %d: all outputs match the dense product; a launch takes the host %.2f us\n",
                batch, launch_microseconds(layers, batch, stream));
  }
  check(cudaStreamDestroy(stream));
} catch (const std::exception& error) {
  std::fprintf(stderr, "%s\n", error.what());
  return 1;
}
