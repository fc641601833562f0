// The hidden commands that maskforge starts for itself.

#include "cli/tune/tune_setup.h"
#include "runtime/engine/tune_request.h"
#include "tuner/worker/worker.h"

namespace maskforge::cli {
namespace {

struct WorkerFlags : Command {
  const std::string& device = required("device", "DEVICE", "");
};

void work(const WorkerFlags& flags) {
  Channel channel = Channel::to_parent();
  serve_orders(channel, *flags.environment().open_device(flags.device));
}

void answer_tune_request(const Command& command) {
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
    const std::array devices{open_worker_device(command, request.device)};
    tune(devices, *Store::open_to_write(request.database), jobs, {});
  } catch (const std::exception& error) {
    failure = error.what();
  }
  channel.send(bytes_of(failure));
}

}  // namespace

void add_internal_commands(const Command& root) {
  root.add(kWorkerCommand, "", work);
  root.add(kTuneRequestCommand, "", answer_tune_request);
}

}  // namespace maskforge::cli
