#include "generator/cuda/attention/mod_source.h"

#include <fmt/format.h>

#include <bit>

namespace maskforge {
namespace {

using Op = Mod::Op;
using Type = Mod::Type;

const char* name_of(Type type) {
  constexpr std::array kNames{"bool", "int", "i64", "float"};
  return kNames.at(static_cast<int>(type));
}

std::string constant(const Mod::Node& node) {
  if (node.type != Type::real)
    return fmt::format("{}({:#x}ULL)", name_of(node.type), static_cast<u64>(node.value));
  const auto real = static_cast<float>(std::bit_cast<double>(node.value));
  return fmt::format("__uint_as_float({:#x}U)", std::bit_cast<u32>(real));
}

std::string load(const Mod& mod, const Mod::Node& node) {
  constexpr std::array kTypes{"u8",  "u8",  "signed char", "short", "int",
                              "i64", "u16", "u16",         "float", "double"};
  const Mod::Operand& tensor = mod.tensors().at(node.value);
  std::string text = fmt::format("static_cast<const {}*>(a.mod_tensors[{}])[0",
                                 kTypes.at(static_cast<int>(tensor.stored)), node.value);
  for (int i = 0; i < tensor.rank; ++i) {
    const int word = tensor.word + 2 * i;
    text += fmt::format(" + offset_of(v{}, a.mod_words[{}], a.mod_words[{}])", node.operands[i],
                        word, word + 1);
  }
  text += ']';
  if (tensor.stored == Mod::Stored::f16 || tensor.stored == Mod::Stored::bf16)
    return fmt::format("Number<Element::{}>::widen({})", Mod::name(tensor.stored), text);
  return text;
}

// What depends on the score is approximate. The rest may be rounded to an index, and is precise.
const char* pattern_of(const Mod::Node& node, DType dtype) {
  const bool is_fast = node.uses(Op::score);
  const bool is_real = node.type == Type::real;
  switch (node.op) {
    case Op::cast:
      return "{}";
    case Op::add:
      return is_real ? "{} + {}" : "unsigned_of({}) + {}";
    case Op::sub:
      return is_real ? "{} - {}" : "unsigned_of({}) - {}";
    case Op::mul:
      return is_real ? "{} * {}" : "unsigned_of({}) * {}";
    case Op::div:
      return is_fast ? "{} * fast_reciprocal({})" : "quotient({}, {})";
    case Op::floordiv:
      return "floor_quotient({}, {})";
    case Op::mod:
      return "floor_remainder({}, {})";
    case Op::bit_and:
      return "{} & {}";
    case Op::bit_or:
      return "{} | {}";
    case Op::bit_xor:
      return "{} ^ {}";
    case Op::shl:
      return "u64({1}) < 64 ? u64({0}) << {1} : 0";
    case Op::shr:
      return "{0} >> min(u64({1}), u64(8 * sizeof({0}) - 1))";
    case Op::eq:
      return "{} == {}";
    case Op::lt:
      return "{} < {}";
    case Op::le:
      return "{} <= {}";
    case Op::where:
      return "{} ? {} : {}";
    case Op::floor:
      return "floorf({})";
    case Op::exp:
      return is_fast ? "fast_exp2({} * float(kLog2E))" : "expf({})";
    case Op::log:
      return is_fast ? "__logf({})" : "logf({})";
    case Op::log2:
      return is_fast ? "__log2f({})" : "log2f({})";
    case Op::tanh:
      return !is_fast ? "tanhf({})" : dtype == DType::bf16 ? "fast_tanh({})" : "tanh_by_exp2({})";
    default:
      return "square_root({})";
  }
}

std::string expression(const Mod& mod, const Mod::Node& node, DType dtype) {
  if (node.op == Op::score) return "score";
  if (node.op < Op::score) return fmt::format("at.{}", Mod::name(node.op));
  if (node.op == Op::constant) return constant(node);
  if (node.op == Op::load) return load(mod, node);
  if (node.op == Op::number) {
    return fmt::format("{}(a.mod_words[{}])", node.type == Type::real ? "__longlong_as_double" : "",
                       mod.numbers().at(node.value).word);
  }
  const auto operand = [&](std::size_t i) {
    return fmt::format("v{}", node.operands[std::min(i, node.operands.size() - 1)]);
  };
  return fmt::format(fmt::runtime(pattern_of(node, dtype)), operand(0), operand(1), operand(2));
}

}  // namespace

std::string mod_source(const Mod& mod, DType dtype) {
  std::string source = "\nnamespace kernels {\n";
  const auto define = [&](std::string_view head, std::string_view more, std::optional<int> result,
                          std::optional<int> slope) {
    if (!result) return;
    source += fmt::format(
        "template <AttentionConfig C>\nINLINE {}(const AttentionOperands& a, ModPlace at{}) {{\n",
        head, more);
    for (const int index : mod.needed_by({result, slope})) {
      const Mod::Node& node = mod.node(index);
      source += fmt::format("  {0} v{1} = {0}({2});\n", name_of(node.type), index,
                            expression(mod, node, dtype));
    }
    if (slope) source += fmt::format("  slope = v{};\n", *slope);
    source += fmt::format("  return v{};\n}}\n", *result);
  };
  define("float mod_score", ", float score, float& slope", mod.score(), mod.slope());
  define("bool mod_mask", "", mod.mask(), {});
  define("float mod_sink", "", mod.sink(), {});
  return source + "}  // namespace kernels\n";
}

}  // namespace maskforge
