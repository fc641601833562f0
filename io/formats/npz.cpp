#include "io/formats/npz.h"

#include <algorithm>
#include <cmath>

#include "base/files.h"
#include "base/limits.h"
#include "io/formats/npy.h"

namespace maskforge {
namespace {

constexpr std::string_view kSuffix = ".npy";

std::string listed(const std::vector<std::string>& names) {
  constexpr int kLongestList = 8;
  std::string list;
  int count = 0;
  for (const std::string& name : names) {
    if (++count > kLongestList) return list + ", ...";
    list += (list.empty() ? "" : ", ") + excerpt(name);
  }
  return list.empty() ? "nothing" : list;
}

std::string array_names(const ZipDirectory& archive) {
  std::vector<std::string> names;
  for (const auto& member : archive) {
    std::string_view name = member.first;
    if (name.ends_with(kSuffix)) name.remove_suffix(kSuffix.size());
    names.emplace_back(name);
  }
  return listed(names);
}

bool has_array(const ZipDirectory& archive, const std::string& name) {
  return archive.contains(name + std::string(kSuffix));
}

bool has_one_array(const ZipDirectory& archive) {
  return archive.size() == 1 && archive.begin()->first.ends_with(kSuffix);
}

// What the names of each sparse matrix's arrays start with.
std::vector<std::string> sparse_prefixes(const ZipDirectory& archive) {
  if (has_array(archive, "format") || has_array(archive, "indptr")) return {""};
  constexpr std::string_view kData = "data.npy";
  std::vector<std::string> prefixes;
  for (const auto& member : archive) {
    if (!member.first.ends_with(kData)) continue;
    const std::string prefix = member.first.substr(0, member.first.size() - kData.size());
    const auto has = [&](const char* part) { return has_array(archive, prefix + part); };
    if (has("shape") && ((has("indptr") && has("indices")) || (has("row") && has("col"))))
      prefixes.push_back(prefix);
  }
  return prefixes;
}

std::string matrix_name(const std::string& prefix) {
  return prefix.substr(0, prefix.find_last_not_of("_.-/") + 1);
}

std::optional<std::string> find_prefix(const ZipDirectory& archive,
                                       const std::optional<std::string>& name) {
  if (name && has_array(archive, *name)) return std::nullopt;
  std::vector<std::string> prefixes = sparse_prefixes(archive);
  std::erase_if(prefixes, [&](const std::string& prefix) {
    return name && prefix != *name && matrix_name(prefix) != *name;
  });
  return prefixes.size() == 1 ? std::optional(prefixes.front()) : std::nullopt;
}

std::string ask_for_name(const ZipDirectory& archive) {
  std::vector<std::string> names = sparse_prefixes(archive);
  if (names.empty())
    return fmt::format("the archive holds {}; name one array as FILE:NAME", array_names(archive));
  std::ranges::transform(names, names.begin(), matrix_name);
  return fmt::format("the archive holds the sparse matrices {}; name one as FILE:NAME",
                     listed(names));
}

const ZipMember& find_member(const ZipDirectory& archive, const std::string& name) {
  const auto found = archive.find(name + std::string(kSuffix));
  if (found == archive.end()) {
    refuse("the archive has no array {}; it holds {}", excerpt(name), array_names(archive));
  }
  return found->second;
}

// An array whose header is read at once, so that shapes are checked before much is inflated.
class Member {
 public:
  Member(const ZipDirectory& archive, std::string name)
      : name_(std::move(name)), member_(find_member(archive, name_)), header_(naming(name_, [&] {
          return NpyHeader(member_.read(NpyHeader::kMaxBytes), member_.size);
        })) {}

  const NpyHeader& header() const { return header_; }

  // No array gets its memory until all are known to be whole. The views live as long as the
  // members.
  static std::vector<ArrayView> load(std::initializer_list<Member*> members) {
    for (const Member* one : members) naming(one->name_, [&] { one->member_.verify(); });
    std::vector<ArrayView> views;
    for (Member* const one : members) {
      one->bytes_ = one->member_.read(one->member_.size);
      views.push_back(parse_npy(one->bytes_));
    }
    return views;
  }

  Member& expect_integers(const std::vector<i64>& shape) {
    if (!header_.scalar.is_integer()) refuse("'{}' must hold integers", name_);
    if (header_.shape != shape) {
      refuse("'{}' has the shape {}, but must have {}", name_, shape_text(header_.shape),
             shape_text(shape));
    }
    return *this;
  }

 private:
  std::string name_;
  const ZipMember& member_;
  NpyHeader header_;
  Bytes bytes_;
};

// What is far out of range stays so, without overflowing when it is scaled by a block.
i64 index_at(const ArrayView& array, i64 place) {
  return static_cast<i64>(std::clamp(array[place], -0x1p36, 0x1p36));
}

void read_coordinates(const ZipDirectory& archive, const std::string& prefix, Member& data,
                      Entries& entries) {
  const i64 count = data.header().shape[0];
  const bool paired = has_array(archive, prefix + "coords");
  Member first(archive, prefix + (paired ? "coords" : "row"));
  first.expect_integers(paired ? std::vector<i64>{2, count} : std::vector{count});
  std::optional<Member> second;
  if (!paired) second.emplace(archive, prefix + "col").expect_integers({count});
  const auto arrays =
      paired ? Member::load({&data, &first}) : Member::load({&data, &first, &*second});
  const ArrayView& values = arrays[0];
  const ArrayView& rows = arrays[1];
  const ArrayView& cols = arrays.back();
  const bool interleaved = paired && rows.column_major;
  const i64 stride = interleaved ? 2 : 1;
  const i64 offset = interleaved ? 1 : paired ? count : 0;
  entries.reserve(count);
  for (i64 i = 0; i < count; ++i) {
    entries.add(index_at(rows, i * stride), index_at(cols, i * stride + offset), values[i]);
  }
}

void check_starts(const ArrayView& starts, i64 count) {
  bool rising = index_at(starts, 0) == 0 && index_at(starts, starts.size() - 1) <= count;
  for (i64 i = 1; i < starts.size() && rising; ++i) rising = starts[i - 1] <= starts[i];
  if (!rising) refuse("'indptr' must rise from 0 to the {} entries of 'indices'", count);
}

void read_compressed(const ZipDirectory& archive, const std::string& prefix, Member& data,
                     bool by_column, Entries& entries) {
  const i64 count = data.header().shape[0];
  const Shape block = entries.traits().block.value_or(Shape{1, 1});
  const i64 lines = by_column ? entries.shape().cols : entries.shape().rows / block.rows;
  Member indptr(archive, prefix + "indptr");
  Member indices(archive, prefix + "indices");
  indices.expect_integers({count});
  indptr.expect_integers({lines + 1});
  const auto arrays = Member::load({&indptr, &data, &indices});
  const ArrayView& starts = arrays[0];
  const ArrayView& values = arrays[1];
  const ArrayView& others = arrays[2];
  check_starts(starts, count);
  entries.reserve(values.size());
  for (i64 line = 0, i = 0; line < lines; ++line) {
    // As in SciPy, what lies past the last start is spare capacity and no entry.
    for (const i64 end = index_at(starts, line + 1); i < end; ++i) {
      const i64 row = (by_column ? index_at(others, i) : line) * block.rows;
      const i64 col = (by_column ? line : index_at(others, i)) * block.cols;
      for (i64 r = 0; r < block.rows; ++r) {
        for (i64 c = 0; c < block.cols; ++c) {
          const i64 place = values.column_major ? (c * block.rows + r) * count + i
                                                : (i * block.rows + r) * block.cols + c;
          entries.add(row + r, col + c, values[place]);
        }
      }
    }
  }
}

// Of arrays that were saved one by one, without the name of their format.
std::string implied_format(const ZipDirectory& archive, const std::string& prefix,
                           const Member& data, Entries& entries) {
  if (!has_array(archive, prefix + "indptr")) return "coo";
  if (data.header().shape.size() == 3) return "bsr";
  const Shape shape = entries.shape();
  if (shape.rows == shape.cols) {
    entries.traits().notes.emplace_back("the archive names no format, and is taken for CSR");
    return "csr";
  }
  const Member indptr(archive, prefix + "indptr");
  return indptr.header().shape == std::vector{shape.cols + 1} ? "csc" : "csr";
}

std::string read_format(const ZipMember& member) {
  if (member.size > NpyHeader::kMaxBytes) refuse("'format' is too long for a format's name");
  std::string format = naming("format", [&] {
    member.verify();
    return parse_npy_string(member.read(member.size));
  });
  if (format != "csr" && format != "csc" && format != "coo" && format != "bsr") {
    refuse("the sparse format {} is not supported; save the matrix's tocsr()", excerpt(format));
  }
  return format;
}

}  // namespace

bool is_sparse_npz(const ZipDirectory& archive, const std::optional<std::string>& name) {
  return find_prefix(archive, name).has_value();
}

Entries parse_sparse_npz(const ZipDirectory& archive, Content content,
                         const std::optional<std::string>& name) {
  const std::string prefix = find_prefix(archive, name).value_or("");
  std::string format;
  if (has_array(archive, prefix + "format"))
    format = read_format(find_member(archive, prefix + "format"));
  Member shape(archive, prefix + "shape");
  const ArrayView sides = Member::load({&shape.expect_integers({2})}).front();
  Entries entries({index_at(sides, 0), index_at(sides, 1)}, content);

  Member data(archive, prefix + "data");
  if (format.empty()) format = implied_format(archive, prefix, data, entries);
  const NpyHeader& header = data.header();
  if (header.shape.size() != (format == "bsr" ? 3 : 1)) {
    refuse("'data' has the shape {}, which does not fit {}", shape_text(header.shape), format);
  }
  check_entries(*array_bytes(header.scalar, header.shape) / header.scalar.bytes);
  check_real(header.scalar.kind == Scalar::Kind::complex, content);
  entries.traits().dtype = header.scalar.dtype();
  if (header.scalar.kind == Scalar::Kind::boolean) entries.saturate();
  if (format == "bsr") {
    const Shape block{header.shape[1], header.shape[2]};
    check_extent("block", block);
    if (is_ragged(entries.shape(), block)) {
      refuse("blocks of {} do not divide the shape {}", to_string(block),
             to_string(entries.shape()));
    }
    entries.traits().block = block;
  }
  if (format == "coo") {
    read_coordinates(archive, prefix, data, entries);
  } else {
    read_compressed(archive, prefix, data, format == "csc", entries);
  }
  return entries;
}

Matrix parse_dense_npz(const ZipDirectory& archive, const std::optional<std::string>& name,
                       Content content) {
  if (!name && !has_one_array(archive)) refuse("{}", ask_for_name(archive));
  const std::string only = name ? "" : archive.begin()->first;
  Member member(archive, name.value_or(only.substr(0, only.rfind('.'))));
  check_matrix_shape(member.header().shape);
  return Member::load({&member}).front().to_matrix(content);
}

std::optional<std::string> why_no_matrix(const ZipDirectory& archive) {
  if (is_sparse_npz(archive)) return std::nullopt;
  if (!has_one_array(archive)) return ask_for_name(archive);
  return why_no_matrix(archive.begin()->second.read(NpyHeader::kMaxBytes));
}

Bytes format_npz(const Matrix& matrix) {
  constexpr Shape kSingle{1, 1};
  Shape block = matrix.traits.block.value_or(kSingle);
  if (is_ragged(matrix.shape, block)) block = kSingle;
  const Mask mask = reblock(matrix.pattern(), block);
  check_written_entries(stored_values(mask), kMaxWrittenSparseEntries);
  const NumpyType type(matrix);
  Bytes data(stored_values(mask) * type.bytes());
  visit_block_places(matrix, mask,
                     [&](i64 place, i64 entry) { type.store(data, place, matrix.value(entry)); });

  const bool blocked = block != kSingle;
  std::vector<i64> data_shape{mask.blocks()};
  if (blocked) data_shape = {mask.blocks(), block.rows, block.cols};
  const std::vector<i32> starts(mask.row_start().begin(), mask.row_start().end());
  const std::vector sides{matrix.shape.rows, matrix.shape.cols};
  std::map<std::string, Bytes> members;
  members["format.npy"] =
      format_npy("|S3", {}, bytes_of(std::string_view(blocked ? "bsr" : "csr")));
  members["shape.npy"] = format_npy("<i8", {2}, bytes_of(sides));
  members["indptr.npy"] = format_npy("<i4", {std::ssize(starts)}, bytes_of(starts));
  members["indices.npy"] = format_npy("<i4", {mask.blocks()}, bytes_of(mask.columns()));
  members["data.npy"] = format_npy(type.descr(), data_shape, data);
  return format_zip(members);
}

}  // namespace maskforge
