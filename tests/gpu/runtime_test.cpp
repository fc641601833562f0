#include <future>

#include "maskforge/patterns.h"
#include "runtime/cuda/replay.h"
#include "runtime/layers/internal.h"
#include "runtime/os/shared_library.h"
#include "support/catch.h"
#include "support/problems.h"
#include "support/scratch.h"

namespace maskforge::test {
namespace {

using cuda::check;
using cuda::driver;

// A sparse layer, or one that is so full and fine that cuBLASLt serves it.
struct OnGpu {
  bool dense;
  Scratch scratch;
  std::shared_ptr<Device> device = open_device("cuda");
  Linear operation =
      dense
          ? Linear(patterns::uniform({1024, 768}, {2, 2}, 0.9),
                   {Arithmetic{DType::f32}, Epilogue{.bias = true, .activation = Activation::relu}})
          : Linear(patterns::uniform({1024, 768}, {32, 32}, 0.15),
                   {Arithmetic{DType::f16},
                    Epilogue{.bias = true, .activation = Activation::gelu, .residual = true}});

  explicit OnGpu(bool is_dense = false) : dense(is_dense) {}

  LinearLayer request(MissPolicy on_miss = MissPolicy::heuristic) const {
    LinearOptions options =
        options_of(operation, dense ? std::vector<i64>{4096} : std::vector<i64>{16, 4096});
    options.compact = !dense;
    const LibraryOptions library{.database = scratch / "kernels.db", .on_miss = on_miss};
    LinearLayer layer =
        Internal::library(std::make_shared<Engine>(device, library, program_path("maskforge")))
            .linear(operation.mask(), options);
    REQUIRE((layer.kernels().back().family == "cublas") == dense);
    return layer;
  }
};

// A graph of one layer's launches, on a stream of its own.
class Graph {
 public:
  Graph(const cuda::Context& context, const LinearLayer& layer, const LinearOperands& operands)
      : stream_(cuda::make_stream(context)), workspace_(layer.make_workspace()) {
    CUgraph graph = nullptr;
    CUgraphExec instance = nullptr;
    check(driver().cuStreamBeginCapture(stream_.get(), CU_STREAM_CAPTURE_MODE_GLOBAL), "capture");
    for (int i = 0; i < 20; ++i) layer.run(operands, workspace_, stream_.get());
    check(driver().cuStreamEndCapture(stream_.get(), &graph), "end capture");
    check(driver().cuGraphInstantiateWithFlags(&instance, graph, 0), "instantiate");
    driver().cuGraphDestroy(graph);
    instance_ = context.own(instance, driver().cuGraphExecDestroy);
  }

  void replay() const { check(driver().cuGraphLaunch(instance_.get(), stream_.get()), "replay"); }

 private:
  cuda::OwnedStream stream_;
  Workspace workspace_;
  std::shared_ptr<CUgraphExec_st> instance_;
};

}  // namespace

TEST_CASE_METHOD(OnGpu, "a tuned layer is right at any batch and alignment", "[gpu]") {
  const LinearLayer layer = request(MissPolicy::tune);
  CHECK(layer.kernels().back().origin == Origin::tuned);
  for (const i64 batch : {0, 1, 2, 127, 128, 129, 257, 1021, 4096, 4097, 9001}) {
    CAPTURE(batch);
    CHECK(product_error(*device, operation, layer, batch) == kNoError);
    CHECK(product_error(*device, operation, layer, batch,
                        {.offset = 1, .padding = 3, .residual_in_y = true}) == kNoError);
  }
  for (const Entry& entry : Store::open_to_read(scratch / "kernels.db")->entries()) {
    for (const Trial& trial :
         Store::open_to_read(scratch / "kernels.db")->trials(entry.key, generator_version())) {
      CAPTURE(trial.config, trial.message);
      CHECK(trial.status == TrialStatus::ok);
    }
  }
}

TEST_CASE("first launches in two graphs replay at once, bit for bit", "[gpu]") {
  const OnGpu gpu(GENERATE(false, true));
  const LinearLayer layer = gpu.request();
  const auto context = std::make_shared<cuda::Context>(0);
  const cuda::Context::Scope scope(*context);
  for (const i64 batch : {1, 3000}) {
    const PlacedProduct first(*gpu.device, gpu.operation, batch);
    const PlacedProduct second(*gpu.device, gpu.operation, batch);
    const Weights weights = first.pack(layer);
    const std::array graphs{Graph(*context, layer, first.operands(weights)),
                            Graph(*context, layer, second.operands(weights))};
    for (int i = 0; i < 10; ++i) graphs.at(i % 2).replay();
    CAPTURE(gpu.dense, batch);
    CHECK(first.error() == kNoError);
    CHECK((first.output() == second.output()));
  }
}

TEST_CASE_METHOD(OnGpu, "a graph stays valid while its layer is served and refreshed",
                 "[gpu][deployment]") {
  LinearLayer layer = request();
  const auto context = std::make_shared<cuda::Context>(0);
  const cuda::Context::Scope scope(*context);
  const PlacedProduct before(*device, operation, 3000);
  const Weights weights = before.pack(layer);
  const Graph graph(*context, layer, before.operands(weights));
  const Outcome served =
      run_maskforge({"serve", "--once", "--effort", "quick", "--db", scratch / "kernels.db"});
  CAPTURE(served.out, served.err);
  REQUIRE(served.status == 0);

  layer = layer.refresh();
  for (const KernelInfo& kernel : layer.kernels()) CHECK(kernel.origin == Origin::tuned);
  graph.replay();
  CHECK(before.error() == kNoError);
  const PlacedProduct after(*device, operation, 3000);
  const Workspace workspace = layer.make_workspace();
  layer.run(after.operands(weights), workspace);
  CHECK(after.error() == kNoError);
}

TEST_CASE("threads without a context can launch, aligned or not", "[gpu]") {
  const OnGpu gpu(GENERATE(false, true));
  const LinearLayer layer = gpu.request();
  std::vector<std::future<std::string>> errors;
  for (const i64 batch : {1, 50, 701, 4096}) {
    errors.push_back(std::async(std::launch::async, [&, batch] {
      return product_error(*gpu.device, gpu.operation, layer, batch,
                           {.offset = batch == 701 ? 1 : 0, .padding = batch % 2});
    }));
  }
  CAPTURE(gpu.dense);
  for (auto& error : errors) CHECK(error.get() == kNoError);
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
    CHECK(product_error(*other.device, operation, other.request(), 300) == kNoError);
    CHECK(product_error(*device, operation, in_primary, 300) == kNoError);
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
  CHECK(product.error() == kNoError);
  operands.x = values.data();
  CHECK_REFUSED(layer.run(operands), "x is in host memory");
}

}  // namespace maskforge::test
