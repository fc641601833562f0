#include "tuner/builder.h"

#include "runtime/cpu/cores.h"

namespace maskforge {

Builder::Builder(Target target, const Compiler& compiler, int threads)
    : target_(std::move(target)), compiler_(compiler) {
  if (threads == 0) threads = cpu::usable_cores();
  for (int i = 0; i < threads; ++i) {
    threads_.emplace_back([this](const std::stop_token& stop) { work(stop); });
  }
}

std::future<Program> Builder::build(const Problem& problem, const Config& config, Binding binding) {
  std::packaged_task<Program()> task([this, problem, config, binding] {
    std::shared_lock sharing(cores_, std::defer_lock);
    if (target_.is_cpu()) sharing.lock();
    Program program{make_plan(problem, target_, config, binding)};
    for (const KernelLaunch* kernel : program.plan.kernels()) {
      program.binaries.push_back(
          binary_for(*kernel, binding == Binding::live || problem.operation->is_chained()));
    }
    return program;
  });
  std::future<Program> program = task.get_future();
  const std::scoped_lock lock(mutex_);
  queue_.push_back(std::move(task));
  wake_.notify_one();
  return program;
}

void Builder::work(const std::stop_token& stop) {
  std::unique_lock lock(mutex_);
  while (wake_.wait(lock, stop, [this] { return !queue_.empty(); }) && !stop.stop_requested()) {
    std::packaged_task<Program()> task = std::move(queue_.front());
    queue_.pop_front();
    lock.unlock();
    task();
    lock.lock();
  }
}

// A baked source belongs to one problem, so only live ones are worth keeping.
Binary Builder::binary_for(const KernelLaunch& kernel, bool keep) {
  const std::string& arch = target_.arch;
  const std::string key = compiler_.binary_key(kernel.source, arch);
  std::shared_future<Bytes> code = std::async(std::launch::deferred, [this, kernel, arch] {
    ++compiles_;
    return compiler_.compile(kernel, arch).code;
  });
  if (keep) {
    const std::scoped_lock lock(mutex_);
    code = binaries_.try_emplace(key, code).first->second;
  }
  return {key, code.get()};
}

}  // namespace maskforge
