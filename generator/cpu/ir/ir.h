// Writes LLVM IR as text, in SSA form. C++ operators on values append instructions to the function
// that the values belong to, so a generator reads like the kernel that it generates.
#pragma once

#include <functional>
#include <optional>
#include <set>

#include "base/basics.h"

namespace maskforge::cpu {

constexpr int kCacheLine = 64;
constexpr i64 kPage = 4096;

enum class Scalar { i1, i8, i16, i32, i64, f16, f32, f64, ptr };

int size_of(Scalar scalar);

struct Type {
  Scalar scalar = Scalar::i64;
  int lanes = 0;  // 0 is no vector

  const std::string& text() const;
  bool is_real() const { return scalar >= Scalar::f16 && scalar <= Scalar::f64; }
};

class Function;

// A literal belongs to no function, and takes the type of the value that it is combined with.
class Value {
 public:
  Value(int literal) : Value(i64{literal}) {}
  Value(i64 literal) : whole_(literal), real_(static_cast<double>(literal)) {}
  Value(double literal) : real_(literal) {}
  Value(Function& function, Type type, std::string name)
      : function_(&function), type_(type), name_(std::move(name)) {}

  Function* function() const { return function_; }
  Type type() const { return type_; }
  int lanes() const { return type_.lanes; }
  std::optional<i64> literal() const { return whole_; }

  std::string text(Type as) const;
  std::string text() const { return text(type_); }
  std::string typed_text() const { return type_.text() + " " + text(); }

 private:
  Function* function_ = nullptr;
  Type type_;
  std::string name_;
  std::optional<i64> whole_;
  double real_ = 0;
};

using Values = std::vector<Value>;

// Integers are signed, but those that are divided or shifted right must not be negative.
Value operator+(const Value& a, const Value& b);
Value operator-(const Value& a, const Value& b);
Value operator*(const Value& a, const Value& b);
Value operator/(const Value& a, const Value& b);
Value operator%(const Value& a, const Value& b);
Value operator&(const Value& a, const Value& b);
Value operator|(const Value& a, const Value& b);
Value operator<<(const Value& a, const Value& b);
Value operator>>(const Value& a, const Value& b);

// Both are false for a NaN.
Value less(const Value& a, const Value& b);
Value equal(const Value& a, const Value& b);
Value select(const Value& condition, const Value& yes, const Value& no);
Value min(const Value& a, const Value& b);
Value max(const Value& a, const Value& b);
// a * b + c, fused where the CPU can.
Value multiply_add(const Value& a, const Value& b, const Value& c);

// `instruction` is one of LLVM's casts, such as zext.
Value cast(std::string_view instruction, const Value& value, Scalar to);
// Lane i of the result is lane source(i) of a followed by b.
Value shuffle(const Value& a, const Value& b, int lanes, const std::function<int(int)>& source);
// Drops lanes, or adds zeros.
Value resize(const Value& vector, int lanes);
Value slice(const Value& vector, int first, int lanes);
// Fills `lanes` with the first `run` lanes, over and over.
Value repeat(const Value& vector, int run, int lanes);
// The condition that selects the first `count` lanes, any i64, of a vector of reals.
Value first_lanes(const Value& count, Type vector);

// An address, and the type of the elements there. They need no more than their own alignment.
struct Pointer {
  Value address;
  Scalar element;

  Pointer operator+(const Value& elements) const;
  // The same address, of which LLVM no longer sees how it was computed. Its search for a loop's
  // cheapest addresses can otherwise take a second.
  Pointer opaque() const;
  // Touches exactly so many elements.
  Value load(int lanes) const;
  // The same, where registers are scarce. LLVM moves a plain load up to those of its neighbours.
  Value load_in_order(int lanes) const;
  // `count` elements, followed by zeros.
  Value load_masked(int count, int lanes) const;
  void store(const Value& value) const;
  // Repeats a run of so many elements.
  Value broadcast(int lanes, int run = 1) const;
  // An entry of a table of unsigned numbers, as an i64.
  Value operator[](const Value& index) const;
  // The cache lines of so many elements. The address need not be valid.
  void prefetch(i64 elements) const;
};

class Function {
 public:
  // Declarations of the intrinsics that it uses go into `declarations`.
  explicit Function(std::set<std::string>& declarations) : declarations_(declarations) {}
  Function(const Function&) = delete;
  Function& operator=(const Function&) = delete;

  Value constant(Type type, const Value& literal) { return {*this, type, literal.text(type)}; }

  // Runs `body` for begin, begin + step and so on below end. It gets the values that the previous
  // iteration returned, at first `carried`, and the last ones are the loop's result.
  using LoopBody = std::function<Values(const Value& index, Values carried)>;
  Values loop(const Value& begin, const Value& end, i64 step, const Values& carried,
              const LoopBody& body);
  void loop(const Value& begin, const Value& end, i64 step,
            const std::function<void(const Value& index)>& body);
  // The tasks take `count` items in turn. `task` is this one's number, and that of all.
  void loop_in_turns(const Values& task, const Value& count,
                     const std::function<void(const Value& index)>& body);
  // Covers `count` elements with whole vectors, and then one by one.
  void loop_by_vectors(const Value& count, int lanes,
                       const std::function<void(const Value& index, int lanes)>& body);
  void when(const Value& condition, const std::function<void()>& then,
            const std::function<void()>& otherwise = {});
  void call(std::string_view function, const Values& arguments);

  // An instruction is given in parts, and not formatted, since a live layer writes its kernels
  // again for each new mask.
  using Parts = std::initializer_list<std::string_view>;
  Value emit(Type type, Parts instruction);
  void emit(Parts instruction) { add_line({}, instruction); }
  void declare(const std::string& declaration) { declarations_.insert(declaration); }

  // What follows the label `entry`.
  std::string body() const;

 private:
  std::string fresh(char prefix) { return prefix + std::to_string(names_++); }
  void add_line(std::string_view result, Parts instruction);
  void begin_block(const std::string& label);
  void branch(const Value& condition, const std::string& yes, const std::string& no,
              std::string_view hint = {});

  std::set<std::string>& declarations_;
  std::vector<std::string> lines_;
  std::string block_ = "entry";
  int names_ = 0;
};

}  // namespace maskforge::cpu
