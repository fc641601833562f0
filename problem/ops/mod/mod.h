// What modifies attention's scores, masks single tokens, and adds a sink to the softmax: a graph of
// typed operations. docs/attention-mods.md has the language. Generators read the graph, so no text
// of a user reaches a kernel's source.
#pragma once

#include <array>
#include <optional>

#include "base/basics.h"

namespace maskforge {

class Mod {
 public:
  static constexpr int kMaxTensors = 8;
  static constexpr int kMaxRank = 4;
  // Of a launch: a size and a stride for each dimension of each tensor, and the numbers.
  static constexpr int kMaxWords = 24;
  // A lower score hides its key, since it is no f32 to the base 2.
  static constexpr double kLowestScore = -2.3586576e38;

  enum class Type { boolean, int32, int64, real };  // in the order of promotion
  enum class Stored { boolean, u8, i8, i16, int32, int64, f16, bf16, f32, f64 };
  // clang-format off
  enum class Op {
    b, h, q, k, row, score, constant, number, load, cast,
    add, sub, mul, div, floordiv, mod, bit_and, bit_or, bit_xor, shl, shr, eq, lt, le, where,
    floor, exp, log, log2, tanh, sqrt,
  };
  // clang-format on

  // Its operands have one type, but for a load's and the condition of `where`.
  struct Node {
    Op op;
    Type type;
    std::vector<int> operands = {};  // earlier nodes
    i64 value = 0;  // of a constant, where a real has a double's bits; or which number or tensor
    u64 ops = 0;    // a bit for its own and for each that it depends on

    bool uses(Op other) const { return (ops >> static_cast<int>(other) & 1) != 0; }
    auto operator<=>(const Node&) const = default;
  };

  // A tensor or a number. Each dimension has two words, and a real number has a double's bits.
  struct Operand {
    Stored stored = Stored::f32;
    int rank = 0;
    int word = -1;  // its first, unless it is unused

    bool is_used() const { return word >= 0; }
  };

  Mod() = default;
  explicit Mod(std::string_view text);

  // Canonical, and empty if it does nothing.
  const std::string& text() const { return text_; }

  // The nodes of its results. The slope is d(score)/d(score), and is absent if that is 1.
  std::optional<int> score() const { return score_; }
  std::optional<int> slope() const { return slope_; }
  std::optional<int> mask() const { return mask_; }
  std::optional<int> sink() const { return sink_; }

  const Node& node(int index) const { return nodes_[index]; }
  int size() const { return static_cast<int>(nodes_.size()); }
  // All nodes that those need, each after its operands.
  std::vector<int> needed_by(std::initializer_list<std::optional<int>> results) const;

  const std::array<Operand, kMaxTensors>& tensors() const { return tensors_; }
  const std::array<Operand, kMaxWords>& numbers() const { return numbers_; }
  int words() const { return words_; }

  static std::string_view name(Op op);
  static std::string_view name(Stored stored);
  static int bytes(Stored stored);
  static Type type_of(Stored stored);
  static DType dtype_of(Stored real);

 private:
  friend class ModParser;

  void place_operands();
  std::string print() const;

  std::vector<Node> nodes_;
  std::optional<int> score_, slope_, mask_, sink_;
  std::array<Operand, kMaxTensors> tensors_;
  std::array<Operand, kMaxWords> numbers_;
  int words_ = 0;
  std::string text_;
};

}  // namespace maskforge
