#include "runtime/cuda/replay.h"

#include <utility>

#include "runtime/cuda/executable.h"

namespace maskforge::cuda {
namespace {

using Event = std::shared_ptr<CUevent_st>;

Event make_event(const Context& context) {
  CUevent event = nullptr;
  check(driver().cuEventCreate(&event, CU_EVENT_DEFAULT), "cuEventCreate");
  return context.own(event, driver().cuEventDestroy);
}

class GraphReplay final : public Replay {
 public:
  GraphReplay(std::shared_ptr<const Context> context, const Executable& executable,
              std::span<const Call> calls)
      : context_(std::move(context)),
        stream_(make_stream(*context_)),
        start_(make_event(*context_)),
        stop_(make_event(*context_)),
        launches_(static_cast<double>(calls.size())) {
    check(driver().cuStreamBeginCapture(stream_.get(), CU_STREAM_CAPTURE_MODE_THREAD_LOCAL),
          "cuStreamBeginCapture");
    std::exception_ptr failure;
    try {
      for (const Call& call : calls) launch_unretained(executable, call, stream_.get());
    } catch (const Error&) {
      failure = std::current_exception();
    }
    CUgraph captured = nullptr;
    const CUresult ended = driver().cuStreamEndCapture(stream_.get(), &captured);
    const auto graph = context_->own(captured, driver().cuGraphDestroy);
    if (failure) std::rethrow_exception(failure);
    check(ended, "cuStreamEndCapture");
    CUgraphExec instance = nullptr;
    check(driver().cuGraphInstantiateWithFlags(&instance, captured, 0), "cuGraphInstantiate");
    graph_ = context_->own(instance, driver().cuGraphExecDestroy);
  }

  // The first launch also uploads the graph, which adds over a microsecond to each of its kernels.
  double time_us() override {
    constexpr double kLongUs = 50;
    const Context::Scope scope(*context_);
    const double us = launch();
    return std::exchange(uploaded_, true) || us > kLongUs ? us : launch();
  }

 private:
  double launch() {
    check(driver().cuEventRecord(start_.get(), stream_.get()), "cuEventRecord");
    check(driver().cuGraphLaunch(graph_.get(), stream_.get()), "cuGraphLaunch");
    check(driver().cuEventRecord(stop_.get(), stream_.get()), "cuEventRecord");
    check(driver().cuEventSynchronize(stop_.get()), "cuEventSynchronize");
    float milliseconds = 0;
    check(driver().cuEventElapsedTime(&milliseconds, start_.get(), stop_.get()),
          "cuEventElapsedTime");
    return 1000 * milliseconds / launches_;
  }

  std::shared_ptr<const Context> context_;
  OwnedStream stream_;
  Event start_;
  Event stop_;
  double launches_;
  std::shared_ptr<CUgraphExec_st> graph_;
  bool uploaded_ = false;
};

}  // namespace

std::unique_ptr<Replay> record_graph(const std::shared_ptr<const Context>& context,
                                     const Executable& executable, std::span<const Call> calls) {
  const Context::Scope scope(*context);
  return std::make_unique<GraphReplay>(context, executable, calls);
}

}  // namespace maskforge::cuda
