#include "generator/cpu/ir/module.h"

#include "generator/cpu/abi.h"
#include "generator/cpu/threads.h"

namespace maskforge::cpu {
namespace {

constexpr const char* kEntry = "kernel";
// A larger table is passed as an argument, so that no mask makes a compile slow.
constexpr std::size_t kMaxBakedBytes = 1 << 20;

// Without these, LLVM splits 512-bit vectors in two.
constexpr std::string_view kAttributes =
    R"(attributes #0 = { noinline nounwind "min-legal-vector-width"="512" )"
    R"("prefer-vector-width"="512" })";

std::string escaped(ByteView bytes) {
  constexpr std::string_view kDigits = "0123456789ABCDEF";
  std::string text;
  for (const std::uint8_t byte : bytes) text += {'\\', kDigits[byte >> 4], kDigits[byte & 15]};
  return text;
}

std::vector<u32> two_to_a_word(std::span<const u32> entries) {
  const std::vector<std::uint16_t> halves(entries.begin(), entries.end());
  std::vector<u32> words(ceil_div(std::ssize(halves), 2));
  std::ranges::copy(bytes_of(halves), reinterpret_cast<std::uint8_t*>(words.data()));
  return words;
}

}  // namespace

Value Routine::argument(const std::string& name, const Argument& recipe, Scalar type) {
  module_.arguments_.try_emplace(name, recipe, Type{type});
  return {*this, {type}, "%" + name};
}

Pointer Routine::buffer(int slot, Scalar element) {
  return {argument(fmt::format("buffer.{}", slot), BufferArgument{slot}, Scalar::ptr), element};
}

Value Routine::scalar(int slot) {
  return argument(fmt::format("scalar.{}", slot), Quantity{.scalar = slot}, Scalar::i64);
}

Pointer Routine::table(const std::string& name) {
  const Table& table = module_.tables_.at(name);
  if (!table.live) return {{*this, {Scalar::ptr}, "@" + name}, table.element};
  return {argument("table." + name, TableArgument{*table.live}, Scalar::ptr), table.element};
}

Pointer Routine::scratch(i64 offset, Scalar element) {
  return {(Pointer{{*this, {Scalar::ptr}, "%scratch"}, Scalar::i8} + offset).address, element};
}

void Routine::call(std::string_view routine, Values arguments) {
  arguments.insert(arguments.begin(),
                   {{*this, {Scalar::ptr}, "%arguments"}, {*this, {Scalar::ptr}, "%scratch"}});
  Function::call(routine, arguments);
}

void Module::add_table(const std::string& name, std::span<const u32> entries, i64 limit) {
  const bool narrow = limit <= UINT16_MAX;
  std::vector<u32> words =
      narrow ? two_to_a_word(entries) : std::vector<u32>(entries.begin(), entries.end());
  Table& table = tables_[name] = {narrow ? Scalar::i16 : Scalar::i32};
  const ByteView bytes = bytes_of(words);
  if (binding_ == Binding::baked && bytes.size() <= kMaxBakedBytes) {
    constants_ += fmt::format("@{} = private constant [{} x i8] c\"{}\", align 64\n", name,
                              bytes.size(), escaped(bytes));
  } else {
    table.live = static_cast<int>(plan_.tables.size());
    plan_.tables.push_back(std::move(words));
  }
}

i64 Module::add_scratch(i64 bytes) {
  return std::exchange(scratch_bytes_, scratch_bytes_ + round_up(bytes, kScratchAlignment));
}

void Module::define(const std::string& name, const std::vector<std::string>& parameters,
                    const Body& body) {
  Routine routine(*this);
  std::string signature = "ptr noalias %arguments, ptr %scratch";
  Values values;
  for (const std::string& parameter : parameters) {
    signature += ", " + values.emplace_back(routine, Type{}, "%" + parameter).typed_text();
  }
  body(routine, values);
  functions_.push_back(
      {fmt::format("define {}void @{}({})", name == kEntry ? "" : "internal ", name, signature),
       routine.body()});
}

// Every routine starts with these loads, of which LLVM drops the unused ones. A pointer that is
// loaded inside a loop needs an index in every address, and Intel's CPUs then split a multiply-add
// from memory in two.
std::string Module::load_arguments() {
  std::string loads;
  for (const auto& [name, argument] : arguments_) {
    loads += fmt::format(
        "  %{0}.at = getelementptr i64, ptr %arguments, i64 {1}\n"
        "  %{0} = load {2}, ptr %{0}.at, align 8\n",
        name, launch_.arguments.size(), argument.second.text());
    launch_.arguments.push_back(argument.first);
  }
  return loads;
}

Plan Module::finish(const Body& entry) && {
  define(kEntry, {"task", "tasks"}, entry);
  const std::string loads = load_arguments();
  for (const auto& [head, body] : functions_) {
    launch_.source.append(head)
        .append(" #0 {\nentry:\n")
        .append(loads)
        .append(body)
        .append("}\n\n");
  }
  launch_.source += constants_;
  for (const std::string& declaration : declarations_) launch_.source += declaration + "\n";
  launch_.source += fmt::format("{}\n", kAttributes);
  launch_.entry = kEntry;
  launch_.grid[0] = Quantity::constant(tasks_of(plan_.config));
  launch_.threads = plan_.config.number("threads");
  // A page apart, or a thread's prefetcher would take lines that the next one is writing.
  plan_.workspace_bytes = launch_.threads * (round_up(scratch_bytes_, kPage) + kPage);
  plan_.launches.emplace_back(std::move(launch_));
  return std::move(plan_);
}

}  // namespace maskforge::cpu
