#include "generator/cuda/linear/split_k/splitter.h"

#include <algorithm>
#include <array>

#include "templates/linear/split_k_config.cuh"

namespace maskforge {
namespace {

i64 parts_of(const WorkRow& row, int cluster, i64 limit) {
  return std::min<i64>(cluster, ceil_div(row.count, limit));
}

}  // namespace

Splitter::Splitter(std::span<const WorkRow> rows) {
  for (const WorkRow& row : rows) {
    if (row.count > 0) {
      used_.push_back(row);
    } else if (!empty_.empty() &&
               empty_.back().first_output + empty_.back().outputs == row.first_output) {
      empty_.back().outputs += row.outputs;
    } else {
      empty_.push_back(row);
    }
    whole_.units += row.count;
    whole_.empty_outputs += row.count > 0 ? 0 : row.outputs;
  }
  std::ranges::stable_sort(used_, std::greater(), &WorkRow::count);
}

// Rows are split to an equal share of all the work, or as near to that as lets them all run at
// once.
i64 Splitter::limit_for(const Rule& rule) const {
  i64 low = std::max<i64>(1, ceil_div(whole_.units, rule.ctas));
  if (rule.cluster == 1 || used_.empty() || std::ssize(used_) > rule.ctas) return low;
  for (i64 high = used_.front().count; low < high;) {
    const i64 middle = (low + high) / 2;
    if (std::ssize(pack(rule.cluster, middle)) <= rule.ctas) {
      high = middle;
    } else {
      low = middle + 1;
    }
  }
  return low;
}

// Each row goes into the fullest cluster that still holds its parts.
std::vector<Splitter::Part> Splitter::pack(int cluster, i64 limit) const {
  std::vector<Part> places;
  std::array<std::vector<i64>, kernels::kMaxCluster + 1> with_capacity;  // the first free places
  for (const WorkRow& row : used_) {
    const i64 parts = parts_of(row, cluster, limit);
    i64 capacity = parts;
    while (capacity < cluster && with_capacity.at(capacity).empty()) ++capacity;
    if (capacity == cluster) {
      with_capacity.at(capacity).push_back(std::ssize(places));
      places.resize(places.size() + cluster);
    }
    const i64 first = with_capacity.at(capacity).back();
    with_capacity.at(capacity).pop_back();
    for (i64 i = 0; i < parts; ++i) places[first + i] = {&row, i, parts};
    if (capacity > parts) with_capacity.at(capacity - parts).push_back(first + parts);
  }
  return places;
}

const Splitter::Summary& Splitter::summary(const Rule& rule) {
  const auto [place, fresh] = summaries_.try_emplace(rule, whole_);
  Summary& summary = place->second;
  if (!fresh) return summary;
  const i64 limit = limit_for(rule);
  for (const WorkRow& row : used_) {
    const i64 parts = parts_of(row, rule.cluster, limit);
    summary.ctas += parts;
    summary.longest = std::max(summary.longest, ceil_div(row.count, parts));
    summary.max_parts = std::max(summary.max_parts, static_cast<int>(parts));
    for (i64 i = 0; i < parts; ++i) summary.lengths.push_back((row.count + i) / parts);
  }
  if (summary.max_parts > 1) std::ranges::sort(summary.lengths, std::greater());
  return summary;
}

std::vector<u32> Splitter::table(const Rule& rule, i64 empty_outputs) const {
  std::vector<u32> words;
  const auto add = [&](const WorkRow& item, i64 part = 0, i64 parts = 1) {
    words.insert(words.end(), {static_cast<u32>(item.first), static_cast<u32>(item.count),
                               static_cast<u32>(item.first_output),
                               kernels::WorkItem::word_of(item.outputs, part, parts)});
  };
  for (const auto& [row, index, of] : pack(rule.cluster, limit_for(rule))) {
    if (row == nullptr) {
      add({});
      continue;
    }
    const i64 begin = row->count * index / of;
    const i64 end = row->count * (index + 1) / of;
    add({row->first + begin, end - begin, row->first_output, row->outputs}, index, of);
  }
  for (const WorkRow& run : empty_) {
    for (i64 done = 0; done < run.outputs; done += empty_outputs) {
      add({0, 0, run.first_output + done, std::min(empty_outputs, run.outputs - done)});
    }
  }
  while (words.size() / 4 % rule.cluster != 0) add({});
  return words;
}

}  // namespace maskforge
