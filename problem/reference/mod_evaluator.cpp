#include "problem/reference/mod_evaluator.h"

#include <algorithm>
#include <bit>
#include <cmath>

#include "base/dtype.h"

namespace maskforge {
namespace {

using Op = Mod::Op;
using Type = Mod::Type;

i64 wrapped(u64 bits) { return static_cast<i64>(bits); }

i64 floor_quotient(i64 a, i64 b) {
  if (b == 0 || b == -1) return wrapped(static_cast<u64>(a) * b);
  return a / b - (a % b != 0 && (a < 0) != (b < 0) ? 1 : 0);
}

i64 of_integers(Op op, i64 a, i64 b, int bits) {
  const u64 x = a;
  switch (op) {
    case Op::add:
      return wrapped(x + b);
    case Op::sub:
      return wrapped(x - b);
    case Op::mul:
      return wrapped(x * b);
    case Op::floordiv:
      return floor_quotient(a, b);
    case Op::mod:
      return wrapped(x - static_cast<u64>(floor_quotient(a, b)) * b);
    case Op::bit_and:
      return a & b;
    case Op::bit_or:
      return a | b;
    case Op::bit_xor:
      return a ^ b;
    case Op::shl:
      return static_cast<u64>(b) < 64 ? wrapped(x << b) : 0;
    default:
      return a >> std::min<u64>(b, bits - 1);
  }
}

double of_reals(Op op, double a, double b) {
  switch (op) {
    case Op::add:
      return a + b;
    case Op::sub:
      return a - b;
    case Op::mul:
      return a * b;
    case Op::div:
      return a / b;
    case Op::floor:
      return std::floor(a);
    case Op::exp:
      return std::exp(a);
    case Op::log:
      return std::log(a);
    case Op::log2:
      return std::log2(a);
    case Op::tanh:
      return std::tanh(a);
    default:
      return std::sqrt(a);
  }
}

template <class Number>
i64 compare(Op op, Number a, Number b) {
  return (op == Op::eq ? a == b : op == Op::lt ? a < b : a <= b) ? 1 : 0;
}

}  // namespace

// For bf16, a GPU takes tanh from its special-function unit.
ModEvaluator::ModEvaluator(const Mod& mod, DType dtype, std::span<const void* const> tensors,
                           std::span<const i64> words)
    : mod_(mod),
      is_wide_(dtype == DType::f64),
      relative_error_(32 * unit_roundoff(is_wide_ ? dtype : DType::f32)),
      tensors_(tensors),
      words_(words),
      order_(mod.needed_by({mod.score(), mod.slope(), mod.mask(), mod.sink()})),
      values_(mod.size()) {
  if (dtype == DType::bf16 && mod.score() && mod.node(*mod.score()).uses(Op::tanh))
    relative_error_ += 0x1p-10;
}

ModEvaluator::Value ModEvaluator::load(const Mod::Node& node) const {
  const Mod::Operand& tensor = mod_.tensors().at(node.value);
  i64 at = 0;
  for (int i = 0; i < tensor.rank; ++i) {
    const i64 size = words_[tensor.word + 2 * i];
    const i64 index = values_[node.operands[i]].whole;
    at += wrapped(std::min<u64>(index < 0 ? index + size : index, size - 1)) *
          words_[tensor.word + 2 * i + 1];
  }
  const void* const data = tensors_[node.value];
  switch (tensor.stored) {
    case Mod::Stored::boolean:
      return {static_cast<const std::uint8_t*>(data)[at] != 0 ? 1 : 0};
    case Mod::Stored::u8:
      return {static_cast<const std::uint8_t*>(data)[at]};
    case Mod::Stored::i8:
      return {static_cast<const std::int8_t*>(data)[at]};
    case Mod::Stored::i16:
      return {static_cast<const std::int16_t*>(data)[at]};
    case Mod::Stored::int32:
      return {static_cast<const i32*>(data)[at]};
    case Mod::Stored::int64:
      return {static_cast<const i64*>(data)[at]};
    default:
      return {0, load_element(Mod::dtype_of(tensor.stored), data, at)};
  }
}

ModEvaluator::Value ModEvaluator::compute(const Mod::Node& node) const {
  if (node.op == Op::load) return load(node);
  if (node.op == Op::constant || node.op == Op::number) {
    const i64 word =
        node.op == Op::constant ? node.value : words_[mod_.numbers().at(node.value).word];
    return {word, std::bit_cast<double>(word)};
  }
  const Value a = values_[node.operands.front()];
  const Value b = values_[node.operands.back()];
  const bool takes_reals = mod_.node(node.operands.back()).type == Type::real;
  if (node.op == Op::where) return a.whole != 0 ? values_[node.operands[1]] : b;
  if (node.op == Op::cast) {
    if (takes_reals) return {std::abs(a.real) < 0x1p63 ? static_cast<i64>(a.real) : 0};
    return {a.whole, static_cast<double>(a.whole)};
  }
  if (node.op >= Op::eq && node.op <= Op::le)
    return {takes_reals ? compare(node.op, a.real, b.real) : compare(node.op, a.whole, b.whole)};
  if (takes_reals) return {0, of_reals(node.op, a.real, b.real)};
  return {of_integers(node.op, a.whole, b.whole, node.type == Type::int64 ? 64 : 32)};
}

ModEvaluator::Result ModEvaluator::operator()(const Place& place, double score) {
  const std::array variables{place.b, place.h, place.q, place.k, place.row, i64{0}};
  double largest = 0;
  for (const int index : order_) {
    const Mod::Node& node = mod_.node(index);
    Value& value = values_[index];
    value = node.op <= Op::score ? Value{variables.at(static_cast<int>(node.op)), score}
                                 : compute(node);
    if (node.type == Type::int32) value.whole = static_cast<i32>(value.whole);
    if (node.type != Type::real) continue;
    if (!is_wide_) value.real = static_cast<float>(value.real);
    if (node.op >= Op::add && std::isfinite(value.real))
      largest = std::max(largest, std::abs(value.real));
  }
  const auto real = [&](std::optional<int> node, double otherwise) {
    return node ? values_[*node].real : otherwise;
  };
  const double modified = real(mod_.score(), score);
  return {modified < Mod::kLowestScore ? -HUGE_VAL : modified, real(mod_.slope(), 1),
          !mod_.mask() || values_[*mod_.mask()].whole != 0, real(mod_.sink(), -HUGE_VAL),
          largest * relative_error_};
}

}  // namespace maskforge
