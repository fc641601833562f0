#include "io/formats/entries.h"

#include <algorithm>
#include <numeric>

#include "base/limits.h"

namespace maskforge {
namespace {

void sort_and_merge_rows(Matrix& matrix) {
  const bool valued = !matrix.values.empty();
  std::vector<std::pair<i32, double>> row;
  const auto by_column = [](const auto& a, const auto& b) { return a.first < b.first; };
  i64 from = 0;
  i64 to = 0;
  for (i64 index = 0; index < matrix.shape.rows; ++index) {
    row.clear();
    for (; from < matrix.row_start[index + 1]; ++from) {
      row.emplace_back(matrix.columns[from], matrix.value(from));
    }
    // Stable, so that duplicates are summed in the file's order on every platform.
    if (!std::ranges::is_sorted(row, by_column))
      std::stable_sort(row.begin(), row.end(), by_column);
    for (std::size_t i = 0; i < row.size(); ++i) {
      const bool repeated = i > 0 && row[i].first == row[i - 1].first;
      if (!repeated) matrix.columns[to++] = row[i].first;
      if (valued)
        matrix.values[to - 1] = repeated ? matrix.values[to - 1] + row[i].second : row[i].second;
    }
    matrix.row_start[index + 1] = to;
  }
  matrix.columns.resize(to);
  if (valued) matrix.values.resize(to);
}

}  // namespace

Entries::Entries(Shape shape, Content content) : shape_(shape), content_(content) {
  check_extent("shape", shape);
}

void Entries::reserve(i64 count) {
  check_entries(count);
  places_.reserve(count);
  if (content_ == Content::values) values_.reserve(count);
}

void Entries::add(i64 row, i64 col, double value) {
  if (row < 0 || row >= shape_.rows || col < 0 || col >= shape_.cols) {
    refuse("the entry ({}, {}), counted from 0, lies outside the shape {}", row, col,
           to_string(shape_));
  }
  check_.see(row, col, value);
  places_.push_back({static_cast<i32>(row), static_cast<i32>(col)});
  if (content_ == Content::values) values_.push_back(value);
  traits_.weighted |= is_weight(value);
}

Matrix Entries::to_matrix() && {
  Matrix matrix{.shape = shape_, .traits = std::move(traits_)};
  std::vector<i64>& starts = matrix.row_start;
  // Counts go two places up, so that filling a row moves its start to where its end belongs.
  starts.assign(shape_.rows + 2, 0);
  for (const Place& place : places_) ++starts[place.row + 2];
  std::partial_sum(starts.begin(), starts.end(), starts.begin());
  matrix.columns.resize(places_.size());
  matrix.values.resize(values_.size());
  for (std::size_t from = 0; from < places_.size(); ++from) {
    const i64 to = starts[places_[from].row + 1]++;
    matrix.columns[to] = places_[from].col;
    if (!values_.empty()) matrix.values[to] = values_[from];
  }
  starts.pop_back();
  sort_and_merge_rows(matrix);
  check_.finish(shape_, std::ssize(matrix.columns), matrix.traits.notes);
  if (saturated_) {
    for (double& value : matrix.values) value = std::min(value, 1.0);
  }
  return matrix;
}

}  // namespace maskforge
