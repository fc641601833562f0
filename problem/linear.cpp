#include "problem/linear.h"

#include <algorithm>
#include <limits>
#include <nlohmann/json.hpp>

#include "problem/dtype.h"
#include "problem/linear_reference.h"
#include "problem/mask_ops.h"
#include "problem/target.h"
#include "problem/transposed.h"

namespace maskforge {
namespace {

int count_of(const std::string& key, const nlohmann::json& value) {
  if (!value.is_number_unsigned() || value.get<u64>() > std::numeric_limits<int>::max())
    refuse("the parameter {} is {}, which is no count", key, excerpt(value.dump()));
  return value.get<int>();
}

// W's BSR values as a live operation's caller holds them. Spare blocks are NaN.
Bytes values_in_place(const Linear& operation, const Bytes& values) {
  const auto [rows, cols] = operation.mask().block();
  const i64 size = size_of(operation.options().dtype);
  Bytes placed = values;
  placed.resize(operation.in_place().capacity * rows * cols * size, 0xff);
  for (i64 block = 0; block < std::ssize(operation.block_index()); ++block) {
    for (i64 i = 0; i < rows * cols; ++i) {
      const i64 to = (operation.block_index()[block] * cols + i % cols) * rows + i / cols;
      std::copy_n(&values[(block * rows * cols + i) * size], size, &placed[to * size]);
    }
  }
  return placed;
}

}  // namespace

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
        parsed.sm_limit = count_of(key, value);
      } else if (key == "threads") {
        parsed.threads = count_of(key, value);
      } else if (key == "tf32") {
        parsed.tf32 = value;
      } else if (key == "live") {
        parsed.live = value;
      } else if (key == "f32_gradient") {
        parsed.f32_gradient = value;
      } else {
        refuse("the linear operation has no parameter {}", excerpt(key));
      }
    }
  } catch (const nlohmann::json::exception& error) {
    refuse("bad parameters {}: {}", excerpt(json), error.what());
  }
  return parsed;
}

std::string LinearParameters::to_json() const {
  nlohmann::json json{{"dtype", name_of(dtype)}};
  if (bias) json["bias"] = true;
  if (activation != Activation::none) json["activation"] = name_of(activation);
  if (residual) json["residual"] = true;
  if (sm_limit != 0) json["sm_limit"] = sm_limit;
  if (threads != 0) json["threads"] = threads;
  if (tf32) json["tf32"] = true;
  if (live) json["live"] = true;
  if (f32_gradient) json["f32_gradient"] = true;
  return json.dump();
}

void LinearParameters::check(const Mask& mask) const {
  // A small matrix may sit in one ragged block, but the padding must not take the memory.
  constexpr i64 kLargestPaddedSide = 4096;
  const Shape shape = mask.shape();
  const Shape block = mask.block();
  if (block.rows > std::max(2 * shape.rows, kLargestPaddedSide) ||
      block.cols > std::max(2 * shape.cols, kLargestPaddedSide)) {
    refuse("blocks of {} are far larger than the {} matrix; use a smaller block", to_string(block),
           to_string(shape));
  }
  if (sm_limit < 0) refuse("the SM limit is {}; use 0 for all SMs", sm_limit);
  if (threads < 0 || threads > kMaxThreads) {
    refuse("the thread count is {}; use up to {}, or 0 for all cores", threads, kMaxThreads);
  }
  if (tf32 && dtype != DType::f32)
    refuse("tf32 applies to the type f32, not to {}", name_of(dtype));
  if (live && (activation != Activation::none || residual)) {
    refuse("a live layer fuses only a bias; leave out the activation and the residual");
  }
  if (f32_gradient && !(live && size_of(dtype) == 2)) {
    refuse("an f32 gradient applies to live layers in f16 or bf16");
  }
}

Linear::Linear(const Mask& mask, const LinearParameters& options)
    : Linear(mask, options, {mask.blocks()}) {}

Linear::Linear(const Mask& mask, const LinearParameters& options, InPlace values)
    : given_{mask}, mask_(mask), shape_(mask.shape()), options_(options), in_place_(values) {
  options.check(mask);
  if (!values.transposed) return;
  Transposed turned = transposed(mask);
  mask_ = turned.mask;
  shape_ = mask_.shape();
  block_index_ = std::move(turned.block_index);
}

std::string Linear::name() const {
  return std::string(in_place_.transposed ? kTransposedName : kName);
}

std::vector<Layout> Linear::layouts() const {
  if (options_.live) return {Layout::bsr};
  const std::scoped_lock lock(mutex_);
  if (layouts_.empty()) layouts_ = useful_layouts(mask_, options_.dtype, options_.tf32);
  return layouts_;
}

const StoredMask& Linear::stored(Layout layout) const {
  const std::scoped_lock lock(mutex_);
  if (!stored_.contains(layout)) stored_.emplace(layout, stored_mask(mask_, layout));
  return stored_.at(layout);
}

TestCase Linear::test_case(i64 batch) const {
  TestCase test = linear_test_case(mask_, options_, batch);
  if (options_.live) {
    test.weights = [values = values_in_place(*this, test.weights(Layout::bsr).pattern)](Layout) {
      return TestInput{kW, values, std::ssize(values)};
    };
  }
  return test;
}

double Linear::flop(i64 batch) const {
  return 2 * static_cast<double>(batch) * static_cast<double>(stored_values(mask_));
}

double Linear::bytes(i64 batch) const {
  const i64 inputs = used_extent(mask_).cols;
  const i64 outputs = mask_.shape().rows * (options_.residual ? 2 : 1);
  return static_cast<double>(stored_values(mask_) + batch * (inputs + outputs)) *
         size_of(options_.dtype);
}

}  // namespace maskforge
