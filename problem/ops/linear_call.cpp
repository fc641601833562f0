// The operands of the linear products, and their checks.
#include <bit>
#include <cmath>

#include "base/dtype.h"
#include "problem/ops/weight_gradient.h"

namespace maskforge {
namespace {

using L = Linear;

// The scales of FP8 operands.
void check_scales(const Linear& operation, const Region& x, const Region& y,
                  const OperandChecks& check, Call& call) {
  const i64 batch = call.scalars[L::kBatch];
  const auto region = [&](const char* name, i64 length, L::Buffer buffer, L::Scalar slot) {
    const i64 stride = call.scalars[slot] = check.stride(name, call.scalars[slot], batch, batch);
    return check.matrix(name, call.buffers[buffer], {ceil_div(length, L::kFp8Group), batch}, stride,
                        DType::f32);
  };
  const Region x_scales =
      region("x_scales", operation.shape().cols, L::kXScales, L::kXScalesStride);
  check.apart("y", y, "x_scales", x_scales);
  if (!operation.options().fp8_output) return;
  const Region y_scales =
      region("y_scales", operation.shape().rows, L::kYScales, L::kYScalesStride);
  check.apart("y_scales", y_scales, "x_scales", x_scales);
  check.apart("y_scales", y_scales, "x", x);
  check.apart("y_scales", y_scales, "y", y);
}

// The operands of a norm and of RoPE. Each must be apart from the outputs that were added before
// it.
class FusedChecks {
 public:
  FusedChecks(const Linear& operation, const OperandChecks& check, Call& call, const Region& y)
      : operation_(operation), options_(operation.options()), check_(check), call_(call) {
    add_output("y", y);
  }

  void add_norm(const Region& normed) {
    if (options_.norms_x()) {
      add_output("normed", normed);
      input("x", L::kUnnormed, {batch(), operation_.shape().cols}, L::kUnnormedStride);
    }
    vector("norm_weight", L::kNormWeight, operation_.norm_length());
    if (options_.norm == Norm::layer) vector("norm_bias", L::kNormBias, operation_.norm_length());
  }

  void add_next_norm() {
    const i64 rows = operation_.shape().rows;
    add_output("weighted", check_.matrix("weighted", call_.buffers[L::kWeighted], {batch(), rows},
                                         rows, options_.dtype));
    add_output("y_statistics",
               statistics("y_statistics", L::kYStatistics, options_.next_norm, rows));
  }

  // Those that the product itself reads, and the rest of a deferred norm's.
  void add_inputs(const Region& x) {
    const auto [rows, cols] = operation_.shape();
    if (!options_.norms_x()) keep_apart("x", x, 1);
    if (options_.residual) input("residual", L::kResidual, {batch(), rows}, L::kResidualStride, 1);
    if (options_.bias) vector("bias", L::kBias, options_.bias_lines() * rows);
    if (options_.next_norm != Norm::none) vector("next_weight", L::kNextWeight, rows);
    if (options_.norm_deferred)
      keep_apart("x_statistics", statistics("x_statistics", L::kXStatistics, options_.norm, cols),
                 0);
  }

  void add_cache() {
    const i64 slots = call_.scalars[L::kCacheSlots];
    if (slots < 0 || slots > std::numeric_limits<i32>::max())
      refuse("run: cache_slots is {}, but must be from 0 to 2^31 - 1", slots);
    if (slots == 0) return;
    const i64 length = options_.rope_key_heads * operation_.head_size();
    for (const auto& [name, buffer] :
         {std::pair{"key_cache", L::kKeyCache}, {"value_cache", L::kValueCache}}) {
      add_output(name, check_.matrix(name, call_.buffers[buffer], {slots, length}, length,
                                     options_.dtype));
    }
    check_.pointer("slots", call_.buffers[L::kSlots], sizeof(i32));
  }

  void add_rope() {
    const i64 size = operation_.head_size();
    input("cos", L::kCos, {batch(), size}, L::kRopeStride);
    input("sin", L::kSin, {batch(), size}, L::kRopeStride);
    if (!options_.qk_norm) return;
    vector("q_weight", L::kQWeight, size);
    vector("k_weight", L::kKWeight, size);
  }

 private:
  i64 batch() const { return call_.scalars[L::kBatch]; }

  Region statistics(const char* name, L::Buffer buffer, Norm kind, i64 length) const {
    const i64 count = statistics_of(kind, length);
    return check_.matrix(name, call_.buffers[buffer], {batch(), count}, count, DType::f32);
  }

  void keep_apart(const char* name, const Region& input, std::size_t first_output) const {
    for (std::size_t i = first_output; i < count_; ++i)
      check_.apart(outputs_.at(i).first, outputs_.at(i).second, name, input);
  }

  void add_output(const char* name, const Region& output) {
    keep_apart(name, output, 0);
    outputs_.at(count_++) = {name, output};
  }

  void input(const char* name, L::Buffer buffer, Shape shape, L::Scalar slot,
             std::size_t first_output = 0) {
    const i64 stride = call_.scalars[slot] =
        check_.stride(slot == L::kRopeStride ? "rope" : name, call_.scalars[slot], shape.cols, 0);
    keep_apart(name, check_.matrix(name, call_.buffers[buffer], shape, stride, options_.dtype),
               first_output);
  }

  void vector(const char* name, L::Buffer buffer, i64 length) const {
    keep_apart(name,
               check_.matrix(name, call_.buffers[buffer], {1, length}, length, options_.dtype), 0);
  }

  const Linear& operation_;
  const LinearParameters& options_;
  const OperandChecks& check_;
  Call& call_;
  std::array<std::pair<const char*, Region>, 4> outputs_{};
  std::size_t count_ = 0;
};

// Refuses an operand that the layer would ignore.
void check_no_spare_operands(const LinearParameters& options, const Call& call) {
  const auto unless = [&](bool is_used, const char* need, std::initializer_list<L::Buffer> slots) {
    for (const L::Buffer slot : slots) {
      if (!is_used && call.buffers[slot] != nullptr)
        refuse("run: got an operand that needs {}", need);
    }
  };
  unless(options.experts > 0, "experts", {L::kEnds});
  unless(options.norms_x(), "a layer with a norm of X", {L::kUnnormed});
  unless(options.norm != Norm::none, "a layer with a norm", {L::kNormWeight});
  unless(options.norm == Norm::layer, "a layer with the norm 'layer'", {L::kNormBias});
  unless(!options.norm_deferred, "a norm that is not deferred", {L::kNormWeight, L::kNormBias});
  unless(options.norm_deferred, "a layer with norm_deferred", {L::kXStatistics});
  unless(options.next_norm != Norm::none, "a layer with a next_norm",
         {L::kNextWeight, L::kWeighted, L::kYStatistics});
  unless(options.rotates(), "a layer with rope_heads", {L::kCos, L::kSin});
  unless(options.qk_norm, "a layer with qk_norm", {L::kQWeight, L::kKWeight});
  unless(options.rotates() && call.scalars[L::kCacheSlots] != 0,
         "cache_slots, and a layer with rope_heads", {L::kSlots, L::kKeyCache, L::kValueCache});
}

void check_epsilon(i64 bits) {
  if (bits == kUnset) refuse("run: a norm needs its epsilon");
  const auto epsilon = std::bit_cast<double>(bits);
  if (!std::isnormal(static_cast<float>(epsilon)) || epsilon < 0)
    refuse("run: epsilon is {}, but must be positive and within the range of f32", epsilon);
}

}  // namespace

std::vector<Operand> Linear::operands() const {
  using enum Operand::Kind;
  const bool norms = options_.norms_x();
  const std::string x = in_place_.transposed ? "dy" : norms ? "normed" : "x";
  const std::string other = norms ? "x" : "normed";
  const std::string y = in_place_.transposed ? "dx" : "y";
  std::vector<Operand> all{{"batch", optional_scalar, kBatch},
                           {x, buffer, kX},
                           {x + "_stride", optional_scalar, kXStride},
                           {y, buffer, kY},
                           {y + "_stride", optional_scalar, kYStride},
                           {"bias", buffer, kBias},
                           {"residual", buffer, kResidual},
                           {"residual_stride", optional_scalar, kResidualStride},
                           {"x_scales", buffer, kXScales},
                           {"x_scales_stride", optional_scalar, kXScalesStride},
                           {"y_scales", buffer, kYScales},
                           {"y_scales_stride", optional_scalar, kYScalesStride},
                           {other, buffer, kUnnormed},
                           {other + "_stride", optional_scalar, kUnnormedStride},
                           {"norm_weight", buffer, kNormWeight},
                           {"norm_bias", buffer, kNormBias},
                           {"epsilon", optional_scalar, kEpsilon},
                           {"x_statistics", buffer, kXStatistics},
                           {"next_weight", buffer, kNextWeight},
                           {"weighted", buffer, kWeighted},
                           {"y_statistics", buffer, kYStatistics},
                           {"cos", buffer, kCos},
                           {"sin", buffer, kSin},
                           {"rope_stride", optional_scalar, kRopeStride},
                           {"q_weight", buffer, kQWeight},
                           {"k_weight", buffer, kKWeight},
                           {"slots", buffer, kSlots},
                           {"key_cache", buffer, kKeyCache},
                           {"value_cache", buffer, kValueCache},
                           {"cache_slots", scalar, kCacheSlots}};
  if (reads_in_place()) all.push_back({"values", buffer, kW});
  if (options_.experts > 0) all.push_back({"ends", buffer, kEnds});
  if (window_) ConvWindow::add_operands(all);
  return all;
}

i64 Linear::batch_of(const Call& call) const {
  return window_ ? window_->tuning_point(call.scalars[kBatch]) : call.scalars[kBatch];
}

bool Linear::check_call(Call& call, const OperandChecks& check) const {
  const auto& buffers = call.buffers;
  auto& scalars = call.scalars;
  const i64 rows = shape_.rows;
  const i64 cols = x_cols();
  const std::string_view x_name = in_place_.transposed ? "dy" : options_.norms_x() ? "normed" : "x";
  const std::string_view y_name = in_place_.transposed ? "dx" : "y";
  if (!window_) check.batch(scalars[kBatch]);
  if (!options_.bias) check.absent("bias", buffers[kBias]);
  if (!options_.residual) check.absent("residual", buffers[kResidual]);
  check_no_spare_operands(options_, call);
  if (options_.norm != Norm::none || options_.qk_norm) check_epsilon(scalars[kEpsilon]);
  const bool fp8 = options_.quantization == Quantization::fp8;
  if ((buffers[kXScales] != nullptr && !fp8) ||
      (buffers[kYScales] != nullptr && !options_.fp8_output))
    refuse("run: got scales for an operand that is not FP8; see quantization and fp8_output");
  if (!fp8) scalars[kXScalesStride] = 0;
  if (!options_.fp8_output) scalars[kYScalesStride] = 0;
  if (!options_.residual) scalars[kResidualStride] = kUnset;
  scalars[kXStride] = check.stride(x_name, scalars[kXStride], cols, options_.norms_x() ? cols : 0);
  scalars[kResidualStride] = check.stride("residual", scalars[kResidualStride], rows, 0);
  scalars[kYStride] = check.stride(y_name, scalars[kYStride], rows, rows);
  const i64 x_rows = window_ ? window_->check_call(call, check).source_pixels() : scalars[kBatch];
  const i64 batch = scalars[kBatch];
  if (batch == 0) return false;

  const DType dtype = options_.dtype;
  const i64 size = size_of(dtype);
  const Region y = check.matrix(y_name, buffers[kY], {batch, rows}, scalars[kYStride],
                                options_.fp8_output ? 1 : size);
  const Region x =
      check.matrix(x_name, buffers[kX], {x_rows, cols}, scalars[kXStride], fp8 ? 1 : size);
  check.apart(y_name, y, x_name, x);
  if (fp8) check_scales(*this, x, y, check, call);
  if (options_.bias) {
    const Shape biases{1, options_.bias_lines() * rows};
    check.apart(y_name, y, "the bias",
                check.matrix("bias", buffers[kBias], biases, scalars[kYStride], dtype));
  }
  if (options_.residual) {
    const Region residual = check.matrix("residual", buffers[kResidual], {batch, rows},
                                         scalars[kResidualStride], dtype);
    if (residual != y && overlap(y, residual))
      refuse("run: y overlaps the residual; they must be the same matrix or apart");
  }
  if (reads_in_place())
    check.values("values", buffers[kW], in_place_.capacity, mask_.block(), dtype);
  if (options_.experts > 0) check.pointer("ends", buffers[kEnds], sizeof(i32));
  const bool leaves = options_.next_norm != Norm::none;
  if (options_.norm == Norm::none && !options_.rotates() && !leaves) return true;
  FusedChecks fused(*this, check, call, y);
  if (options_.rotates()) fused.add_cache();
  if (leaves) fused.add_next_norm();
  if (options_.takes_norm()) fused.add_norm(x);
  if (options_.rotates()) fused.add_rope();
  fused.add_inputs(x);
  return true;
}

void Linear::prepare_on_host(const Call& call) const {
  const i64 count = call.scalars[kCacheSlots];
  if (!options_.rotates() || count == 0) return;
  for (const i32 slot :
       std::span(static_cast<const i32*>(call.buffers[kSlots]), call.scalars[kBatch])) {
    if (slot >= count) refuse("run: got the slot {}, but the cache has {}", slot, count);
  }
}

std::vector<Operand> WeightGradient::operands() const {
  using enum Operand::Kind;
  std::vector<Operand> all{{"batch", optional_scalar, kBatch},        {"x", buffer, kX},
                           {"x_stride", optional_scalar, kXStride},   {"dy", buffer, kDy},
                           {"dy_stride", optional_scalar, kDyStride}, {"dw", buffer, kDw},
                           {"accumulate", scalar, kAccumulate}};
  if (options_.experts > 0) all.push_back({"ends", buffer, kEnds});
  if (window_) ConvWindow::add_operands(all);
  return all;
}

i64 WeightGradient::batch_of(const Call& call) const {
  return window_ ? window_->tuning_point(call.scalars[kBatch]) : call.scalars[kBatch];
}

bool WeightGradient::check_call(Call& call, const OperandChecks& check) const {
  const auto& buffers = call.buffers;
  auto& scalars = call.scalars;
  const i64 rows = shape().rows;
  const i64 cols = x_cols();
  scalars[kXStride] = check.stride("x", scalars[kXStride], cols, 0);
  const i64 x_rows =
      window_ ? window_->check_call(call, check).source_pixels() : check.batch(scalars[kBatch]);
  const i64 batch = scalars[kBatch];
  scalars[kDyStride] = check.stride("dy", scalars[kDyStride], rows, 0);
  scalars[kAccumulate] = scalars[kAccumulate] != 0 ? 1 : 0;
  if (capacity() == 0) return false;
  const Region dw = check.values("dw", buffers[kDw], capacity(), mask_.block(), gradient_dtype());
  if (batch > 0) {
    const DType dtype = options_.dtype;
    check.apart("dw", dw, "x",
                check.matrix("x", buffers[kX], {x_rows, cols}, scalars[kXStride], dtype));
    check.apart("dw", dw, "dy",
                check.matrix("dy", buffers[kDy], {batch, rows}, scalars[kDyStride], dtype));
  }
  if (options_.experts > 0) check.pointer("ends", buffers[kEnds], sizeof(i32));
  return true;
}

}  // namespace maskforge
