// What a SparseMatrix holds.
#pragma once

#include "base/dtype.h"
#include "maskforge/sparse_matrix.h"
#include "problem/mask/assembly.h"

namespace maskforge {

struct SparseMatrix::Data {
  Mask mask;
  DType dtype;
  Bytes values;

  static SparseMatrix make(Data data) {
    return SparseMatrix(std::make_shared<const Data>(std::move(data)));
  }

  static SparseMatrix gather(const Assembly& assembly, std::span<const SparseMatrix> parts) {
    Data data{assembly.mask, parts.front().data_->dtype, {}};
    const i64 block_bytes = data.mask.block().rows * data.mask.block().cols * size_of(data.dtype);
    data.values.reserve(data.mask.blocks() * block_bytes);
    for (const auto& [part, blocks] : assembly.runs) {
      const auto from = parts[part].data_->values.begin();
      data.values.insert(data.values.end(), from + blocks.begin * block_bytes,
                         from + blocks.end * block_bytes);
    }
    return make(std::move(data));
  }
};

}  // namespace maskforge
