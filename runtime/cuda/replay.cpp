#include "runtime/cuda/replay.h"

#include <atomic>
#include <chrono>
#include <cmath>
#include <future>
#include <utility>

#include "runtime/cuda/executable.h"
#include "runtime/cuda/nvml.h"

namespace maskforge::cuda {
namespace {

using Event = std::shared_ptr<CUevent_st>;

Event make_event(const Context& context) {
  CUevent event = nullptr;
  check(driver().cuEventCreate(&event, CU_EVENT_DEFAULT), "cuEventCreate");
  return context.own(event, driver().cuEventDestroy);
}

double seconds_between(const Event& start, const Event& stop) {
  check(driver().cuEventSynchronize(stop.get()), "cuEventSynchronize");
  float milliseconds = 0;
  check(driver().cuEventElapsedTime(&milliseconds, start.get(), stop.get()), "cuEventElapsedTime");
  return milliseconds / 1e3;
}

// A thread of its own feeds the device, since a reading of the counter may take milliseconds.
class GraphLoad final : public Load {
 public:
  struct Batch {
    CUgraphExec graph;
    CUstream stream;
    i64 replays;
    double launches;  // of all those
  };

  // The context must be current.
  GraphLoad(const Context& context, Batch batch)
      : counter_(current_device().value_or(0)),
        feeder_(std::async(std::launch::async, [this, &context, batch] { feed(context, batch); })) {
  }
  GraphLoad(const GraphLoad&) = delete;
  GraphLoad& operator=(const GraphLoad&) = delete;
  ~GraphLoad() override { stops_ = true; }

  Reading read_after(double seconds) override {
    using Seconds = std::chrono::duration<double>;
    if (feeder_.wait_for(Seconds(seconds)) == std::future_status::ready) feeder_.get();  // throws
    const double joules = counter_.joules();
    const Seconds now = std::chrono::steady_clock::now().time_since_epoch();
    const std::scoped_lock lock(mutex_);
    return {now.count(), joules, launches_, launch_seconds_};
  }

 private:
  // The next batch is in the queue while this one is waited for.
  void feed(const Context& context, const Batch& batch) {
    const Context::Scope scope(context);
    std::array ends{make_event(context), make_event(context), make_event(context)};
    for (i64 queued = 1; !stops_; ++queued) {
      std::ranges::rotate(ends, ends.begin() + 1);
      for (i64 i = 0; i < batch.replays; ++i)
        check(driver().cuGraphLaunch(batch.graph, batch.stream), "cuGraphLaunch");
      check(driver().cuEventRecord(ends[2].get(), batch.stream), "cuEventRecord");
      if (queued < std::ssize(ends)) continue;
      const double seconds = seconds_between(ends[0], ends[1]);
      const std::scoped_lock lock(mutex_);
      launches_ += batch.launches;
      launch_seconds_ += seconds;
    }
    check(driver().cuStreamSynchronize(batch.stream), "cuStreamSynchronize");
  }

  EnergyCounter counter_;
  std::mutex mutex_;
  double launches_ = 0;
  double launch_seconds_ = 0;
  std::atomic<bool> stops_ = false;
  std::future<void> feeder_;  // last, since its destructor waits for the thread
};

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

  std::unique_ptr<Load> sustain() override {
    constexpr double kBatchUs = 10'000;
    const Context::Scope scope(*context_);
    const double replays = std::ceil(kBatchUs / std::max(launch() * launches_, 1.0));
    return std::make_unique<GraphLoad>(
        *context_,
        GraphLoad::Batch{graph_.get(), stream_.get(), std::llround(replays), replays * launches_});
  }

 private:
  double launch() {
    check(driver().cuEventRecord(start_.get(), stream_.get()), "cuEventRecord");
    check(driver().cuGraphLaunch(graph_.get(), stream_.get()), "cuGraphLaunch");
    check(driver().cuEventRecord(stop_.get(), stream_.get()), "cuEventRecord");
    return 1e6 * seconds_between(start_, stop_) / launches_;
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
