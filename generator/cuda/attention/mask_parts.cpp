#include "generator/cuda/attention/mask_parts.h"

#include <algorithm>

namespace maskforge {
namespace {

using Op = Mod::Op;

constexpr u64 bits_of(std::initializer_list<Op> ops) {
  u64 bits = 0;
  for (const Op op : ops) bits |= u64{1} << static_cast<int>(op);
  return bits;
}

constexpr u64 kQuery = bits_of({Op::q, Op::row});
constexpr u64 kKey = bits_of({Op::k});
constexpr u64 kLogical = bits_of({Op::bit_and, Op::bit_or, Op::bit_xor});
constexpr u64 kCostly = bits_of(
    {Op::load, Op::div, Op::floordiv, Op::mod, Op::exp, Op::log, Op::log2, Op::tanh, Op::sqrt});
// What may give neighbouring tokens the same value.
constexpr u64 kCoarse = bits_of({Op::load, Op::floordiv, Op::shr, Op::lt, Op::le});

class MaskReader {
 public:
  MaskReader(const Mod& mod, bool owns_keys, bool decodes)
      : mod_(mod),
        own_(owns_keys ? kKey : kQuery | (decodes ? bits_of({Op::h}) : 0)),
        streamed_(owns_keys ? kQuery : kKey) {}

  bool is(int index, u64 ops) const { return (bits_of({mod_.node(index).op}) & ops) != 0; }
  bool is_fixed(int index) const { return !uses(index, streamed_); }

  // From the result down, the first nodes that pass the test.
  template <class Test>
  std::vector<int> outermost(int result, Test test) const {
    std::vector<int> found;
    std::vector<bool> is_reached(result + 1);
    is_reached[result] = true;
    for (int index = result; index >= 0; --index) {
      if (!is_reached[index]) continue;
      if (test(index)) {
        found.push_back(index);
        continue;
      }
      for (const int operand : mod_.node(index).operands) is_reached[operand] = true;
    }
    return found;
  }

  std::optional<MaskParts::Edge> edge(int index) const {
    if (!is(index, bits_of({Op::lt, Op::le}))) return std::nullopt;
    const std::vector<int>& operands = mod_.node(index).operands;
    const bool is_first = is_fixed(operands[1]);
    const int bound = operands[is_first ? 1 : 0];
    int moving = operands[is_first ? 0 : 1];
    if (!is_fixed(bound) || mod_.node(bound).type == Mod::Type::real) return std::nullopt;
    if (mod_.node(moving).op == Op::cast) moving = mod_.node(moving).operands[0];
    const bool is_ahead = is_difference(mod_, moving, Op::k, Op::q);
    if (is_ahead || is_difference(mod_, moving, Op::q, Op::k))
      return MaskParts::Edge{moving, bound, is_ahead == (streamed_ == kKey), is_first};
    if (is(moving, streamed_)) return MaskParts::Edge{moving, bound, true, is_first};
    return std::nullopt;
  }

  std::optional<MaskParts::Term> term(int index) const {
    if (mod_.node(index).type != Mod::Type::boolean || is_fixed(index) || edge(index))
      return std::nullopt;
    const std::vector<int> groups =
        outermost(index, [&](int node) { return uses(node, own_) && is_fixed(node); });
    if (groups.empty()) return MaskParts::Term{index, std::nullopt};
    const bool spares_work = std::ranges::any_of(
        mod_.needed_by({index}), [&](int node) { return !is_fixed(node) && is(node, kCostly); });
    // A real may be a NaN, which is in no group.
    if (!spares_work || groups.size() > 1 || !uses(groups[0], kCoarse) ||
        mod_.node(groups[0]).type == Mod::Type::real) {
      return std::nullopt;
    }
    return MaskParts::Term{index, groups[0]};
  }

 private:
  bool uses(int index, u64 ops) const { return (mod_.node(index).ops & ops) != 0; }

  const Mod& mod_;
  u64 own_;  // the variables that differ among a warp's rows
  u64 streamed_;
};

}  // namespace

bool is_difference(const Mod& mod, int index, Op first, Op second) {
  const Mod::Node& node = mod.node(index);
  return node.op == Op::sub && mod.node(node.operands[0]).op == first &&
         mod.node(node.operands[1]).op == second;
}

MaskParts::MaskParts(const Mod& mod, kernels::Role role, bool decodes) {
  const std::optional<int> mask = mod.mask();
  if (!mask) return;
  const MaskReader reader(mod, role == kernels::Role::key_gradient, decodes);
  for (const int index :
       reader.outermost(*mask, [&](int node) { return reader.term(node).has_value(); })) {
    const auto term = reader.term(index);
    if (term && terms.size() < kernels::kModTerms) terms.push_back(*term);
  }
  const auto is_term = [&](int index) { return std::ranges::count(terms, index, &Term::node) > 0; };
  const auto is_leaf = [&](int index) {
    return is_term(index) || reader.is_fixed(index) || !reader.is(index, kLogical);
  };
  is_in_bits = true;
  for (const int index : reader.outermost(*mask, is_leaf)) {
    if (reader.is_fixed(index)) {
      fixed.push_back(index);
    } else if (const auto edge = reader.edge(index)) {
      edges.emplace(index, *edge);
    } else if (!is_term(index)) {
      is_in_bits = false;
    }
  }
}

}  // namespace maskforge
