#include "io/matrix_file.h"

#include <algorithm>
#include <array>

#include "base/limits.h"
#include "io/checkpoint.h"
#include "io/formats/matrix_market.h"
#include "io/formats/npy.h"
#include "io/formats/npz.h"
#include "io/formats/pickle.h"
#include "io/formats/smtx.h"
#include "io/formats/text_grid.h"
#include "io/stored_layer.h"
#include "problem/weights/sparse_matrix_data.h"

namespace maskforge {
namespace fs = std::filesystem;
namespace {

bool has_gzip_extension(const fs::path& path) { return lower_case_extension(path) == ".gz"; }

// Of x.mtx.gz it is .mtx.
std::string format_extension(const fs::path& path) {
  return lower_case_extension(has_gzip_extension(path) ? path.stem() : path);
}

bool is_grid_extension(std::string_view extension) {
  return extension == ".txt" || extension == ".csv" || extension == ".tsv";
}

// What a file's first bytes say counts for more than its name.
Matrix parse_matrix(const MappedFile& file, const Source& source, Content content) {
  const ByteView bytes = file.bytes();
  const std::string extension = lower_case_extension(source.file);
  check_not_pickled(bytes, source.file);
  if (is_zip(bytes)) {
    const ZipDirectory archive = parse_zip(bytes, &file);
    if (!is_sparse_npz(archive, source.name)) return parse_dense_npz(archive, source.name, content);
    return parse_sparse_npz(archive, content, source.name).to_matrix();
  }
  if (source.name) refuse("only a checkpoint or a .npz file holds matrices with names");
  if (is_npy(bytes) || extension == ".npy") return parse_npy(bytes).to_matrix(content);
  if (extension == ".npz")
    refuse("this is not a .npz file: it starts with {}", excerpt(text_of(bytes)));
  const Lines text(file);
  const std::string format = format_extension(source.file);
  if (format != ".mtx") text.verify();  // before a line of any length is held
  if (format == ".mtx" || is_matrix_market(text.restarted())) {
    return parse_matrix_market(text.restarted(), content).to_matrix();
  }
  if (format == ".smtx") return parse_smtx(text.restarted(), content).to_matrix();
  return parse_text_grid(text, content);
}

Matrix read_as_stored(const fs::path& path, Content content) {
  const Source source(path);
  const MappedFile file(source.file);
  if (!is_checkpoint(source.file) && !is_safetensors(file.bytes())) {
    return naming_file(path, [&] { return parse_matrix(file, source, content); });
  }
  const Checkpoint checkpoint(source.file);
  return naming_file(path, [&] {
    const Checkpoint::Entry& entry = checkpoint.find(source.name);
    if (const auto layer = StoredLayer::of(checkpoint, entry)) return layer->to_matrix(content);
    return entry.visit([&](const ArrayView& array) { return array.to_matrix(content); });
  });
}

}  // namespace

Source::Source(const fs::path& path) : file(path) {
  const std::string& text = path.native();
  std::error_code ignored;
  if (fs::exists(path, ignored)) return;
  for (std::size_t colon = text.find(':'); colon != std::string::npos;
       colon = text.find(':', colon + 1)) {
    if (!fs::is_regular_file(text.substr(0, colon), ignored)) continue;
    file = text.substr(0, colon);
    name = text.substr(colon + 1);
    return;
  }
}

std::string matrix_stem(const fs::path& path) {
  return (has_gzip_extension(path) ? path.stem() : path).stem().string();
}

bool is_matrix_file(const fs::path& path) {
  const std::string format = format_extension(path);
  if (format == ".npy" || format == ".npz") return !has_gzip_extension(path);
  return is_grid_extension(format) || format == ".mtx" || format == ".smtx";
}

std::optional<std::string> why_no_matrix(const fs::path& path) {
  const MappedFile file(path);
  return naming_file(path, [&]() -> std::optional<std::string> {
    check_not_pickled(file.bytes(), path);
    if (is_zip(file.bytes())) return why_no_matrix(parse_zip(file.bytes()));
    return is_npy(file.bytes()) ? why_no_matrix(file.bytes()) : std::nullopt;
  });
}

Matrix read_matrix(const fs::path& path, const LoadOptions& options, Content content) {
  Matrix matrix = read_as_stored(path, content);
  return options.transpose ? transposed(matrix) : std::move(matrix);
}

Mask Mask::load(const fs::path& file, const LoadOptions& options) {
  const Matrix matrix = read_matrix(file, options, Content::pattern);
  return naming_file(file, [&] { return mask_of(matrix, options); });
}

SparseMatrix SparseMatrix::load(const std::filesystem::path& file, const LoadOptions& options,
                                std::optional<DType> dtype) {
  const Matrix matrix = read_matrix(file, options, Content::values);
  if (!dtype) dtype = own_type(matrix, options);
  if (!dtype)
    dtype = matrix.traits.dtype || holds_exactly(DType::f32, matrix) ? DType::f32 : DType::f64;
  const DType type = *dtype;
  return naming_file(file, [&] {
    const Mask mask = mask_of(matrix, options);
    return Data::make({mask, type, block_values(matrix, mask, options.grid, type)});
  });
}

bool keeps_zeros(const fs::path& path) {
  return format_extension(path) == ".npz" || format_extension(path) == ".mtx";
}

void check_matrix_output(const fs::path& path, Shape shape, i64 entries) {
  const std::string format = format_extension(path);
  check_writable(path);
  naming_file(path, [&] {
    if (!is_matrix_file(path) || format == ".smtx") {
      refuse(
          "the name must end in .npy, .npz, .mtx, .txt, .csv or .tsv, the last four with or "
          "without .gz");
    }
    if (keeps_zeros(path)) {
      check_written_entries(entries, kMaxWrittenSparseEntries);
    } else {
      check_written_entries(shape.rows * shape.cols, kMaxWrittenEntries);
    }
  });
}

void write_matrix(const fs::path& path, const Matrix& matrix) {
  check_matrix_output(path, matrix.shape, std::ssize(matrix.columns));
  const std::string format = format_extension(path);
  if (format == ".npy") return write_file(path, format_npy(matrix));
  if (format == ".npz")
    return write_file(path, naming_file(path, [&] { return format_npz(matrix); }));
  const std::string text = naming_file(path, [&] {
    if (format == ".mtx") return format_matrix_market(matrix);
    return format_text_grid(matrix, format == ".csv" ? ',' : format == ".tsv" ? '\t' : ' ');
  });
  if (has_gzip_extension(path)) return write_file(path, format_gzip(bytes_of(text)));
  write_file(path, bytes_of(text));
}

void write_mask(const fs::path& path, const Mask& mask, bool grid) {
  check_matrix_output(path, grid ? mask.grid() : mask.shape(),
                      grid ? mask.blocks() : cover_of(mask, mask.block()).elements);
  write_matrix(path, matrix_of(mask, grid));
}

}  // namespace maskforge
