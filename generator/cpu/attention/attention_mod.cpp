#include "generator/cpu/attention/attention_mod.h"

#include <bit>
#include <cmath>
#include <numbers>

#include "generator/cpu/ir/elements.h"
#include "generator/cpu/ir/math.h"

namespace maskforge::cpu {
namespace {

using Op = Mod::Op;

bool is_wide(const Value& x) { return size_of(x.type().scalar) == 8; }
Scalar bits_of(const Value& x) { return is_wide(x) ? Scalar::i64 : Scalar::i32; }
Value spread(const Value& x, int lanes) { return x.lanes() == lanes ? x : repeat(x, 1, lanes); }
Value like(const Value& x, const Value& literal) {
  return x.function()->constant(x.type(), literal);
}
Value magnitude(const Value& x) { return select(less(x, 0), 0.0 - x, x); }

Value instruction(std::string_view name, const Value& a, const Value& b,
                  std::optional<Scalar> result = {}) {
  return a.function()->emit({result.value_or(a.type().scalar), a.lanes()},
                            {name, " ", a.typed_text(), ", ", b.text(a.type())});
}

// What does not fit becomes 0.
Value truncated(const Value& x, Scalar to) {
  return cast("fptosi", select(less(magnitude(x), std::ldexp(1, 8 * size_of(to) - 1)), x, 0), to);
}

Value converted(const Value& x, Scalar to) {
  if (x.type().scalar == to) return x;
  if (Type{to}.is_real())
    return cast(x.type().is_real() ? is_wide(x) ? "fptrunc" : "fpext" : "sitofp", x, to);
  if (x.type().is_real()) return truncated(x, to);
  return cast(size_of(to) < size_of(x.type().scalar) ? "trunc" : "sext", x, to);
}

// The division itself would trap on 0, and on -1 for the lowest dividend.
Value floor_quotient(const Value& a, const Value& b) {
  const Value traps = equal(b, 0) | equal(b, -1);
  const Value divisor = select(traps, 1, b);
  const Value quotient = instruction("sdiv", a, divisor);
  const Value rest = a - quotient * divisor;
  const Value is_high = select(less(divisor, 0), less(0, rest), less(rest, 0));
  return select(traps, a * b, select(is_high, quotient - 1, quotient));
}

Value floor_of(const Value& x) {
  const Value whole = converted(truncated(x, bits_of(x)), x.type().scalar);
  return select(less(magnitude(x), is_wide(x) ? 0x1p52 : 0x1p23),
                select(less(x, whole), whole - 1, whole), x);
}

Value exp_of(const Value& x) {
  const Value small = exp_of_negative(0.0 - magnitude(x));
  return select(less(0, x), 1 / small, small);
}

// To the base 2 it is exact at the powers.
Value log_of(const Value& x, bool base_two) {
  const int mantissa_bits = is_wide(x) ? 52 : 23;
  const Value bits = cast("bitcast", x, bits_of(x));
  const Value n = (bits >> mantissa_bits) - (is_wide(x) ? 1023 : 127);
  const Value finite =
      base_two ? multiply_add(
                     log_of_positive(cast("bitcast", bits - (n << mantissa_bits), x.type().scalar)),
                     std::numbers::log2e, converted(n, x.type().scalar))
               : log_of_positive(x);
  return select(less(0, x), select(less(x, HUGE_VAL), finite, x),
                select(equal(x, 0), like(x, -HUGE_VAL), std::nan("")));
}

// Near 0, where the difference would cancel, it takes Lambert's continued fraction.
Value tanh_of(const Value& x) {
  const int depth = is_wide(x) ? 8 : 4;
  const Value square = x * x;
  Value top = like(x, 2 * depth + 1);
  Value bottom = like(x, 1);
  for (int i = depth - 1; i > 0; --i)
    top = multiply_add(top, 2 * i + 1, square * std::exchange(bottom, top));
  const Value near = x / (1 + square * bottom / top);
  const Value small = exp_of_negative(magnitude(x) * -2);
  const Value far = (1 - small) / (1 + small);
  return select(less(magnitude(x), 0.5), near, select(less(x, 0), 0.0 - far, far));
}

Value apply(Op op, const Value& a, const Value& b) {
  const auto is_count = [&] {
    return instruction("icmp ult", b, is_wide(a) ? 64 : 32, Scalar::i1);
  };
  switch (op) {
    case Op::add:
      return a + b;
    case Op::sub:
      return a - b;
    case Op::mul:
      return a * b;
    case Op::div:
      return a / b;
    case Op::floordiv:
      return floor_quotient(a, b);
    case Op::mod:
      return a - floor_quotient(a, b) * b;
    case Op::bit_and:
      return a & b;
    case Op::bit_or:
      return a | b;
    case Op::bit_xor:
      return instruction("xor", a, b);
    case Op::shl: {
      const Value shifted = a << b;
      return select(is_count(), shifted, 0);
    }
    case Op::shr:
      return instruction("ashr", a, select(is_count(), b, is_wide(a) ? 63 : 31));
    case Op::eq:
      return equal(a, b);
    case Op::lt:
      return less(a, b);
    case Op::le:
      return instruction(a.type().is_real() ? "fcmp ole" : "icmp sle", a, b, Scalar::i1);
    case Op::floor:
      return floor_of(a);
    case Op::exp:
      return exp_of(a);
    case Op::log:
      return log_of(a, false);
    case Op::log2:
      return log_of(a, true);
    case Op::tanh:
      return tanh_of(a);
    default:
      return square_root(a);
  }
}

Value one_lane(const Value& scalar) {
  const Type type{scalar.type().scalar, 1};
  return scalar.function()->emit(
      type, {"insertelement ", type.text(), " poison, ", scalar.typed_text(), ", i64 0"});
}

}  // namespace

Value mod_variable(Routine& routine, const Value& number) {
  return one_lane(cast("trunc", routine.constant({}, number), Scalar::i32));
}

ModWriter::ModWriter(Routine& routine, const Attention& operation,
                     const CpuArchitecture& architecture, Values variables)
    : routine_(routine),
      mod_(operation.mod()),
      architecture_(architecture),
      real_(Elements(operation.options().dtype, architecture).accumulator()),
      variables_(std::move(variables)) {}

Value ModWriter::result(int node, int lanes) {
  for (const int index : mod_.needed_by({node})) {
    if (!values_.contains(index)) values_.emplace(index, compute(mod_.node(index)));
  }
  return spread(values_.at(node), lanes);
}

Scalar ModWriter::scalar(Mod::Type type) const {
  return std::array{Scalar::i1, Scalar::i32, Scalar::i64, real_}.at(static_cast<int>(type));
}

Value ModWriter::word(int index) const {
  return one_lane(routine_.scalar(Attention::kModWords + index));
}

Value ModWriter::load(const Mod::Node& node, const Values& indices, int lanes) const {
  using enum Scalar;
  const Mod::Operand& tensor = mod_.tensors().at(node.value);
  const Scalar element =
      std::array{i8, i8, i8, i16, i32, i64, i16, i16, f32, f64}.at(static_cast<int>(tensor.stored));
  Value offsets = routine_.constant({i64, lanes}, 0);
  for (int i = 0; i < tensor.rank; ++i) {
    const Value size = spread(word(tensor.word + 2 * i), lanes);
    const Value given = converted(indices[i], i64);
    const Value index = select(less(given, 0), given + size, given);
    const Value inside = select(instruction("icmp ult", index, size, i1), index, size - 1);
    offsets = offsets + inside * spread(word(tensor.word + 2 * i + 1), lanes);
  }
  const Pointer data =
      routine_.buffer(Attention::kModTensors + static_cast<int>(node.value), element);
  Value loaded = routine_.constant({element, lanes}, 0);
  for (int lane = 0; lane < lanes; ++lane) {
    const std::string place = fmt::format(", i64 {}", lane);
    const Value offset = routine_.emit({i64}, {"extractelement ", offsets.typed_text(), place});
    loaded = routine_.emit(loaded.type(), {"insertelement ", loaded.typed_text(), ", ",
                                           (data + offset).load(0).typed_text(), place});
  }
  if (tensor.stored == Mod::Stored::boolean) return instruction("icmp ne", loaded, 0, i1);
  if (tensor.stored == Mod::Stored::u8) return cast("zext", loaded, i32);
  if (tensor.stored == Mod::Stored::f16 || tensor.stored == Mod::Stored::bf16) {
    const DType dtype = tensor.stored == Mod::Stored::f16 ? DType::f16 : DType::bf16;
    loaded = Elements(dtype, architecture_).decode(loaded);
  }
  return converted(loaded, scalar(node.type));
}

Value ModWriter::compute(const Mod::Node& node) {
  const Scalar type = scalar(node.type);
  const bool is_real = node.type == Mod::Type::real;
  if (node.op <= Op::score) return variables_.at(static_cast<int>(node.op));
  if (node.op == Op::constant) {
    return routine_.constant({type, 1},
                             is_real ? Value(std::bit_cast<double>(node.value)) : node.value);
  }
  if (node.op == Op::number) {
    const Value bits = word(mod_.numbers().at(node.value).word);
    return converted(is_real ? cast("bitcast", bits, Scalar::f64) : bits, type);
  }
  int lanes = 1;
  for (const int operand : node.operands) lanes = std::max(lanes, values_.at(operand).lanes());
  Values operands;
  for (const int operand : node.operands) operands.push_back(spread(values_.at(operand), lanes));
  if (node.op == Op::load) return load(node, operands, lanes);
  if (node.op == Op::cast) return converted(operands[0], type);
  if (node.op == Op::where) return select(operands[0], operands[1], operands[2]);
  return apply(node.op, operands.front(), operands.back());
}

}  // namespace maskforge::cpu
