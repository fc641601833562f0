#include "problem/ops/mod/mod.h"

#include <fmt/format.h>

#include <bit>
#include <functional>

namespace maskforge {
namespace {

constexpr std::array kTypeNames{"bool", "i32", "i64", "real"};

std::string constant_text(const Mod::Node& node) {
  if (node.type == Mod::Type::boolean) return node.value != 0 ? "true" : "false";
  if (node.type == Mod::Type::int32) return std::to_string(node.value);
  if (node.type == Mod::Type::int64) return fmt::format("i64({})", node.value);
  const std::string text = fmt::format("{}", std::bit_cast<double>(node.value));
  return text.find_first_of(".en") == std::string::npos ? text + ".0" : text;
}

}  // namespace

std::string_view Mod::name(Op op) {
  constexpr std::array kNames{"b",     "h",     "q",   "k",   "row",  "score", "",         "",
                              "",      "",      "add", "sub", "mul",  "div",   "floordiv", "mod",
                              "and",   "or",    "xor", "shl", "shr",  "eq",    "lt",       "le",
                              "where", "floor", "exp", "log", "log2", "tanh",  "sqrt"};
  static_assert(kNames.size() == static_cast<int>(Op::sqrt) + 1);
  return kNames.at(static_cast<int>(op));
}

std::string_view Mod::name(Stored stored) {
  constexpr std::array kNames{"bool", "u8", "i8", "i16", "i32", "i64", "f16", "bf16", "f32", "f64"};
  return kNames.at(static_cast<int>(stored));
}

int Mod::bytes(Stored stored) {
  constexpr std::array kBytes{1, 1, 1, 2, 4, 8, 2, 2, 4, 8};
  return kBytes.at(static_cast<int>(stored));
}

Mod::Type Mod::type_of(Stored stored) {
  if (stored == Stored::boolean) return Type::boolean;
  return stored < Stored::int64 ? Type::int32 : stored == Stored::int64 ? Type::int64 : Type::real;
}

DType Mod::dtype_of(Stored real) {
  constexpr std::array kTypes{DType::f16, DType::bf16, DType::f32, DType::f64};
  return kTypes.at(static_cast<int>(real) - static_cast<int>(Stored::f16));
}

std::vector<int> Mod::needed_by(std::initializer_list<std::optional<int>> results) const {
  std::vector<int> order;
  std::vector<bool> is_visited(nodes_.size());
  const std::function<void(int)> visit = [&](int index) {
    if (is_visited[index]) return;
    is_visited[index] = true;
    for (const int operand : nodes_[index].operands) visit(operand);
    order.push_back(index);
  };
  for (const std::optional<int>& result : results) {
    if (result) visit(*result);
  }
  return order;
}

void Mod::place_operands() {
  for (const int index : needed_by({score_, mask_, sink_})) {
    const Node& own = nodes_[index];
    if (own.op != Op::load && own.op != Op::number) continue;
    Operand& operand = own.op == Op::load ? tensors_.at(own.value) : numbers_.at(own.value);
    if (operand.is_used()) continue;
    operand.word = words_;
    words_ += own.op == Op::load ? 2 * operand.rank : 1;
  }
  if (words_ > kMaxWords) {
    refuse(
        "the mod needs {} arguments, two for each dimension of a tensor and one for a number, but "
        "may have {}",
        words_, kMaxWords);
  }
}

std::string Mod::print() const {
  std::vector<std::string> names(nodes_.size());
  std::vector<std::string> statements;
  for (const int index : needed_by({score_, mask_, sink_})) {
    const Node& own = nodes_[index];
    std::string word(name(own.op));
    if (own.op == Op::constant) word = constant_text(own);
    if (own.op == Op::cast) word = kTypeNames.at(static_cast<int>(own.type));
    if (own.op == Op::number)
      word = fmt::format("n{}_{}", own.value, name(numbers_.at(own.value).stored));
    if (own.op == Op::load)
      word = fmt::format("t{}_{}", own.value, name(tensors_.at(own.value).stored));
    std::vector<std::string_view> operands;
    for (const int operand : own.operands) operands.emplace_back(names[operand]);
    names[index] = operands.empty() ? word : fmt::format("v{}", statements.size());
    if (!operands.empty())
      statements.push_back(fmt::format("{}={}({})", names[index], word, fmt::join(operands, ",")));
  }
  if (score_) statements.push_back("score=" + names[*score_]);
  if (mask_) statements.push_back("mask=" + names[*mask_]);
  if (sink_) statements.push_back("sink=" + names[*sink_]);
  return fmt::format("{}", fmt::join(statements, ";"));
}

}  // namespace maskforge
