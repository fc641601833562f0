// Eight threads use one library at once: hits, misses, refreshes and launches, while a service in
// another process tunes what they miss. It is meant to be built with ThreadSanitizer.

#include <csignal>
#include <future>

#include "maskforge/patterns.h"
#include "runtime/layers/internal.h"
#include "simulator/device.h"
#include "support/problems.h"
#include "support/scratch.h"

namespace maskforge::test {
namespace {

constexpr int kThreads = 8;
constexpr int kMasks = 3;

Linear operation_of(int number) {
  return {patterns::uniform({64, 32}, {8, 8}, 0.4, number), LinearParameters{}};
}

bool is_tuned(const LinearLayer& layer) { return layer.kernels()[0].origin == Origin::tuned; }

void launch(const Device& device, int number, const LinearLayer& layer, const Weights& weights) {
  const Linear operation = operation_of(number);
  const PlacedProduct product(device, operation, 2);
  layer.run(product.operands(weights), layer.make_workspace());
  if (const std::string error = product.error(); !error.empty()) fail("{}", error);
}

void run(const std::string& command) {
  const Scratch scratch;
  const auto device = std::make_shared<SimulatedDevice>();
  const LibraryOptions options{.database = scratch / "kernels.db",
                               .miss_file = scratch / "misses.jsonl"};
  const Library library = Internal::library(std::make_shared<Engine>(device, options, command));
  const auto request = [&](int number) {
    const Linear operation = operation_of(number);
    return library.linear(operation.mask(), options_of(operation, {2}));
  };
  const auto pack = [&](int number, const LinearLayer& layer) {
    const Linear operation = operation_of(number);
    return PlacedProduct(*device, operation, 2).pack(layer);
  };
  const LinearLayer shared = request(0);
  const Weights shared_weights = pack(0, shared);
  Process service(
      {command, "serve", "--effort", "quick", "--poll", "0.05", "--db", options.database});

  const auto work = [&](int number) {
    LinearLayer own = request(number);
    const Weights weights = pack(number, own);
    const bool served = eventually([&] {
      launch(*device, 0, shared, shared_weights);
      launch(*device, 0, shared.refresh(), shared_weights);
      const LinearLayer again = request(number);
      launch(*device, number, again, pack(number, again));
      own = own.refresh();
      launch(*device, number, own, weights);
      return is_tuned(own) && is_tuned(again);
    });
    if (!served) fail("mask {} was never tuned", number);
  };
  std::vector<std::future<void>> threads;
  for (int i = 0; i < kThreads; ++i)
    threads.push_back(std::async(std::launch::async, work, 1 + i % kMasks));
  for (std::future<void>& thread : threads) thread.get();
  if (const Outcome end = service.end_with(SIGTERM); end.status != 0) fail("{}", end.err);
}

}  // namespace
}  // namespace maskforge::test

int main(int argc, char** argv) {
  try {
    if (argc != 2) maskforge::fail("usage: {} PATH_OF_MASKFORGE_SIMULATED", argv[0]);
    maskforge::test::run(argv[1]);
    return 0;
  } catch (const std::exception& error) {
    fmt::print(stderr, "{}\n", error.what());
    return 1;
  }
}
