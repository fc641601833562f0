#include <future>

#include "maskforge/patterns.h"
#include "runtime/cuda/memory.h"
#include "runtime/layers/internal.h"
#include "runtime/os/shared_library.h"
#include "support/catch.h"
#include "support/problems.h"
#include "support/scratch.h"

namespace maskforge::test {
namespace {

using cuda::address_of;
using cuda::check;
using cuda::driver;

template <class Function>
Function* driver_function(const char* name) {
  Function* function = nullptr;
  SharedLibrary("the driver", std::array{std::string("libcuda.so.1")}, "").find(function, name);
  return function;
}

// A caller's context and stream, and a product for it to launch.
struct Caller {
  Scratch scratch;
  std::shared_ptr<Device> device = open_device("cuda:0");
  std::shared_ptr<cuda::Context> context = std::make_shared<cuda::Context>(0);
  cuda::Context::Scope scope{*context};
  cuda::OwnedStream stream = cuda::make_stream(*context);
  Linear operation{patterns::uniform({512, 512}, {32, 32}, 0.2), {Arithmetic{DType::f16}}};
  PlacedProduct product{*device, operation, 256};

  // With a device of its own, so that all it loads goes with it.
  Library library() const { return Library({.database = scratch / "kernels.db"}); }

  LinearLayer request() const {
    return library().linear(operation.mask(), options_of(operation, {256}));
  }

  // In the mode that forbids the most, which is PyTorch's.
  std::shared_ptr<CUgraphExec_st> capture(const std::function<void()>& body) const {
    check(driver().cuStreamBeginCapture(stream.get(), CU_STREAM_CAPTURE_MODE_GLOBAL), "capture");
    CHECK_NOTHROW(body());
    CUgraph graph = nullptr;
    check(driver().cuStreamEndCapture(stream.get(), &graph), "cuStreamEndCapture");
    CUgraphExec instance = nullptr;
    check(driver().cuGraphInstantiateWithFlags(&instance, graph, 0), "instantiate");
    driver().cuGraphDestroy(graph);
    return context->own(instance, driver().cuGraphExecDestroy);
  }

  void replay(const std::shared_ptr<CUgraphExec_st>& graph) const {
    check(driver().cuGraphLaunch(graph.get(), stream.get()), "cuGraphLaunch");
    check(driver().cuStreamSynchronize(stream.get()), "cuStreamSynchronize");
  }

  // Keeps the stream busy for a while, and sets `ended` then.
  void stall(std::atomic<bool>& ended) const {
    const auto wait = [](void* flag) {
      std::this_thread::sleep_for(std::chrono::milliseconds(300));
      *static_cast<std::atomic<bool>*>(flag) = true;
    };
    check(driver().cuLaunchHostFunc(stream.get(), wait, &ended), "cuLaunchHostFunc");
  }
};

}  // namespace

TEST_CASE_METHOD(Caller, "layers come and go during a capture", "[gpu][capture]") {
  const auto policy = GENERATE(std::launch::deferred, std::launch::async);
  CAPTURE(policy == std::launch::async);
  const LinearLayer layer = request();
  const Weights weights = product.pack(layer);
  const Workspace workspace = layer.make_workspace();
  const auto graph = capture([&] {
    std::async(policy, [&] {
      const Library other = library();
      const Mask mask = patterns::uniform({512, 512}, {64, 64}, 0.3, 7);
      other.live_linear(mask, {.batches = {256}}).make_workspace();
      other.linear(mask, {.batches = {256}}).make_workspace();
      const LinearLayer dense = other.linear(patterns::uniform({1024, 768}, {2, 2}, 0.9),
                                             {.dtype = DType::f32, .batches = {4096}});
      if (dense.kernels()[0].family != "cublas") fail("cuBLASLt was not loaded");
      dense.make_workspace();
    }).get();
    layer.run(product.operands(weights), workspace, stream.get());
  });
  replay(graph);
  CHECK(product.error() == kNoError);
}

TEST_CASE_METHOD(Caller, "another thread packs and sets a mask during a capture",
                 "[gpu][capture]") {
  const LinearLayer layer = request();
  const Workspace workspace = layer.make_workspace();
  LiveLinear live = library().live_linear(operation.mask(), {.batches = {256}});
  const auto graph = capture([&] {
    const Weights weights = std::async(std::launch::async, [&] {
                              live.set_mask(patterns::uniform({512, 512}, {32, 32}, 0.1));
                              return product.pack(layer);
                            }).get();
    layer.run(product.operands(weights), workspace, stream.get());
  });
  replay(graph);
  CHECK(product.error() == kNoError);
}

TEST_CASE_METHOD(Caller, "a graph keeps its kernels and weights, and no longer", "[gpu][capture]") {
  std::weak_ptr<void> memory;
  std::shared_ptr<CUgraphExec_st> graph;
  {
    const LinearLayer layer = request();
    const Weights weights = product.pack(layer);
    const Workspace workspace = layer.make_workspace();
    memory = cuda::owner_of(weights.data());
    graph = capture([&] { layer.run(product.operands(weights), workspace, stream.get()); });
  }
  device->synchronize();
  REQUIRE_FALSE(memory.expired());
  const void* const address = memory.lock().get();
  replay(graph);
  CHECK(product.error() == kNoError);

  graph.reset();
  const auto range_of = driver_function<decltype(cuMemGetAddressRange)>("cuMemGetAddressRange_v2");
  CHECK(eventually([&] {
    device->synchronize();
    CUdeviceptr start = 0;
    return memory.expired() && range_of(&start, nullptr, address_of(address)) != CUDA_SUCCESS;
  }));
}

TEST_CASE_METHOD(Caller, "a layer may go while its launches are queued", "[gpu][capture]") {
  static std::atomic<bool> ended;
  ended = false;
  std::optional<LinearLayer> layer = request();
  const Weights weights = product.pack(*layer);
  const Workspace workspace = layer->make_workspace();
  stall(ended);
  layer->run(product.operands(weights), workspace, stream.get());
  layer.reset();
  CHECK(ended);
  CHECK(product.error() == kNoError);
}

TEST_CASE_METHOD(Caller, "synchronising waits for the caller's streams", "[gpu][capture]") {
  static std::atomic<bool> ended;
  device->synchronize();
  ended = false;
  stall(ended);
  device->synchronize();
  CHECK(ended);
}

TEST_CASE_METHOD(Caller, "packing in the capturing thread is refused", "[gpu][capture]") {
  const LinearLayer layer = request();
  check(driver().cuStreamBeginCapture(stream.get(), CU_STREAM_CAPTURE_MODE_GLOBAL), "capture");
  const std::string error = error_of<Error>([&] { product.pack(layer); });
  CUgraph graph = nullptr;
  driver().cuStreamEndCapture(stream.get(), &graph);
  CHECK_CONTAINS(error, "before the capture begins");
}

TEST_CASE_METHOD(Caller, "operands may be allocated within a graph", "[gpu][capture]") {
  constexpr std::size_t kBytes = 256 * 512 * 2;
  const auto allocate = driver_function<decltype(cuMemAllocAsync)>("cuMemAllocAsync");
  const auto release = driver_function<decltype(cuMemFreeAsync)>("cuMemFreeAsync");
  const LinearLayer layer = request();
  const Weights weights = product.pack(layer);
  const Workspace workspace = layer.make_workspace();
  const Bytes on_host(kBytes);
  const auto graph = capture([&] {
    LinearOperands operands = product.operands(weights);
    const CUdeviceptr given = address_of(operands.x);
    operands.x = on_host.data();
    CHECK_REFUSED(layer.run(operands, workspace, stream.get()), "x is in host memory");
    CUdeviceptr x = 0;
    check(allocate(&x, kBytes, stream.get()), "cuMemAllocAsync");
    check(driver().cuMemcpyAsync(x, given, kBytes, stream.get()), "cuMemcpyAsync");
    operands.x = reinterpret_cast<const void*>(x);  // NOLINT(performance-no-int-to-ptr)
    layer.run(operands, workspace, stream.get());
    check(release(x, stream.get()), "cuMemFreeAsync");
  });
  replay(graph);
  CHECK(product.error() == kNoError);
}

}  // namespace maskforge::test
