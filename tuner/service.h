// Tuning what programs missed, as they miss it.
#pragma once

#include <stop_token>

#include "tuner/tuner.h"

namespace maskforge {

enum class JobStatus { tuned, cached, failed, stopped };
constexpr std::string_view noun_of(JobStatus /*any*/) { return "job status"; }

struct JobReport {
  Key key;
  std::vector<std::string> names;
  i64 requests = 0;
  std::string device;  // as Device::spec() names it
  JobStatus status = JobStatus::failed;
  int trials = 0;
  double seconds = 0;
  std::vector<Winner> winners;  // fastest first
  std::string error;
};

struct ServiceOptions {
  TuneOptions tuning;                     // its budget is for each job
  std::chrono::duration<double> poll{1};  // between looks at a database with nothing to do
  bool once = false;                      // return when there is nothing to take
  // Both are called one at a time, from any thread. A job is reported after its winners are stored.
  std::function<void(const JobReport&)> report;
  std::function<void(const std::string&)> note;
};

// Has each worker device take the misses of its kind of device, most requested first, until `stop`.
// A job that fails, or trouble with the database, is reported, and tried again later. Returns how
// many such failures there were.
i64 serve(const std::filesystem::path& database, std::span<const WorkerDevice> devices,
          const ServiceOptions& options, const std::stop_token& stop);

}  // namespace maskforge
