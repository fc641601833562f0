#include <future>

#include "runtime/cuda/replay.h"
#include "runtime/internal.h"
#include "runtime/shared_library.h"
#include "support/catch.h"
#include "support/problems.h"
#include "support/scratch.h"

namespace maskforge::test {
namespace {

using cuda::check;
using cuda::driver;

struct OnGpu {
  Scratch scratch;
  std::shared_ptr<Device> device = open_device("cuda");
  Linear operation{Mask::uniform({1024, 768}, {32, 32}, 0.15),
                   {DType::f16, true, Activation::gelu, true}};

  LinearLayer request(MissPolicy on_miss = MissPolicy::heuristic) const {
    LinearOptions options = options_of(operation, {1, 128, 4096});
    options.compact = true;
    const LibraryOptions library{.database = scratch / "kernels.db", .on_miss = on_miss};
    return Internal::library(std::make_shared<Engine>(device, library, program_path("maskforge")))
        .linear(operation.mask(), options);
  }
};

// A graph of one layer's launches, on a stream of its own.
class Graph {
 public:
  Graph(const cuda::Context& context, const LinearLayer& layer, const LinearOperands& operands)
      : stream_(cuda::make_stream(context)) {
    CUgraph graph = nullptr;
    CUgraphExec instance = nullptr;
    check(driver().cuStreamBeginCapture(stream_.get(), CU_STREAM_CAPTURE_MODE_GLOBAL), "capture");
    for (int i = 0; i < 20; ++i) layer.run(operands, {}, stream_.get());
    check(driver().cuStreamEndCapture(stream_.get(), &graph), "end capture");
    check(driver().cuGraphInstantiateWithFlags(&instance, graph, 0), "instantiate");
    driver().cuGraphDestroy(graph);
    instance_ = context.own(instance, driver().cuGraphExecDestroy);
  }

  void replay() const { check(driver().cuGraphLaunch(instance_.get(), stream_.get()), "replay"); }

 private:
  cuda::OwnedStream stream_;
  std::shared_ptr<CUgraphExec_st> instance_;
};

}  // namespace

TEST_CASE_METHOD(OnGpu, "a tuned layer is right at any batch and alignment", "[gpu]") {
  const LinearLayer layer = request(MissPolicy::tune);
  CHECK(layer.kernels().back().origin == Origin::tuned);
  for (const i64 batch : {0, 1, 2, 127, 128, 129, 257, 1021, 4096, 4097, 9001}) {
    CAPTURE(batch);
    CHECK(product_error(*device, operation, layer, batch) == "");
    CHECK(product_error(*device, operation, layer, batch,
                        {.offset = 1, .padding = 3, .residual_in_y = true}) == "");
  }
  for (const Entry& entry : Store::open_to_read(scratch / "kernels.db")->entries()) {
    for (const Trial& trial :
         Store::open_to_read(scratch / "kernels.db")->trials(entry.key, generator_version())) {
      CAPTURE(trial.config, trial.message);
      CHECK(trial.status == TrialStatus::ok);
    }
  }
}

TEST_CASE_METHOD(OnGpu, "first launches in two graphs replay at once, bit for bit", "[gpu]") {
  const i64 batch = GENERATE(1, 100, 3000);
  const LinearLayer layer = request();
  const PlacedProduct first(*device, operation, batch);
  const PlacedProduct second(*device, operation, batch);
  const Weights weights = first.pack(layer);
  const auto context = std::make_shared<cuda::Context>(0);
  const cuda::Context::Scope scope(*context);
  const std::array graphs{Graph(*context, layer, first.operands(weights)),
                          Graph(*context, layer, second.operands(weights))};
  for (int i = 0; i < 10; ++i) graphs.at(i % 2).replay();
  CHECK(first.error() == "");
  CHECK((first.output() == second.output()));
}

TEST_CASE_METHOD(OnGpu, "threads without a context can launch", "[gpu]") {
  const LinearLayer layer = request();
  std::vector<std::future<std::string>> errors;
  for (const i64 batch : {1, 50, 700, 4096}) {
    errors.push_back(std::async(std::launch::async, [&, batch] {
      return product_error(*device, operation, layer, batch);
    }));
  }
  for (auto& error : errors) CHECK(error.get() == "");
  CHECK_FALSE(cuda::current_device());
}

TEST_CASE_METHOD(OnGpu, "a library works in its caller's own context", "[gpu]") {
  const LinearLayer in_primary = request();
  CUresult (*create)(CUcontext*, unsigned, CUdevice) = nullptr;
  CUresult (*destroy)(CUcontext) = nullptr;
  const SharedLibrary library("the driver", std::array{std::string("libcuda.so.1")}, "");
  library.find(create, "cuCtxCreate_v2");
  library.find(destroy, "cuCtxDestroy_v2");
  CUcontext own = nullptr;
  check(create(&own, 0, 0), "cuCtxCreate");
  {
    const OnGpu other;
    CHECK(product_error(*other.device, operation, other.request(), 300) == "");
    CHECK(product_error(*device, operation, in_primary, 300) == "");
  }
  check(destroy(own), "cuCtxDestroy");
}

TEST_CASE_METHOD(OnGpu, "host memory is refused, and values may be on the device", "[gpu]") {
  const LinearLayer layer = request();
  const PlacedProduct product(*device, operation, 4);
  const Bytes values = operation.test_case(4).weights(Layout::bsr).pattern;
  const Memory on_device = device->allocate(std::ssize(values));
  device->copy(on_device.get(), values.data(), std::ssize(values));
  const Weights weights =
      layer.pack({on_device.get(), DType::f16, {layer.mask().blocks(), 32, 32}});
  LinearOperands operands = product.operands(weights);
  layer.run(operands);
  CHECK(product.error() == "");
  operands.x = values.data();
  CHECK_REFUSED(layer.run(operands), "x is in host memory");
}

}  // namespace maskforge::test
