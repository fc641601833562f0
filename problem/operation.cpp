#include "problem/operation.h"

#include <bit>
#include <nlohmann/json.hpp>
#include <set>

#include "base/limits.h"
#include "problem/mask/mask_codec.h"

namespace maskforge {

Call Operation::sizes(const Call& call) const {
  const i64 batch = batch_of(call);
  if (batch < 0 || batch > kMaxBatch)
    refuse("a workspace's batch is {}, but must be from 0 to {}", batch, kMaxBatch);
  return {.scalars = {batch}};
}

Bytes encode_operation(const Operation& operation) {
  using nlohmann::json;
  json masks = json::array();
  for (const Mask& mask : operation.masks()) masks.push_back(json::binary(encode_mask(mask)));
  return json::to_cbor(json::array({operation.name(), operation.parameters(), masks}));
}

std::shared_ptr<const Operation> decode_operation(ByteView bytes) {
  const auto parts = nlohmann::json::from_cbor(bytes.begin(), bytes.end());
  std::vector<Mask> masks;
  for (const auto& mask : parts.at(2)) masks.push_back(decode_mask(mask.get_binary()));
  return make_operation(parts.at(0).get<std::string>(), parts.at(1).get<std::string>(), masks);
}

std::vector<i64> buckets(std::span<const i64> batches) {
  if (batches.empty()) refuse("no batch size was given");
  std::set<i64> rounded;
  for (const i64 batch : batches) {
    if (batch < 1 || batch > kMaxTuningBatch) {
      refuse("a batch to tune for must be from 1 to {}, not {}", kMaxTuningBatch, batch);
    }
    rounded.insert(static_cast<i64>(std::bit_ceil(static_cast<u64>(batch))));
  }
  return {rounded.begin(), rounded.end()};
}

}  // namespace maskforge
