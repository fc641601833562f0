// The hidden commands that maskforge starts for itself.

#include "cli/tune/tune_setup.h"
#include "runtime/engine/tune_request.h"
#include "tuner/worker/worker.h"

namespace maskforge::cli {
namespace {

struct WorkerFlags {
  std::string device;
};

struct NoFlags {};

void answer_tune_request(const Environment& environment) {
  end_with_parent(::getppid());  // a fork of the parent would keep the channel open
  Channel channel = Channel::to_parent();
  const std::optional<Bytes> message = channel.receive();
  if (!message) return;
  std::string failure;
  try {
    const TuneRequest request = TuneRequest::decode(*message);
    std::vector<TuneJob> jobs;
    for (const i64 batch : buckets(request.batches))
      jobs.push_back({request.name, {request.operation, batch}});
    const std::array devices{open_worker_device(environment, request.device)};
    tune(devices, *Store::open_to_write(request.database), jobs, {});
  } catch (const std::exception& error) {
    failure = error.what();
  }
  channel.send(bytes_of(failure));
}

}  // namespace

void add_internal_commands(const Command& root, const Environment& environment) {
  const Command worker = root.hidden_command(kWorkerCommand);
  auto& flags = worker.on_run<WorkerFlags>([&environment](const WorkerFlags& given) {
    Channel channel = Channel::to_parent();
    serve_orders(channel, *environment.open_device(given.device));
  });
  worker.required("device", "DEVICE", flags.device, "");
  root.hidden_command(kTuneRequestCommand).on_run<NoFlags>([&environment](NoFlags /*none*/) {
    answer_tune_request(environment);
  });
}

}  // namespace maskforge::cli
