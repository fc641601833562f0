#include "simulator/kernel_text.h"

#include <cmath>
#include <sstream>

#include "base/dtype.h"
#include "problem/ops/experts.h"
#include "problem/reference/linear_reference.h"

namespace maskforge::test {
namespace {

// The text between the next `open` and the `close` after it, which are then consumed.
std::optional<std::string> take_between(std::string_view& text, std::string_view open,
                                        std::string_view close) {
  const std::size_t start = text.find(open);
  if (start == std::string_view::npos) return std::nullopt;
  text.remove_prefix(start + open.size());
  const std::string_view inside = text.substr(0, text.find(close));
  text.remove_prefix(inside.size());
  return std::string(inside);
}

std::string between(std::string_view text, std::string_view open, std::string_view close) {
  return take_between(text, open, close).value();
}

}  // namespace

KernelText::KernelText(std::string_view source, const Plan& plan, const KernelLaunch& launch,
                       const Call& call)
    : launch_(launch), call_(call), workspace_bytes_(plan.workspace_for(call)) {
  const std::string config = between(source, "kConfig{", "\n};") + "\n";
  for (std::string_view rest = config; const auto name = take_between(rest, "\n    .", " ");) {
    fields_[*name] = take_between(rest, "= ", ",\n").value();
  }
  if (fields_.contains("element"))
    dtype_ = parse_name<DType>(between(fields_.at("element"), "::", " "));
  if (fields_.contains("epilogue")) {
    const std::string& epilogue = fields_.at("epilogue");
    activation_ = parse_name<Activation>(between(epilogue, "Activation::", ","));
    bias_ = between(epilogue, ".bias = ", ",") == "true";
    residual_ = between(epilogue, ".residual = ", ",") == "true";
    gated_ = epilogue.find(".gated = true") != std::string::npos;
    order_rows_ = std::stoi(between(epilogue, ".order_rows = ", "}"));
  }

  for (std::string_view rest = source;
       const auto name = take_between(rest, "constexpr i64 ", " ");) {
    numbers_[*name] = std::stoll(take_between(rest, "= ", ";").value());
  }
  for (std::string_view rest = source; const auto name = take_between(rest, ") u32 ", "[");) {
    std::istringstream words(take_between(rest, "{", "}").value());
    for (u32 word = 0; words >> word; words.ignore()) tables_[*name].push_back(word);
  }

  std::istringstream parameters(between(source, launch.entry + "(", ") {"));
  for (const Argument& argument : launch.arguments) {
    std::string name;
    expect(static_cast<bool>(std::getline(parameters, name, ',')), "an argument has a parameter");
    name = name.substr(name.rfind(' ') + 1);
    if (const auto* quantity = std::get_if<Quantity>(&argument))
      numbers_[name] = quantity->in(call);
    if (const auto* table = std::get_if<TableArgument>(&argument))
      tables_[name] = plan.tables.at(table->table);
    if (const auto* map = std::get_if<TensorMapArgument>(&argument)) maps_[name] = map;
    if (std::holds_alternative<WorkspaceArgument>(argument)) pointers_[name] = call.workspace;
    if (const auto* buffer = std::get_if<BufferArgument>(&argument)) {
      pointers_[name] = const_cast<void*>(call.buffers.at(buffer->buffer));
    }
  }
  expect(parameters.eof(), "a parameter has an argument");
}

std::string KernelText::member(const std::string& field, const std::string& name) const {
  const std::string value = between(fields_.at(field), "." + name + " = ", ",");
  return value.substr(0, value.find('}'));
}

int KernelText::element_bytes() const { return size_of(dtype_); }

double KernelText::load(const std::string& name, i64 index) const {
  return load_element(dtype_, pointers_.at(name), index);
}

void KernelText::store(const std::string& name, i64 index, double value) const {
  store_element(dtype_, pointers_.at(name), index, value);
}

void* KernelText::element(const TensorMapArgument& map, std::initializer_list<i64> place) const {
  char* address = static_cast<char*>(const_cast<void*>(call_.buffers.at(map.buffer)));
  i64 offset = map.offset_bytes.in(call_);
  expect(place.size() == map.sizes.size(), "a map's rank");
  expect((reinterpret_cast<std::intptr_t>(address) + offset) % 16 == 0, "TMA's alignment");
  for (std::size_t i = 0; i < place.size(); ++i) {
    const i64 stride = i == 0 ? map.element_bytes : map.stride_bytes.at(i - 1).in(call_);
    expect(i == 0 || stride % 16 == 0, "TMA's strides");
    if (place.begin()[i] >= map.sizes[i].in(call_)) return nullptr;
    offset += place.begin()[i] * stride;
  }
  return address + offset;
}

double KernelText::load(const std::string& name, std::initializer_list<i64> place) const {
  const TensorMapArgument& map = *maps_.at(name);
  const void* const address = element(map, place);
  if (address == nullptr) return 0;
  if (map.element_bytes == 1) return from_e4m3(*static_cast<const std::uint8_t*>(address));
  return load_element(map.element_bytes == 4 ? DType::f32 : dtype_, address, 0);
}

double KernelText::load(const std::string& name, i64 row, i64 col) const {
  return load(name, {col, row});
}

void KernelText::store(const std::string& name, i64 row, i64 col, double value) const {
  const TensorMapArgument& map = *maps_.at(name);
  void* const address = element(map, {col, row});
  if (address == nullptr) return;
  if (map.element_bytes == 1) {
    *static_cast<std::uint8_t*>(address) = to_e4m3(value);
  } else {
    store_element(dtype_, address, 0, value);
  }
}

Shape KernelText::box(const std::string& name) const {
  return {maps_.at(name)->box.at(1), maps_.at(name)->box.at(0)};
}

double KernelText::activate(double sum) const { return maskforge::activate(activation_, sum); }

void KernelText::store_output(i64 expert, i64 token, i64 row,
                              std::array<double, 2> accumulators) const {
  if (token >= number("batch") || row >= number("rows")) return;
  if (order_rows_ > 0)
    row = table("row_order").at(row / order_rows_) * order_rows_ + row % order_rows_;
  store("y", token * number("y_stride") + row,
        visit_output([&](int side) { return accumulators.at(side); },
                     [&](int side) {
                       return load("bias", (expert * sides() + side) * number("rows") + row);
                     },
                     [&] { return load("residual", token * number("residual_stride") + row); }));
}

std::span<const i32> KernelText::ends(int experts) const {
  return {static_cast<const i32*>(pointer("ends")), static_cast<std::size_t>(experts)};
}

std::vector<Range> KernelText::runs(int experts) const {
  if (experts == 0) return {{0, number("batch")}};
  return runs_of(ends(experts), number("batch"));
}

double KernelText::empty_sum(int experts) const {
  return experts == 0 || are_valid_ends(ends(experts), number("batch")) ? 0 : NAN;
}

void KernelText::fill_last_rows(int experts) const {
  const double value = empty_sum(experts);
  for (i64 token = runs(experts).back().end; token < number("batch"); ++token) {
    expect(grid(0) * grid(1) * grid(2) > 0, "some CTA writes the rows after the last run");
    for (i64 row = 0; row < number("rows"); ++row)
      store("y", token * number("y_stride") + row, value);
  }
}

}  // namespace maskforge::test
