// The archives of scipy.sparse.save_npz and numpy.savez.
#pragma once

#include "io/formats/entries.h"
#include "io/formats/zip.h"

namespace maskforge {

// Whether the name stands for a sparse matrix, or without a name, the archive has just one. Its
// arrays have its name in front, as in adj_data and adj_indptr.
bool is_sparse_npz(const ZipDirectory& archive, const std::optional<std::string>& name = {});

// CSR, CSC, COO or BSR.
Entries parse_sparse_npz(const ZipDirectory& archive, Content content,
                         const std::optional<std::string>& name = {});

// The dense array of that name, or the only one.
Matrix parse_dense_npz(const ZipDirectory& archive, const std::optional<std::string>& name,
                       Content content);

// Why a sound archive does not stand for one matrix, if its headers show that.
std::optional<std::string> why_no_matrix(const ZipDirectory& archive);

// BSR if the matrix has a block that divides its shape, else CSR.
Bytes format_npz(const Matrix& matrix);

}  // namespace maskforge
