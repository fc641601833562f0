#include "io/formats/zip.h"

#include <zip.h>

#include <algorithm>
#include <cstring>
#include <tuple>

#include "io/formats/gzip.h"

namespace maskforge {
namespace {

constexpr std::string_view kEndRecord = "PK\5\6";
constexpr i64 kStepBytes = i64{1} << 18;

struct Release {
  void operator()(zip_source_t* source) const noexcept { zip_source_free(source); }
  void operator()(zip_t* zip) const noexcept { zip_discard(zip); }
  void operator()(zip_file_t* file) const noexcept { zip_fclose(file); }
};
template <class Handle>
using Owned = std::unique_ptr<Handle, Release>;

Owned<zip_source_t> source_of(ByteView bytes) {
  Owned<zip_source_t> source(zip_source_buffer_create(bytes.data(), bytes.size(), 0, nullptr));
  if (!source) throw std::bad_alloc();
  return source;
}

Owned<zip_t> open_archive(zip_source_t* source, int flags) {
  Owned<zip_t> zip(zip_open_from_source(source, flags, nullptr));
  if (!zip) refuse("the ZIP archive is cut short or damaged");
  zip_source_keep(source);  // the archive has taken over the caller's reference
  return zip;
}

void check_member_count(u64 count) {
  constexpr u64 kMaxMembers = u64{1} << 18;
  if (count > kMaxMembers) refuse("{} ZIP members are over the limit of {}", count, kMaxMembers);
}

// libzip loads a whole directory before it tells its length, so the limit needs the count in the
// ZIP64 end record. An archive without one counts in 16 bits.
u64 zip64_member_count(ByteView file) {
  constexpr std::size_t kSearchedBytes = 1 << 17;  // more than the records and a comment take
  constexpr std::size_t kBeforeEndRecord = 76;
  constexpr std::size_t kCountOffset = 32;
  const std::string_view tail = text_of(file.last(std::min(file.size(), kSearchedBytes)));
  const std::size_t end = tail.rfind(kEndRecord);
  if (end == std::string_view::npos || end < kBeforeEndRecord) return 0;
  const std::string_view record = tail.substr(end - kBeforeEndRecord);
  u64 count = 0;
  if (record.starts_with("PK\6\6")) std::memcpy(&count, &record[kCountOffset], sizeof count);
  return count;
}

void check_member(const zip_stat_t& member, ByteView file) {
  if (member.encryption_method != ZIP_EM_NONE) refuse("the ZIP archive is encrypted");
  const bool deflated = member.comp_method == ZIP_CM_DEFLATE;
  if (!deflated && member.comp_method != ZIP_CM_STORE) {
    refuse("ZIP compression method {} is not supported; save the file with NumPy or SciPy",
           member.comp_method);
  }
  if (member.comp_size > file.size()) refuse("the ZIP archive is cut short or damaged");
  if (member.size > member.comp_size * (deflated ? kMaxInflation : 1)) {
    refuse("a ZIP member promises {} bytes, which its {} cannot hold", member.size,
           member.comp_size);
  }
}

}  // namespace

struct ZipMember::Archive {
  const MappedFile* mapping;
  Owned<zip_source_t> source;
  Owned<zip_t> zip;
};

namespace {

class MemberReader {
 public:
  explicit MemberReader(const ZipMember& member)
      : member_(member), file_(zip_fopen_index(member.archive->zip.get(), member.index, 0)) {
    if (!file_) refuse("the ZIP member is damaged: {}", zip_strerror(member.archive->zip.get()));
  }

  void fill(std::span<std::uint8_t> buffer) {
    if (read(buffer) < std::ssize(buffer)) {
      refuse("the ZIP member is cut short or damaged: it holds less than the {} bytes it promises",
             member_.size);
    }
    const ZipMember::Archive& archive = *member_.archive;
    const i64 position = zip_source_tell(archive.source.get());
    if (archive.mapping != nullptr && position > 0) {
      archive.mapping->release(archive.mapping->bytes().subspan(position - 1, 1));
    }
  }

  // libzip compares the checksum when it is asked for more than there is.
  void check_end() {
    std::uint8_t extra = 0;
    if (read({&extra, 1}) > 0)
      refuse("the ZIP member holds more than the {} bytes it promises", member_.size);
  }

 private:
  i64 read(std::span<std::uint8_t> buffer) {
    const i64 count = zip_fread(file_.get(), buffer.data(), buffer.size());
    if (count >= 0) return count;
    const bool checksum = zip_error_code_zip(zip_file_get_error(file_.get())) == ZIP_ER_CRC;
    refuse("the ZIP member is damaged: {}",
           checksum ? "its checksum is wrong" : zip_file_strerror(file_.get()));
  }

  const ZipMember& member_;
  Owned<zip_file_t> file_;
};

void add_member(zip_t* zip, const std::string& name, ByteView data) {
  constexpr int kLevel = 3;           // as for gzip
  constexpr int kFirstOf1980 = 0x21;  // a fixed date, so that equal content gives equal files
  const Owned<zip_source_t> source = source_of(data);
  const i64 index = zip_file_add(zip, name.c_str(), source.get(), ZIP_FL_ENC_UTF_8);
  if (index >= 0) zip_source_keep(source.get());
  if (index < 0 || zip_set_file_compression(zip, index, ZIP_CM_DEFLATE, kLevel) != 0 ||
      zip_file_set_dostime(zip, index, 0, kFirstOf1980, 0) != 0) {
    fail("cannot add {} to a ZIP archive: {}", excerpt(name), zip_strerror(zip));
  }
}

}  // namespace

bool is_zip(ByteView file) {
  return text_of(file).starts_with("PK\3\4") || text_of(file).starts_with(kEndRecord);
}

void ZipMember::verify() const {
  MemberReader reader(*this);
  Bytes buffer(std::min(size, kStepBytes));
  for (i64 done = 0; done < size; done += kStepBytes) {
    reader.fill(std::span(buffer).first(std::min(size - done, kStepBytes)));
  }
  reader.check_end();
}

Bytes ZipMember::read(i64 count) const {
  MemberReader reader(*this);
  Bytes data(std::min(count, size));
  for (i64 done = 0; done < std::ssize(data); done += kStepBytes) {
    reader.fill(std::span(data).subspan(done, std::min(std::ssize(data) - done, kStepBytes)));
  }
  return data;
}

ZipDirectory parse_zip(ByteView file, const MappedFile* mapping) {
  check_member_count(zip64_member_count(file));
  const auto archive = std::make_shared<ZipMember::Archive>();
  archive->mapping = mapping;
  archive->source = source_of(file);
  archive->zip = open_archive(archive->source.get(), ZIP_RDONLY);
  zip_t* const zip = archive->zip.get();
  const i64 count = zip_get_num_entries(zip, 0);
  check_member_count(count);
  ZipDirectory directory;
  for (i64 index = 0; index < count; ++index) {
    zip_stat_t member;
    if (zip_stat_index(zip, index, ZIP_FL_ENC_RAW, &member) != 0) {
      refuse("the ZIP archive is damaged: {}", zip_strerror(zip));
    }
    check_member(member, file);
    const auto size = static_cast<i64>(member.size);
    if (!directory.emplace(member.name, ZipMember{archive, index, size}).second) {
      refuse("the ZIP archive has two members named {}", excerpt(member.name));
    }
  }
  return directory;
}

Bytes format_zip(const std::map<std::string, Bytes>& members) {
  const Owned<zip_source_t> target = source_of({});
  Owned<zip_t> zip = open_archive(target.get(), ZIP_TRUNCATE);
  for (const auto& [name, data] : members) add_member(zip.get(), name, data);
  if (zip_close(zip.get()) != 0) fail("cannot write a ZIP archive: {}", zip_strerror(zip.get()));
  std::ignore = zip.release();  // closing has freed it

  zip_stat_t written;
  if (zip_source_stat(target.get(), &written) != 0 || zip_source_open(target.get()) != 0) {
    fail("cannot write a ZIP archive: {}", zip_error_strerror(zip_source_error(target.get())));
  }
  Bytes file(written.size);
  if (zip_source_read(target.get(), file.data(), file.size()) != std::ssize(file)) {
    fail("cannot read back a ZIP archive of {} bytes", file.size());
  }
  return file;
}

}  // namespace maskforge
