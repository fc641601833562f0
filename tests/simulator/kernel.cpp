#include "simulator/kernel.h"

#include <bit>
#include <cmath>
#include <numeric>

#include "base/dtype.h"
#include "problem/ops/experts.h"
#include "problem/reference/linear_reference.h"

namespace maskforge::test {

constexpr i64 kGroup = Linear::kStatisticsGroup;

SimulatedKernel::SimulatedKernel(KernelSpec spec, const Plan& plan, const KernelLaunch& launch,
                                 const Call& call)
    : launch_(launch),
      call_(call),
      workspace_bytes_(plan.workspace_for(call)),
      spec_(std::move(spec)) {
  expect(spec_.parameters.size() == launch.arguments.size(), "an argument for each parameter");
  for (std::size_t i = 0; i < launch.arguments.size(); ++i) {
    const std::string& name = spec_.parameters[i];
    const Argument& argument = launch.arguments[i];
    if (const auto* quantity = std::get_if<Quantity>(&argument))
      spec_.constants[name] = quantity->in(call);
    if (const auto* table = std::get_if<TableArgument>(&argument))
      spec_.tables[name] = plan.tables.at(table->table);
    if (const auto* map = std::get_if<TensorMapArgument>(&argument)) maps_[name] = map;
    if (std::holds_alternative<WorkspaceArgument>(argument)) pointers_[name] = call.workspace;
    if (const auto* buffer = std::get_if<BufferArgument>(&argument)) {
      pointers_[name] = const_cast<void*>(call.buffers.at(buffer->buffer));
    }
  }
}

double SimulatedKernel::load(const std::string& name, i64 index) const {
  return load_element(dtype_, pointers_.at(name), index);
}

void SimulatedKernel::store(const std::string& name, i64 index, double value) const {
  store_element(dtype_, pointers_.at(name), index, value);
}

void* SimulatedKernel::element(const TensorMapArgument& map,
                               std::initializer_list<i64> place) const {
  const void* const base =
      map.buffer == TensorMapArgument::kWorkspace ? call_.workspace : call_.buffers.at(map.buffer);
  char* address = static_cast<char*>(const_cast<void*>(base));
  i64 offset = map.offset_bytes.in(call_);
  expect(place.size() == map.sizes.size(), "a map's rank");
  expect((reinterpret_cast<std::intptr_t>(address) + offset) % 16 == 0, "TMA's alignment");
  for (std::size_t i = 0; i < place.size(); ++i) {
    const i64 stride = i == 0 ? map.element_bytes : map.stride_bytes.at(i - 1).in(call_);
    expect(i == 0 || stride % 16 == 0, "TMA's strides");
    if (place.begin()[i] < 0 || place.begin()[i] >= map.sizes[i].in(call_)) return nullptr;
    offset += place.begin()[i] * stride;
  }
  return address + offset;
}

double SimulatedKernel::load(const std::string& name, std::initializer_list<i64> place) const {
  const TensorMapArgument& map = *maps_.at(name);
  const void* const address = element(map, place);
  if (address == nullptr) return 0;
  if (map.element_bytes == 1) return from_e4m3(*static_cast<const std::uint8_t*>(address));
  return load_element(map.element_bytes == 4 ? DType::f32 : dtype_, address, 0);
}

double SimulatedKernel::load(const std::string& name, i64 row, i64 col) const {
  return load(name, {col, row});
}

void SimulatedKernel::store(const std::string& name, i64 row, i64 col, double value) const {
  const TensorMapArgument& map = *maps_.at(name);
  void* const address = element(map, {col, row});
  if (address == nullptr) return;
  if (map.element_bytes == 1) {
    *static_cast<std::uint8_t*>(address) = to_e4m3(value);
  } else {
    store_element(dtype_, address, 0, value);
  }
}

Shape SimulatedKernel::box(const std::string& name) const {
  return {maps_.at(name)->box.at(1), maps_.at(name)->box.at(0)};
}

double SimulatedKernel::activate(double sum) const { return maskforge::activate(activation_, sum); }

void SimulatedKernel::store_output(i64 expert, i64 token, i64 row,
                                   std::array<double, 2> accumulators) const {
  if (token >= number("batch") || row >= number("rows")) return;
  if (order_rows_ > 0)
    row = table("row_order").at(row / order_rows_) * order_rows_ + row % order_rows_;
  store(
      "y", token * number("y_stride") + row,
      visit_output(
          token, [&](int side) { return accumulators.at(side); },
          [&](int side) { return load("bias", (expert * sides() + side) * number("rows") + row); },
          [&] { return load("residual", token * number("residual_stride") + row); }));
  if (flag("next_norm"))
    leave_for_next_norm(token, row, load("y", token * number("y_stride") + row));
}

std::array<double, 2> SimulatedKernel::sum_statistics(i64 token) const {
  const i64 length = number("deferred_length");
  const i64 groups = statistics_of(Norm::rms, length);
  const float* const row = static_cast<const float*>(pointer("deferred_statistics")) +
                           token * statistics_of(norm_, length);
  double squares = std::reduce(row, row + groups, 0.0);
  double mean = 0;
  if (norm_ == Norm::layer) {
    mean = std::reduce(row + groups, row + 2 * groups, 0.0) / static_cast<double>(length);
    for (i64 i = 0; i < groups; ++i) {
      const auto count = static_cast<double>(std::min(kGroup, length - i * kGroup));
      squares += count * std::pow(row[groups + i] / count - mean, 2);
    }
  }
  const double factor = 1 / std::sqrt(squares / static_cast<double>(length) +
                                      std::bit_cast<double>(number("deferred_epsilon_bits")));
  return {factor, -mean * factor};
}

std::array<double, 2> SimulatedKernel::scale_of(i64 token) const {
  if (flag("sums_statistics")) return sum_statistics(token);
  if (maps_.contains("scales")) return {load("scales", 0, token), load("scales", 1, token)};
  const auto* const scales = static_cast<const float*>(pointer("deferred_scales"));
  return {scales[token], scales[round_up(number("batch"), 4) + token]};
}

void SimulatedKernel::leave_for_next_norm(i64 token, i64 row, double y) const {
  const i64 length = number("next_norm_length");
  if (row >= length) return;
  store("next_norm_weighted", token * length + row, y * load("next_norm_weight", row));
  std::vector<double>& group = groups_[{token, row / kGroup}];
  group.push_back(y);
  if (std::ssize(group) < std::min(kGroup, length - row / kGroup * kGroup)) return;
  const auto kind = field<Norm>("next_norm");
  float* const to = static_cast<float*>(pointer("next_norm_statistics")) +
                    token * statistics_of(kind, length) + row / kGroup;
  const double sum = std::reduce(group.begin(), group.end());
  const double mean = kind == Norm::layer ? sum / static_cast<double>(group.size()) : 0;
  double squares = 0;
  for (const double each : group) squares += std::pow(each - mean, 2);
  to[0] = static_cast<float>(squares);
  if (kind == Norm::layer) to[statistics_of(Norm::rms, length)] = static_cast<float>(sum);
}

std::span<const i32> SimulatedKernel::ends(int experts) const {
  return {static_cast<const i32*>(pointer("ends")), static_cast<std::size_t>(experts)};
}

std::vector<Range> SimulatedKernel::runs(int experts) const {
  if (experts == 0) return {{0, number("batch")}};
  return runs_of(ends(experts), number("batch"));
}

double SimulatedKernel::empty_sum(int experts) const {
  return experts == 0 || are_valid_ends(ends(experts), number("batch")) ? 0 : NAN;
}

void SimulatedKernel::fill_last_rows(int experts) const {
  const double value = empty_sum(experts);
  for (i64 token = runs(experts).back().end; token < number("batch"); ++token) {
    expect(grid(0) * grid(1) * grid(2) > 0, "some CTA writes the rows after the last run");
    for (i64 row = 0; row < number("rows"); ++row)
      store("y", token * number("y_stride") + row, value);
  }
}

}  // namespace maskforge::test
