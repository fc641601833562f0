#include "generator/cuda/attention/mod_source.h"

#include <fmt/format.h>

#include <algorithm>
#include <bit>
#include <set>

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

// If the node is k - q, q - k, or the absolute value of either: the same as a real.
std::optional<std::string> real_distance(const Mod& mod, int index) {
  if (is_difference(mod, index, Op::k, Op::q)) return "at.real_ahead";
  if (is_difference(mod, index, Op::q, Op::k)) return "0 - at.real_ahead";
  const Mod::Node& node = mod.node(index);
  if (node.op != Op::where || !real_distance(mod, node.operands[2])) return std::nullopt;
  const auto is_with_zero = [&](int of, Op op, int zeros_place) {
    const Mod::Node& own = mod.node(of);
    if (own.op != op || own.operands[1 - zeros_place] != node.operands[2]) return false;
    const Mod::Node& other = mod.node(own.operands[zeros_place]);
    return other.op == Op::constant && other.value == 0;
  };
  if (is_with_zero(node.operands[0], Op::lt, 1) && is_with_zero(node.operands[1], Op::sub, 0))
    return "fabsf(at.real_ahead)";
  return std::nullopt;
}

// The statements of a function, which is given the values of some nodes.
class Body {
 public:
  using Values = std::map<int, std::string>;

  Body(const Mod& mod, DType dtype, Values given = {})
      : mod_(mod), dtype_(dtype), given_(std::move(given)) {}

  // Returns its name.
  std::string define(int index) {
    const std::string name = fmt::format("v{}", index);
    if (defined_.insert(name).second)
      add(fmt::format("{0} {1} = {0}({2})", name_of(mod_.node(index).type), name, value_of(index)));
    return name;
  }

  // The same with a bit for each of a thread's columns.
  std::string define_bits(int index, const MaskParts& parts) {
    const std::string name = fmt::format("bits{}", index);
    if (defined_.insert(name).second) add(fmt::format("u32 {} = {}", name, bits_of(index, parts)));
    return name;
  }

  void add(std::string_view statement) { text_ += fmt::format("  {};\n", statement); }
  std::string returning(std::string_view result) const {
    return fmt::format("{{\n{}  return {};\n}}\n", text_, result);
  }
  std::string returning(int index) { return returning(define(index)); }

 private:
  std::string value_of(int index) {
    const Mod::Node& node = mod_.node(index);
    if (const auto found = given_.find(index); found != given_.end()) return found->second;
    if (is_difference(mod_, index, Op::k, Op::q)) return "at.ahead";
    if (is_difference(mod_, index, Op::q, Op::k)) return "-at.ahead";
    if (node.op == Op::cast && node.type == Type::real) {
      if (const auto distance = real_distance(mod_, node.operands[0])) return *distance;
    }
    for (const int operand : node.operands) define(operand);
    return expression(mod_, node, dtype_);
  }

  std::string bits_of(int index, const MaskParts& parts) {
    const Mod::Node& node = mod_.node(index);
    if (const auto term = std::ranges::find(parts.terms, index, &MaskParts::Term::node);
        term != parts.terms.end()) {
      return fmt::format("terms[{}]", term - parts.terms.begin());
    }
    if (std::ranges::count(parts.fixed, index) > 0) return define(index) + " ? ~0U : 0";
    if (const auto found = parts.edges.find(index); found != parts.edges.end()) {
      const MaskParts::Edge& edge = found->second;
      const std::string moving = define(edge.moving);
      const std::string bound = define(edge.bound);
      const bool holds_before = edge.rises == edge.is_first;
      // The column at which both are equal goes with the earlier ones, or with the later.
      return fmt::format("{}columns_before({}(near_positions({}) - {}) + {})",
                         holds_before ? "" : "~", edge.rises ? "" : "-", bound, moving,
                         (node.op == Op::le) == holds_before ? 1 : 0);
    }
    const std::string first = define_bits(node.operands[0], parts);
    const std::string second = define_bits(node.operands[1], parts);
    return fmt::format(fmt::runtime(pattern_of(node, dtype_)), first, second);
  }

  const Mod& mod_;
  DType dtype_;
  Values given_;
  std::set<std::string> defined_;
  std::string text_;
};

constexpr std::string_view kParameters = "const AttentionOperands& a, ModPlace at";

std::string function(std::string_view head, std::string_view more, std::string_view body) {
  return fmt::format("template <AttentionConfig C>\nINLINE {}({}{}) {}", head, kParameters, more,
                     body);
}

std::string mask_source(const Mod& mod, int mask, const MaskParts& parts, DType dtype) {
  std::string source;
  Body::Values terms;
  for (const auto& [node, group] : parts.terms) {
    const std::size_t number = terms.size();
    terms[node] = fmt::format("terms[{}]", number);
    Body of_group(mod, dtype);
    Body holds(mod, dtype, group ? Body::Values{{*group, "group"}} : Body::Values{});
    source += fmt::format(
        "template <>\nstruct ModTerm<{0}> {{\nstatic constexpr bool kHasGroups = {1};\n"
        "static INLINE {2} group({3}) {4}static INLINE bool holds({3}, {2} group) {5}}};\n",
        number, group.has_value(), group && mod.node(*group).type == Type::int64 ? "i64" : "int",
        kParameters, group ? of_group.returning(*group) : of_group.returning("0"),
        holds.returning(node));
  }
  Body body(mod, dtype, terms);
  if (!parts.is_in_bits)
    return source + function("bool mod_mask", ", const bool* terms", body.returning(mask));
  const std::string bits = body.define_bits(mask, parts);
  return source + function("u32 mod_mask_bits", ", const u32* terms", body.returning(bits));
}

}  // namespace

std::string mod_source(const Mod& mod, const MaskParts& parts, DType dtype) {
  std::string source = "\nnamespace kernels {\n";
  if (const auto score = mod.score()) {
    Body body(mod, dtype);
    if (const auto slope = mod.slope()) body.add("slope = " + body.define(*slope));
    source += function("float mod_score", ", float score, float& slope", body.returning(*score));
  }
  if (const auto mask = mod.mask()) source += mask_source(mod, *mask, parts, dtype);
  if (const auto sink = mod.sink())
    source += function("float mod_sink", "", Body(mod, dtype).returning(*sink));
  return source + "}  // namespace kernels\n";
}

}  // namespace maskforge
