#include "problem/ops/selection/selection.h"

#include "base/dtype.h"

namespace maskforge {
namespace {

Attention dense_attention(const Mask& mask, const SelectionParameters& own) {
  const Shape grid = mask.grid();
  if (grid.cols > Selection::kMaxColumns) {
    refuse("a selection takes up to {} block columns, not {}; use larger blocks",
           Selection::kMaxColumns, grid.cols);
  }
  AttentionParameters options{.starts = true};
  copy_fields<SelectionParameters>(own, options);
  const Mask empty(mask.shape(), mask.block(), std::vector<i64>(grid.rows + 1), {});
  return {AttentionPass::forward, {empty}, options};
}

}  // namespace

Selection::Selection(const Mask& mask, const SelectionParameters& options)
    : options_(options), dense_(dense_attention(mask, options)) {}

double Selection::flop(i64 batch) const {
  const Shape grid = mask().grid();
  return 2.0 * options_.heads * options_.head_size * static_cast<double>(grid.rows * grid.cols) *
         static_cast<double>(batch);
}

double Selection::bytes(i64 batch) const {
  const auto [queries, keys] = mask().shape();
  return static_cast<double>(queries * options_.heads + keys * options_.key_heads) *
         options_.head_size * size_of(options_.dtype) * static_cast<double>(batch);
}

}  // namespace maskforge
