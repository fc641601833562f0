// Reads a mod: statements `name = expression`, with a semicolon between them.
#include <cctype>
#include <cmath>
#include <limits>

#include "base/fields.h"
#include "problem/ops/mod/builder.h"

namespace maskforge {

class ModParser {
 public:
  ModParser(Mod& mod, std::string_view text) : mod_(mod), build_(mod.nodes_), rest_(text) {}

  void parse() {
    for (const Op op : {Op::b, Op::h, Op::q, Op::k, Op::row, Op::score})
      names_[Mod::name(op)] = build_.add({op, op == Op::score ? Type::real : Type::int32});
    names_["false"] = build_.boolean(false);
    const int all = names_["true"] = names_["mask"] = build_.boolean(true);
    const int none = names_["sink"] = build_.real(-HUGE_VAL);
    const int score = names_["score"];
    while (!at_end()) {
      const std::string_view name = word();
      if (std::isalpha(name.front()) == 0) reject("a name");
      expect('=');
      const int value = expression(0);
      names_[name] = value;
      if (!at_end()) expect(';');
    }
    mod_.score_ = result("score", Type::real, score, {});
    mod_.mask_ = result("mask", Type::boolean, all, {Op::score});
    mod_.sink_ = result("sink", Type::real, none, {Op::score, Op::q, Op::k, Op::row});
    if (!mod_.score_) return;
    const int slope = build_.derivative(*mod_.score_);
    if (slope != build_.real(1)) mod_.slope_ = slope;
  }

 private:
  using Op = Mod::Op;
  using Type = Mod::Type;
  using Stored = Mod::Stored;

  static constexpr int kMaxDepth = 64;
  static constexpr int kMaxNodes = 1024;

  [[noreturn]] void reject(std::string_view wanted) const {
    refuse("the mod needs {} {}", wanted,
           rest_.empty() ? "at its end" : "before " + excerpt(rest_));
  }

  bool at_end() {
    rest_.remove_prefix(std::min(rest_.find_first_not_of(" \t\r\n"), rest_.size()));
    return rest_.empty();
  }

  bool take(char mark) {
    if (at_end() || rest_.front() != mark) return false;
    rest_.remove_prefix(1);
    return true;
  }

  void expect(char mark) {
    if (!take(mark)) reject(fmt::format("'{}'", mark));
  }

  std::string_view word() {
    constexpr std::string_view kLetters =
        "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ0123456789_.+-";
    at_end();
    const std::string_view found = rest_.substr(0, rest_.find_first_not_of(kLetters));
    if (found.empty()) reject("a name or a number");
    rest_.remove_prefix(found.size());
    return found;
  }

  int expression(int depth) {
    if (depth > kMaxDepth || mod_.size() > kMaxNodes)
      refuse("a mod may have {} operations, nested {} deep", kMaxNodes, kMaxDepth);
    const std::string_view name = word();
    std::vector<int> operands;
    if (take('(')) {
      do {
        operands.push_back(expression(depth + 1));
      } while (take(','));
      expect(')');
    }
    if (const std::optional<int> node = argument(name, operands)) return *node;
    if (!operands.empty()) return build_.call(name, operands);
    if (const auto found = names_.find(name); found != names_.end()) return found->second;
    using Limits = std::numeric_limits<i64>;
    if (const auto whole = number_in(name, Limits::min(), Limits::max()))
      return build_.integer(*whole);
    if (const auto real = number_in(name, -HUGE_VAL, HUGE_VAL)) return build_.real(*real);
    refuse("the mod has {}, which is no name that it knows, and no number", excerpt(name));
  }

  // A tensor such as t0_bf16, or a number such as n1_i32.
  std::optional<int> argument(std::string_view name, const std::vector<int>& indices) {
    const std::size_t line = name.find('_');
    const bool is_tensor = name.front() == 't';
    if ((!is_tensor && name.front() != 'n') || line == name.npos || !is_digit(name[1])) return {};
    const int count = is_tensor ? Mod::kMaxTensors : Mod::kMaxWords;
    const std::optional<int> index = number_in(name.substr(1, line - 1), 0, count - 1);
    if (!index) refuse("the mod has {}, but they count from 0 to {}", excerpt(name), count - 1);
    const Mod::Operand own{stored_in(name, line), static_cast<int>(indices.size())};
    const bool is_number =
        own.stored == Stored::int32 || own.stored == Stored::int64 || own.stored == Stored::f32;
    if (is_tensor ? own.rank > Mod::kMaxRank : own.rank > 0 || !is_number) {
      refuse("the mod has {}, but a tensor takes up to {} indices, and a number is i32, i64 or f32",
             excerpt(name), Mod::kMaxRank);
    }
    for (const int each : indices) {
      if (mod_.node(each).type != Type::int32 && mod_.node(each).type != Type::int64)
        refuse("the mod indexes {} by what is no integer", excerpt(name));
    }
    const Mod::Operand first = declared_.try_emplace({is_tensor, *index}, own).first->second;
    if (first.stored != own.stored || first.rank != own.rank)
      refuse("the mod has {} with two types or ranks", excerpt(name.substr(0, line)));
    (is_tensor ? mod_.tensors_.at(*index) : mod_.numbers_.at(*index)) = own;
    return build_.add(
        {is_tensor ? Op::load : Op::number, Mod::type_of(own.stored), indices, *index});
  }

  static Stored stored_in(std::string_view name, std::size_t line) {
    for (int i = 0; i <= static_cast<int>(Stored::f64); ++i) {
      if (Mod::name(static_cast<Stored>(i)) == name.substr(line + 1)) return static_cast<Stored>(i);
    }
    refuse("the mod has {}, but the types are bool, u8, i8, i16, i32, i64, f16, bf16, f32 and f64",
           excerpt(name));
  }

  std::optional<int> result(std::string_view name, Type type, int neutral,
                            std::initializer_list<Op> forbidden) {
    const int node = build_.cast(names_[name], type);
    for (const Op op : forbidden) {
      if (mod_.node(node).uses(op)) refuse("a mod's {} cannot depend on {}", name, Mod::name(op));
    }
    return node == neutral ? std::nullopt : std::optional(node);
  }

  Mod& mod_;
  ModBuilder build_;
  std::string_view rest_;
  std::map<std::string_view, int> names_;
  std::map<std::pair<bool, int>, Mod::Operand> declared_;
};

Mod::Mod(std::string_view text) {
  if (text.empty()) return;
  ModParser(*this, text).parse();
  place_operands();
  text_ = print();
}

}  // namespace maskforge
