#include "generator/cpu/ir.h"

#include <array>
#include <bit>

namespace maskforge::cpu {
namespace {

struct ScalarTraits {
  const char* name;
  int bytes;
};

constexpr std::array<ScalarTraits, 9> kScalars{{{"i1", 1},
                                                {"i8", 1},
                                                {"i16", 2},
                                                {"i32", 4},
                                                {"i64", 8},
                                                {"half", 2},
                                                {"float", 4},
                                                {"double", 8},
                                                {"ptr", 8}}};

const ScalarTraits& traits(Scalar scalar) { return kScalars.at(static_cast<std::size_t>(scalar)); }

template <class Item>
std::string list_of(std::size_t count, Item item) {
  std::string list;
  for (std::size_t i = 0; i < count; ++i) list += (i == 0 ? "" : ", ") + item(i);
  return list;
}

// The operand that is no literal.
const Value& lead(const Value& a, const Value& b) { return a.function() != nullptr ? a : b; }

Value binary(const char* for_integers, const char* for_reals, const Value& a, const Value& b,
             std::optional<Scalar> result = {}) {
  const Type type = lead(a, b).type();
  return lead(a, b).function()->emit(
      {result.value_or(type.scalar), type.lanes},
      fmt::format("{} {} {}, {}", type.is_real() ? for_reals : for_integers, type.text(),
                  a.text(type), b.text(type)));
}

bool are_literals(const Value& a, const Value& b) { return a.literal() && b.literal(); }

Value splat(const Value& scalar, int lanes) {
  const Type type{scalar.type().scalar, lanes};
  const Value first = scalar.function()->emit(
      type, fmt::format("insertelement {} poison, {}, i64 0", type.text(), scalar.typed_text()));
  return shuffle(first, first, lanes, [](int /*lane*/) { return 0; });
}

}  // namespace

int size_of(Scalar scalar) { return traits(scalar).bytes; }

std::string Type::text() const {
  return lanes == 0 ? traits(scalar).name : fmt::format("<{} x {}>", lanes, traits(scalar).name);
}

std::string Value::text(Type as) const {
  if (function_ != nullptr) return name_;
  if (as.lanes > 0) {
    if (whole_ == 0) return "zeroinitializer";
    const std::string lane = Type{as.scalar}.text() + " " + text({as.scalar});
    return fmt::format("<{}>", list_of(as.lanes, [&](std::size_t) { return std::string(lane); }));
  }
  if (!as.is_real()) return std::to_string(whole_.value());
  // A float is written as the bits of the double that equals it.
  const double exact = as.scalar == Scalar::f64 ? real_ : static_cast<float>(real_);
  return fmt::format("0x{:016X}", std::bit_cast<u64>(exact));
}

Value operator+(const Value& a, const Value& b) {
  if (are_literals(a, b)) return *a.literal() + *b.literal();
  if (a.literal() == 0 || b.literal() == 0) return lead(a, b);
  return binary("add", "fadd", a, b);
}

Value operator-(const Value& a, const Value& b) {
  if (are_literals(a, b)) return *a.literal() - *b.literal();
  return b.literal() == 0 ? a : binary("sub", "fsub", a, b);
}

Value operator*(const Value& a, const Value& b) {
  if (are_literals(a, b)) return *a.literal() * *b.literal();
  if (a.literal() == 1 || b.literal() == 1) return lead(a, b);
  if (!lead(a, b).type().is_real() && (a.literal() == 0 || b.literal() == 0)) return 0;
  return binary("mul", "fmul", a, b);
}

Value operator/(const Value& a, const Value& b) {
  if (are_literals(a, b)) return *a.literal() / *b.literal();
  return b.literal() == 1 ? a : binary("udiv", "fdiv", a, b);
}

Value operator%(const Value& a, const Value& b) {
  if (are_literals(a, b)) return *a.literal() % *b.literal();
  return b.literal() == 1 ? Value(0) : binary("urem", "", a, b);
}

Value operator&(const Value& a, const Value& b) { return binary("and", "", a, b); }
Value operator|(const Value& a, const Value& b) { return binary("or", "", a, b); }
Value operator<<(const Value& a, const Value& b) { return binary("shl", "", a, b); }
Value operator>>(const Value& a, const Value& b) { return binary("lshr", "", a, b); }

Value less(const Value& a, const Value& b) {
  if (are_literals(a, b)) return *a.literal() < *b.literal() ? 1 : 0;
  return binary("icmp slt", "fcmp olt", a, b, Scalar::i1);
}

Value equal(const Value& a, const Value& b) {
  if (are_literals(a, b)) return a.literal() == b.literal() ? 1 : 0;
  return binary("icmp eq", "fcmp oeq", a, b, Scalar::i1);
}

Value select(const Value& condition, const Value& yes, const Value& no) {
  if (condition.literal()) return condition.literal() == 0 ? no : yes;
  const Type type = lead(yes, no).type();
  return condition.function()->emit(
      type, fmt::format("select {0}, {1} {2}, {1} {3}", condition.typed_text(), type.text(),
                        yes.text(type), no.text(type)));
}

Value min(const Value& a, const Value& b) { return select(less(a, b), a, b); }
Value max(const Value& a, const Value& b) { return select(less(b, a), a, b); }

Value multiply_add(const Value& a, const Value& b, const Value& c) {
  const Type type = lead(a, b).type();
  Function& function = *lead(a, b).function();
  const std::string name =
      fmt::format("@llvm.fmuladd.v{}f{}", type.lanes, 8 * size_of(type.scalar));
  function.declare(fmt::format("declare {0} {1}({0}, {0}, {0})", type.text(), name));
  return function.emit(type, fmt::format("call {0} {1}({0} {2}, {0} {3}, {0} {4})", type.text(),
                                         name, a.text(type), b.text(type), c.text(type)));
}

Value cast(std::string_view instruction, const Value& value, Scalar to) {
  const Type type{to, value.lanes()};
  return value.function()->emit(
      type, fmt::format("{} {} to {}", instruction, value.typed_text(), type.text()));
}

Value shuffle(const Value& a, const Value& b, int lanes, const std::function<int(int)>& source) {
  const std::string mask = list_of(lanes, [&](std::size_t lane) {
    return fmt::format("i32 {}", source(static_cast<int>(lane)));
  });
  return a.function()->emit({a.type().scalar, lanes},
                            fmt::format("shufflevector {}, {} {}, <{} x i32> <{}>", a.typed_text(),
                                        a.type().text(), b.text(a.type()), lanes, mask));
}

Value resize(const Value& vector, int lanes) {
  if (vector.lanes() == lanes) return vector;
  return shuffle(vector, 0, lanes, [&](int lane) { return std::min(lane, vector.lanes()); });
}

Value slice(const Value& vector, int first, int lanes) {
  if (vector.lanes() == lanes) return vector;
  return shuffle(vector, vector, lanes, [&](int lane) { return first + lane; });
}

Value first_lanes(const Value& count, Type vector) {
  const std::string indices = list_of(vector.lanes, [&](std::size_t lane) {
    return fmt::format("{} {}.0", traits(vector.scalar).name, lane);
  });
  return less({*count.function(), vector, "<" + indices + ">"},
              splat(cast("sitofp", count, vector.scalar), vector.lanes));
}

Pointer Pointer::operator+(const Value& elements) const {
  if (elements.literal() == 0) return *this;
  return {address.function()->emit({Scalar::ptr},
                                   fmt::format("getelementptr {}, {}, {}", traits(element).name,
                                               address.typed_text(), elements.typed_text())),
          element};
}

Value Pointer::load(int lanes) const {
  const Type type{element, lanes};
  return address.function()->emit(type, fmt::format("load {}, {}, align {}", type.text(),
                                                    address.typed_text(), size_of(element)));
}

void Pointer::store(const Value& value) const {
  address.function()->emit(fmt::format("store {}, {}, align {}", value.typed_text(),
                                       address.typed_text(), size_of(element)));
}

Value Pointer::broadcast(int lanes, int run) const {
  if (run == 1) return splat(load(0), lanes);
  const Value elements = load(run);
  return shuffle(elements, elements, lanes, [&](int lane) { return lane % run; });
}

Value Pointer::operator[](const Value& index) const {
  return cast("zext", (*this + index).load(0), Scalar::i64);
}

void Pointer::prefetch(i64 elements) const {
  address.function()->declare("declare void @llvm.prefetch.p0(ptr, i32, i32, i32)");
  for (i64 done = 0; done < elements; done += kCacheLine / size_of(element)) {
    address.function()->emit(fmt::format("call void @llvm.prefetch.p0({}, i32 0, i32 3, i32 1)",
                                         (*this + done).address.typed_text()));
  }
}

Values Function::loop(const Value& begin, const Value& end, i64 step, const Values& carried,
                      const LoopBody& body) {
  if (are_literals(begin, end) && *end.literal() - *begin.literal() <= step) {
    return *begin.literal() < *end.literal() ? body(begin, carried) : carried;
  }
  const std::string before = block_;
  const std::string head = fresh('b');
  const std::string exit = fresh('b');
  branch(less(begin, end), head, exit);
  begin_block(head);

  // The phis are completed once the body has given their second operands.
  const std::size_t first_phi = lines_.size();
  const auto phi = [&](const Value& initial) {
    return emit(initial.type(), fmt::format("phi {} [{}, %{}]", initial.type().text(),
                                            initial.text(initial.type()), before));
  };
  const auto complete = [&](std::size_t line, const Value& again) {
    lines_[line] += fmt::format(", [{}, %{}]", again.text(again.type()), block_);
  };
  const Value index = phi(begin);
  Values current;
  for (const Value& initial : carried) current.push_back(phi(initial));
  const Values next = body(index, current);
  const Value next_index = index + step;
  complete(first_phi, next_index);
  for (std::size_t i = 0; i < carried.size(); ++i) complete(first_phi + 1 + i, next.at(i));
  branch(less(next_index, end), head, exit);

  lines_.push_back(exit + ":");
  Values results;
  for (std::size_t i = 0; i < carried.size(); ++i) {
    results.push_back(phi(carried[i]));
    complete(lines_.size() - 1, next[i]);
  }
  block_ = exit;
  return results;
}

void Function::loop(const Value& begin, const Value& end, i64 step,
                    const std::function<void(const Value&)>& body) {
  loop(begin, end, step, {}, [&](const Value& index, Values none) {
    body(index);
    return none;
  });
}

void Function::loop_by_vectors(const Value& count, int lanes,
                               const std::function<void(const Value&, int)>& body) {
  const Value whole = count / lanes * lanes;
  loop(0, whole, lanes, [&](const Value& index) { body(index, lanes); });
  loop(whole, count, 1, [&](const Value& index) { body(index, 1); });
}

void Function::when(const Value& condition, const std::function<void()>& then,
                    const std::function<void()>& otherwise) {
  if (condition.literal()) {
    if (const auto& arm = condition.literal() == 0 ? otherwise : then) arm();
    return;
  }
  const std::string yes = fresh('b');
  const std::string no = fresh('b');
  const std::string after = otherwise ? fresh('b') : no;
  const auto arm = [&](const std::string& label, const std::function<void()>& fill) {
    begin_block(label);
    fill();
    emit("br label %" + after);
  };
  branch(condition, yes, no);
  arm(yes, then);
  if (otherwise) arm(no, otherwise);
  begin_block(after);
}

void Function::call(std::string_view function, const Values& arguments) {
  emit(fmt::format("call void @{}({})", function, list_of(arguments.size(), [&](std::size_t i) {
                     return arguments[i].typed_text();
                   })));
}

Value Function::emit(Type type, std::string_view instruction) {
  std::string name = "%" + fresh('v');
  emit(fmt::format("{} = {}", name, instruction));
  return {*this, type, std::move(name)};
}

void Function::emit(std::string_view instruction) {
  lines_.push_back(fmt::format("  {}", instruction));
}

void Function::begin_block(const std::string& label) {
  lines_.push_back(label + ":");
  block_ = label;
}

void Function::branch(const Value& condition, const std::string& yes, const std::string& no) {
  emit(fmt::format("br i1 {}, label %{}, label %{}", condition.text({Scalar::i1}), yes, no));
}

std::string Function::body() const {
  std::string text;
  for (const std::string& line : lines_) text += line + "\n";
  return text + "  ret void\n";
}

}  // namespace maskforge::cpu
