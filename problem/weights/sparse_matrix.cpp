#include "maskforge/sparse_matrix.h"

#include "base/dtype.h"
#include "problem/mask/assembly.h"
#include "problem/mask/pruning.h"
#include "problem/weights/layout.h"
#include "problem/weights/sparse_matrix_data.h"

namespace maskforge {

SparseMatrix::SparseMatrix(std::shared_ptr<const Data> data) : data_(std::move(data)) {}

SparseMatrix::SparseMatrix(const Mask& mask, const Values& values) {
  const std::vector dense{mask.shape().rows, mask.shape().cols};
  const std::vector blocked{mask.blocks(), mask.block().rows, mask.block().cols};
  if (values.shape != dense && values.shape != blocked) {
    refuse("the values have the shape {}, but the mask takes {} or {}", shape_text(values.shape),
           shape_text(dense), shape_text(blocked));
  }
  if (values.data == nullptr && mask.blocks() > 0) refuse("the values are a null pointer");
  const HostValues host{values.data, values.dtype, values.shape == dense};
  data_ = Data::make({mask, values.dtype, pack_values(mask, host, {mask}, values.dtype)}).data_;
}

SparseMatrix SparseMatrix::concat(const std::vector<SparseMatrix>& parts, Axis axis) {
  std::vector<Mask> masks;
  for (const SparseMatrix& part : parts) {
    if (part.data_->dtype != parts.front().data_->dtype) {
      refuse("cannot concatenate {} and {}; load the parts with one type",
             name_of(parts.front().data_->dtype), name_of(part.data_->dtype));
    }
    masks.push_back(part.mask());
  }
  return Data::gather(concat_blocks(masks, axis), parts);
}

SparseMatrix SparseMatrix::slice(Axis axis, Range range) const {
  return Data::gather(slice_blocks(mask(), axis, range), {this, 1});
}

SparseMatrix SparseMatrix::prune(double density) const {
  const i64 area = mask().block().rows * mask().block().cols;
  SquareSums sums(mask().blocks());
  for (i64 index = 0; index < std::ssize(sums); ++index) {
    for (i64 place = index * area; place < (index + 1) * area; ++place) {
      const long double value = load_element(data_->dtype, data_->values.data(), place);
      sums[index] += value * value;
    }
  }
  return Data::gather(largest_blocks(mask(), sums, density), {this, 1});
}

const Mask& SparseMatrix::mask() const { return data_->mask; }

Values SparseMatrix::values() const {
  return {data_->values.data(),
          data_->dtype,
          {mask().blocks(), mask().block().rows, mask().block().cols}};
}

}  // namespace maskforge
