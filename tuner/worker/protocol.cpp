#include "tuner/worker/protocol.h"

#include <nlohmann/json.hpp>

namespace maskforge {

using nlohmann::json;

Bytes encode(const Order& order) {
  json fields{{"bench", order.bench},     {"finished", order.finished},
              {"replays", order.replays}, {"cutoff_us", order.cutoff_us},
              {"energy", order.energy},   {"programs", json::array()}};
  if (order.problem) {
    fields["operation"] = json::binary(encode_operation(*order.problem->operation));
    fields["batch"] = order.problem->batch;
  }
  for (const Program& program : order.programs) {
    json binaries = json::array();
    for (const Binary& binary : program.binaries) {
      binaries.push_back(json::array({binary.key, json::binary(binary.code)}));
    }
    fields["programs"].push_back(json::array({json::binary(encode_plan(program.plan)), binaries}));
  }
  return json::to_cbor(fields);
}

Order decode_order(ByteView bytes) {
  const json fields = json::from_cbor(bytes.begin(), bytes.end());
  Order order{.bench = fields.at("bench"),
              .finished = fields.at("finished"),
              .replays = fields.at("replays"),
              .cutoff_us = fields.at("cutoff_us"),
              .energy = fields.at("energy")};
  if (fields.contains("operation")) {
    order.problem = {decode_operation(fields.at("operation").get_binary()), fields.at("batch")};
  }
  for (const json& parts : fields.at("programs")) {
    Program& program = order.programs.emplace_back(Program{decode_plan(parts.at(0).get_binary())});
    for (const json& binary : parts.at(1)) {
      program.binaries.push_back({binary.at(0), binary.at(1).get_binary()});
    }
  }
  return order;
}

Bytes encode(const Report& report) {
  json trials = json::array();
  for (const Trial& trial : report.trials) {
    trials.push_back(json::array({trial.status, trial.time_us.value_or(0), trial.message}));
    if (trial.energy) trials.back().push_back({trial.energy->joules, trial.energy->watts});
  }
  return json::to_cbor(json::array({report.error, trials, report.preparing}));
}

Report decode_report(ByteView bytes) {
  const json parts = json::from_cbor(bytes.begin(), bytes.end());
  Report report{.error = parts.at(0), .preparing = parts.at(2)};
  for (const json& fields : parts.at(1)) {
    Trial& trial =
        report.trials.emplace_back(Trial{.status = fields.at(0), .message = fields.at(2)});
    if (trial.status == TrialStatus::ok) trial.time_us = fields.at(1).get<double>();
    if (fields.size() > 3) trial.energy = Energy{fields[3].at(0), fields[3].at(1)};
  }
  return report;
}

}  // namespace maskforge
