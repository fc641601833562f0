#include "generator/cpu/ir/ir.h"

#include <array>
#include <bit>
#include <utility>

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

constexpr int kMaxLanes = 16;

// What `make` gives for the type, made once for every type.
template <class Make>
const std::string& for_type(Type type, Make make) {
  static const auto kTexts = [&] {
    std::array<std::array<std::string, kMaxLanes + 1>, kScalars.size()> texts;
    for (std::size_t scalar = 0; scalar < texts.size(); ++scalar) {
      for (int lanes = 0; lanes <= kMaxLanes; ++lanes) {
        texts.at(scalar).at(lanes) = make(Type{static_cast<Scalar>(scalar), lanes});
      }
    }
    return texts;
  }();
  return kTexts.at(static_cast<std::size_t>(type.scalar)).at(type.lanes);
}

template <class Item>
std::string list_of(std::size_t count, Item item) {
  std::string list;
  for (std::size_t i = 0; i < count; ++i) list.append(i == 0 ? "" : ", ").append(item(i));
  return list;
}

// The operand that is no literal.
const Value& lead(const Value& a, const Value& b) { return a.function() != nullptr ? a : b; }

Value binary(const char* for_integers, const char* for_reals, const Value& a, const Value& b,
             std::optional<Scalar> result = {}) {
  const Type type = lead(a, b).type();
  return lead(a, b).function()->emit({result.value_or(type.scalar), type.lanes},
                                     {type.is_real() ? for_reals : for_integers, " ", type.text(),
                                      " ", a.text(type), ", ", b.text(type)});
}

bool are_literals(const Value& a, const Value& b) { return a.literal() && b.literal(); }

Value splat(const Value& scalar, int lanes) {
  const Type type{scalar.type().scalar, lanes};
  const Value first = scalar.function()->emit(
      type, {"insertelement ", type.text(), " poison, ", scalar.typed_text(), ", i64 0"});
  return scalar.function()->emit(
      type, {"shufflevector ", type.text(), " ", first.text(), ", ", type.text(), " poison, ",
             Type{Scalar::i32, lanes}.text(), " zeroinitializer"});
}

Value emit_load(std::string_view instruction, const Pointer& from, int lanes) {
  const Type type{from.element, lanes};
  return from.address.function()->emit(
      type, {instruction, type.text(), ", ptr ", from.address.text(), ", align ",
             std::to_string(size_of(from.element))});
}

}  // namespace

int size_of(Scalar scalar) { return traits(scalar).bytes; }

const std::string& Type::text() const {
  return for_type(*this, [](Type type) -> std::string {
    const char* const name = traits(type.scalar).name;
    return type.lanes == 0 ? name : fmt::format("<{} x {}>", type.lanes, name);
  });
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
      type, {"select ", condition.typed_text(), ", ", type.text(), " ", yes.text(type), ", ",
             type.text(), " ", no.text(type)});
}

Value min(const Value& a, const Value& b) { return select(less(a, b), a, b); }
Value max(const Value& a, const Value& b) { return select(less(b, a), a, b); }

Value multiply_add(const Value& a, const Value& b, const Value& c) {
  const Type type = lead(a, b).type();
  Function& function = *lead(a, b).function();
  static constexpr auto kSignature = [](Type of) {
    return fmt::format("{} @llvm.fmuladd.v{}f{}(", of.text(), of.lanes, 8 * size_of(of.scalar));
  };
  function.declare(for_type(type, [](Type of) {
    return fmt::format("declare {0}{1}, {1}, {1})", kSignature(of), of.text());
  }));
  const std::string& each = type.text();
  return function.emit(type, {"call ", for_type(type, kSignature), each, " ", a.text(type), ", ",
                              each, " ", b.text(type), ", ", each, " ", c.text(type), ")"});
}

Value cast(std::string_view instruction, const Value& value, Scalar to) {
  const Type type{to, value.lanes()};
  return value.function()->emit(type, {instruction, " ", value.typed_text(), " to ", type.text()});
}

Value shuffle(const Value& a, const Value& b, int lanes, const std::function<int(int)>& source) {
  const std::string mask = list_of(lanes, [&](std::size_t lane) {
    return "i32 " + std::to_string(source(static_cast<int>(lane)));
  });
  return a.function()->emit(
      {a.type().scalar, lanes},
      {"shufflevector ", a.type().text(), " ", a.text(), ", ", a.type().text(), " ",
       b.text(a.type()), ", ", Type{Scalar::i32, lanes}.text(), " <", mask, ">"});
}

Value resize(const Value& vector, int lanes) {
  if (vector.lanes() == lanes) return vector;
  return shuffle(vector, 0, lanes, [&](int lane) { return std::min(lane, vector.lanes()); });
}

Value slice(const Value& vector, int first, int lanes) {
  if (vector.lanes() == lanes) return vector;
  return shuffle(vector, vector, lanes, [&](int lane) { return first + lane; });
}

Value repeat(const Value& vector, int run, int lanes) {
  return shuffle(vector, vector, lanes, [&](int lane) { return lane % run; });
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
  return {address.function()->emit({Scalar::ptr}, {"getelementptr ", traits(element).name, ", ptr ",
                                                   address.text(), ", i64 ", elements.text()}),
          element};
}

Pointer Pointer::opaque() const {
  return {address.function()->emit({Scalar::ptr}, {"freeze ptr ", address.text()}), element};
}

Value Pointer::load(int lanes) const { return emit_load("load ", *this, lanes); }

Value Pointer::load_in_order(int lanes) const { return emit_load("load volatile ", *this, lanes); }

Value Pointer::load_masked(int count, int lanes) const {
  const Type type{element, lanes};
  const std::string& flags = Type{Scalar::i1, lanes}.text();
  const std::string signature = fmt::format("{} @llvm.masked.load.v{}{}{}.p0(", type.text(), lanes,
                                            type.is_real() ? 'f' : 'i', 8 * size_of(element));
  const std::string mask = list_of(
      lanes, [&](std::size_t lane) { return std::cmp_less(lane, count) ? "i1 true" : "i1 false"; });
  Function& function = *address.function();
  function.declare(fmt::format("declare {}ptr, i32, {}, {})", signature, flags, type.text()));
  return function.emit(
      type, {"call ", signature, "ptr ", address.text(), ", i32 ", std::to_string(size_of(element)),
             ", ", flags, " <", mask, ">, ", type.text(), " zeroinitializer)"});
}

void Pointer::store(const Value& value) const {
  address.function()->emit({"store ", value.type().text(), " ", value.text(), ", ptr ",
                            address.text(), ", align ", std::to_string(size_of(element))});
}

Value Pointer::broadcast(int lanes, int run) const {
  return run == 1 ? splat(load(0), lanes) : repeat(load(run), run, lanes);
}

Value Pointer::operator[](const Value& index) const {
  return cast("zext", (*this + index).load(0), Scalar::i64);
}

void Pointer::prefetch(i64 elements) const {
  address.function()->declare("declare void @llvm.prefetch.p0(ptr, i32, i32, i32)");
  for (i64 done = 0; done < elements; done += kCacheLine / size_of(element)) {
    address.function()->emit({"call void @llvm.prefetch.p0(ptr ", (*this + done).address.text(),
                              ", i32 0, i32 3, i32 1)"});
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
  // Unless it expects an iteration, LLVM sets up the carried values twice, for either way.
  constexpr std::string_view kLikely = R"(, !prof !{!"branch_weights", i32 15, i32 1})";
  branch(less(begin, end), head, exit, kLikely);
  begin_block(head);

  // The phis are completed once the body has given their second operands.
  const std::size_t first_phi = lines_.size();
  const auto phi = [&](const Value& initial) {
    return emit(initial.type(),
                {"phi ", initial.type().text(), " [", initial.text(), ", %", before, "]"});
  };
  const auto complete = [&](std::size_t line, const Value& again) {
    lines_[line] += ", [" + again.text() + ", %" + block_ + "]";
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

void Function::loop_in_turns(const Values& task, const Value& count,
                             const std::function<void(const Value&)>& body) {
  loop(0, (count + task[1] - 1 - task[0]) / task[1], 1,
       [&](const Value& turn) { body(task[0] + turn * task[1]); });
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
    emit({"br label %", after});
  };
  branch(condition, yes, no);
  arm(yes, then);
  if (otherwise) arm(no, otherwise);
  begin_block(after);
}

void Function::call(std::string_view function, const Values& arguments) {
  const std::string list =
      list_of(arguments.size(), [&](std::size_t i) { return arguments[i].typed_text(); });
  emit({"call void @", function, "(", list, ")"});
}

Value Function::emit(Type type, Parts instruction) {
  std::string name = "%" + fresh('v');
  add_line(name, instruction);
  return {*this, type, std::move(name)};
}

void Function::add_line(std::string_view result, Parts instruction) {
  std::size_t size = result.size() + 5;
  for (const std::string_view part : instruction) size += part.size();
  std::string& line = lines_.emplace_back("  ");
  line.reserve(size);
  if (!result.empty()) line.append(result).append(" = ");
  for (const std::string_view part : instruction) line += part;
}

void Function::begin_block(const std::string& label) {
  lines_.push_back(label + ":");
  block_ = label;
}

void Function::branch(const Value& condition, const std::string& yes, const std::string& no,
                      std::string_view hint) {
  emit({"br i1 ", condition.text({Scalar::i1}), ", label %", yes, ", label %", no, hint});
}

std::string Function::body() const {
  std::string text;
  for (const std::string& line : lines_) text.append(line).push_back('\n');
  text += "  ret void\n";
  return text;
}

}  // namespace maskforge::cpu
