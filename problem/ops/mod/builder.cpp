#include "problem/ops/mod/builder.h"

#include <algorithm>
#include <bit>
#include <numbers>

namespace maskforge {
namespace {

using Op = Mod::Op;
using Type = Mod::Type;

std::size_t arity(Op op) { return op == Op::where ? 3 : op < Op::where ? 2 : 1; }

}  // namespace

int ModBuilder::add(Mod::Node node) {
  node.ops = u64{1} << static_cast<int>(node.op);
  for (const int operand : node.operands) node.ops |= nodes_[operand].ops;
  const auto [place, is_new] = known_.try_emplace(node, static_cast<int>(nodes_.size()));
  if (is_new) nodes_.push_back(std::move(node));
  return place->second;
}

int ModBuilder::boolean(bool value) {
  return add({Op::constant, Type::boolean, {}, value ? 1 : 0});
}

int ModBuilder::integer(i64 value) {
  return add({Op::constant, std::in_range<i32>(value) ? Type::int32 : Type::int64, {}, value});
}

int ModBuilder::real(double value) {
  return add({Op::constant, Type::real, {}, std::bit_cast<i64>(value)});
}

int ModBuilder::cast(int node, Type to) {
  const Type from = type(node);
  if (from == to) return node;
  if (to == Type::boolean) return call("ne", {node, integer(0)});
  if (from == Type::boolean)
    return make(Op::where, {node, cast(integer(1), to), cast(integer(0), to)});
  if (nodes_[node].op != Op::constant || to < from) return add({Op::cast, to, {node}});
  const i64 value = nodes_[node].value;
  return to == Type::real ? real(static_cast<double>(value)) : add({Op::constant, to, {}, value});
}

// Products of integers have 64 bits, since those of positions soon pass 32.
int ModBuilder::make(Op op, std::vector<int> operands) {
  const bool is_bitwise = op >= Op::bit_and && op <= Op::bit_xor;
  Type common = is_bitwise || op == Op::where ? Type::boolean : Type::int32;
  if (op == Op::mul || op == Op::shl) common = Type::int64;
  if (op == Op::div || op > Op::where) common = Type::real;
  const std::span values = std::span(operands).subspan(op == Op::where ? 1 : 0);
  for (const int value : values) common = std::max(common, type(value));
  if (common == Type::real && op >= Op::floordiv && op <= Op::shr)
    refuse("the mod applies {} to a real, but it takes integers", Mod::name(op));
  for (int& value : values) value = cast(value, common);
  if (op == Op::where) operands[0] = cast(operands[0], Type::boolean);
  if (op == Op::bit_and && operands[0] == boolean(true)) return operands[1];
  const bool compares = op >= Op::eq && op <= Op::le;
  return add({op, compares ? Type::boolean : common, std::move(operands)});
}

std::optional<int> ModBuilder::unary(std::string_view name, int a) {
  if (name == "bool") return cast(a, Type::boolean);
  if (name == "i32") return cast(a, Type::int32);
  if (name == "i64") return cast(a, Type::int64);
  if (name == "real") return cast(a, Type::real);
  if (name == "not")
    return make(Op::bit_xor, {a, type(a) == Type::boolean ? boolean(true) : integer(-1)});
  if (name == "neg") return make(Op::sub, {integer(0), a});
  if (name == "abs") return make(Op::where, {make(Op::lt, {a, integer(0)}), call("neg", {a}), a});
  if (name == "floor" && type(a) != Type::real) return a;
  return std::nullopt;
}

std::optional<int> ModBuilder::binary(std::string_view name, int a, int b) {
  const Type common = std::max(type(a), type(b));
  if (name == "gt") return make(Op::lt, {b, a});
  if (name == "ge") return make(Op::le, {b, a});
  if (name == "ne") return call("not", {make(Op::eq, {a, b})});
  if (name == "min" || name == "max") {
    int takes_b = name == "min" ? make(Op::lt, {b, a}) : make(Op::lt, {a, b});
    if (type(b) == Type::real && nodes_[b].op != Op::constant && nodes_[b].op != Op::number)
      takes_b = make(Op::bit_or, {takes_b, call("ne", {b, b})});  // a NaN stays
    return make(Op::where, {takes_b, b, a});
  }
  if (common == Type::boolean && name == "add") return make(Op::bit_or, {a, b});
  if (common == Type::boolean && name == "mul") return make(Op::bit_and, {a, b});
  if (common != Type::real) return std::nullopt;
  if (name == "floordiv") return make(Op::floor, {make(Op::div, {a, b})});
  if (name == "mod") return make(Op::sub, {a, make(Op::mul, {call("floordiv", {a, b}), b})});
  return std::nullopt;
}

int ModBuilder::call(std::string_view name, const std::vector<int>& operands) {
  std::optional<int> made;
  if (operands.size() == 1) made = unary(name, operands[0]);
  if (operands.size() == 2) made = binary(name, operands[0], operands[1]);
  if (made) return *made;
  for (auto i = static_cast<int>(Op::add); i <= static_cast<int>(Op::sqrt); ++i) {
    const auto op = static_cast<Op>(i);
    if (Mod::name(op) == name && arity(op) == operands.size()) return make(op, operands);
  }
  refuse("a mod has no function {} of {} operands", excerpt(name), operands.size());
}

int ModBuilder::times(int a, int b) {
  if (a == real(0) || b == real(1)) return a;
  return b == real(0) || a == real(1) ? b : make(Op::mul, {a, b});
}

int ModBuilder::derivative(int node) {
  const Mod::Node own = nodes_[node];
  const int zero = real(0);
  const int one = real(1);
  if (own.type != Type::real || !own.uses(Op::score)) return zero;
  if (const auto found = derivatives_.find(node); found != derivatives_.end()) return found->second;
  const std::vector<int>& x = own.operands;
  const auto d = [&](int i) { return derivative(x[i]); };
  const auto plus = [&](int a, int b) {
    return a == zero ? b : b == zero ? a : make(Op::add, {a, b});
  };
  const auto minus = [&](int a, int b) { return b == zero ? a : make(Op::sub, {a, b}); };
  const auto over = [&](int a, int b) { return a == zero ? a : make(Op::div, {a, b}); };
  const auto of_node = [&] {
    switch (own.op) {
      case Op::score:
        return one;
      case Op::add:
        return plus(d(0), d(1));
      case Op::sub:
        return minus(d(0), d(1));
      case Op::mul:
        return plus(times(d(0), x[1]), times(x[0], d(1)));
      case Op::div:
        return over(minus(d(0), times(node, d(1))), x[1]);
      case Op::where:
        return d(1) == d(2) ? d(1) : make(Op::where, {x[0], d(1), d(2)});
      case Op::exp:
        return times(node, d(0));
      case Op::log:
        return over(d(0), x[0]);
      case Op::log2:
        return over(times(d(0), real(std::numbers::log2e)), x[0]);
      case Op::tanh:
        return times(minus(one, times(node, node)), d(0));
      case Op::sqrt:
        return over(d(0), plus(node, node));
      default:  // it has steps
        return zero;
    }
  };
  const int result = of_node();
  return derivatives_[node] = result;
}

}  // namespace maskforge
