#include "problem/linear.h"

#include <algorithm>
#include <nlohmann/json.hpp>

#include "problem/dtype.h"
#include "problem/linear_reference.h"
#include "problem/mask_ops.h"
#include "problem/target.h"

namespace maskforge {

LinearParameters LinearParameters::parse(std::string_view json) {
  LinearParameters parsed;
  try {
    const auto fields = nlohmann::json::parse(json).get<nlohmann::json::object_t>();
    for (const auto& [key, value] : fields) {
      if (key == "dtype") {
        parsed.dtype = parse_name<DType>(value.get<std::string>());
      } else if (key == "bias") {
        parsed.bias = value;
      } else if (key == "activation") {
        parsed.activation = parse_name<Activation>(value.get<std::string>());
      } else if (key == "residual") {
        parsed.residual = value;
      } else if (key == "sm_limit") {
        parsed.sm_limit = value;
      } else if (key == "threads") {
        parsed.threads = value;
      } else if (key == "tf32") {
        parsed.tf32 = value;
      } else {
        refuse("the linear operation has no parameter {}", excerpt(key));
      }
    }
  } catch (const nlohmann::json::exception& error) {
    refuse("bad parameters {}: {}", excerpt(json), error.what());
  }
  return parsed;
}

Linear::Linear(Mask mask, const LinearParameters& options)
    : mask_(std::move(mask)), options_(options) {
  // A small matrix may sit in one ragged block, but the padding must not take the memory.
  constexpr i64 kLargestPaddedSide = 4096;
  const Shape shape = mask_.shape();
  const Shape block = mask_.block();
  if (block.rows > std::max(2 * shape.rows, kLargestPaddedSide) ||
      block.cols > std::max(2 * shape.cols, kLargestPaddedSide)) {
    refuse("blocks of {} are far larger than the {} matrix; use a smaller block", to_string(block),
           to_string(shape));
  }
  if (options.sm_limit < 0) refuse("the SM limit is {}; use 0 for all SMs", options.sm_limit);
  if (options.threads < 0 || options.threads > kMaxThreads) {
    refuse("the thread count is {}; use up to {}, or 0 for all cores", options.threads,
           kMaxThreads);
  }
  if (options.tf32 && options.dtype != DType::f32) {
    refuse("tf32 applies to the type f32, not to {}", name_of(options.dtype));
  }
}

std::string Linear::parameters() const {
  nlohmann::json json{{"dtype", name_of(options_.dtype)}};
  if (options_.bias) json["bias"] = true;
  if (options_.activation != Activation::none) json["activation"] = name_of(options_.activation);
  if (options_.residual) json["residual"] = true;
  if (options_.sm_limit != 0) json["sm_limit"] = options_.sm_limit;
  if (options_.threads != 0) json["threads"] = options_.threads;
  if (options_.tf32) json["tf32"] = true;
  return json.dump();
}

std::vector<Layout> Linear::layouts() const {
  const std::scoped_lock lock(mutex_);
  if (layouts_.empty()) layouts_ = useful_layouts(mask_, options_.dtype, options_.tf32);
  return layouts_;
}

const StoredMask& Linear::stored(Layout layout) const {
  const std::scoped_lock lock(mutex_);
  if (!stored_.contains(layout)) stored_.emplace(layout, stored_mask(mask_, layout));
  return stored_.at(layout);
}

TestCase Linear::test_case(i64 batch) const { return linear_test_case(mask_, options_, batch); }

double Linear::flop(i64 batch) const {
  return 2 * static_cast<double>(batch) * static_cast<double>(stored_values(mask_));
}

double Linear::bytes(i64 batch) const {
  std::vector<bool> used(mask_.grid().cols);
  for (const i32 col : mask_.columns()) used[col] = true;
  const i64 inputs =
      std::min(mask_.shape().cols, std::count(used.begin(), used.end(), true) * mask_.block().cols);
  const i64 outputs = mask_.shape().rows * (options_.residual ? 2 : 1);
  return static_cast<double>(stored_values(mask_) + batch * (inputs + outputs)) *
         size_of(options_.dtype);
}

}  // namespace maskforge
