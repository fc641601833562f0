#include "io/formats/zip.h"

#include <algorithm>
#include <cstring>
#include <optional>

#include "io/formats/deflate.h"

namespace maskforge {
namespace {

constexpr std::string_view kLocalHeader = "PK\3\4";
constexpr std::string_view kDirectoryHeader = "PK\1\2";
constexpr std::string_view kEnd = "PK\5\6";
constexpr std::string_view kEnd64 = "PK\6\6";
constexpr std::string_view kEnd64Locator = "PK\6\7";
constexpr i64 kInZip64Field = 0xffffffff;
constexpr i64 kDeflate = 8;
constexpr i64 kMaxMembers = i64{1} << 18;

[[noreturn]] void damaged() { refuse("the ZIP archive is cut short or damaged"); }

ByteView part(ByteView bytes, i64 offset, i64 count) {
  if (offset < 0 || offset > std::ssize(bytes) || count > std::ssize(bytes) - offset) damaged();
  return bytes.subspan(offset, count);
}

i64 number(ByteView bytes, i64 offset, int width) {
  i64 value = 0;
  std::memcpy(&value, part(bytes, offset, width).data(), width);
  if (value < 0) damaged();
  return value;
}

// The bytes from a record's signature on.
ByteView record(ByteView file, i64 offset, std::string_view signature) {
  if (text_of(part(file, offset, 4)) != signature) damaged();
  return file.subspan(offset);
}

struct DirectoryPlace {
  i64 members;
  i64 offset;
};

DirectoryPlace find_directory(ByteView file) {
  constexpr i64 kEndBytes = 22;
  constexpr i64 kLongestComment = 0xffff;
  constexpr i64 kLocatorBytes = 20;
  const i64 tail = std::max<i64>(0, std::ssize(file) - kEndBytes - kLongestComment);
  const std::size_t found = text_of(file.subspan(tail)).rfind(kEnd);
  if (found == std::string_view::npos) damaged();
  const i64 end = tail + static_cast<i64>(found);
  if (end < kLocatorBytes || text_of(part(file, end - kLocatorBytes, 4)) != kEnd64Locator) {
    return {number(file, end + 10, 2), number(file, end + 16, 4)};
  }
  const ByteView end64 = record(file, number(file, end - kLocatorBytes + 8, 8), kEnd64);
  return {number(end64, 32, 8), number(end64, 48, 8)};
}

ByteView zip64_field(ByteView extra) {
  while (true) {
    const ByteView field = part(extra, 4, number(extra, 2, 2));
    if (number(extra, 0, 2) == 1) return field;
    extra = extra.subspan(4 + field.size());
  }
}

ZipMember parse_member(ByteView file, ByteView header, ByteView extra) {
  i64 size = number(header, 24, 4);
  i64 packed_size = number(header, 20, 4);
  i64 offset = number(header, 42, 4);
  i64 used = 0;
  for (i64* const value : {&size, &packed_size, &offset}) {
    if (*value == kInZip64Field) *value = number(zip64_field(extra), 8 * used++, 8);
  }
  const i64 method = number(header, 10, 2);
  if (number(header, 8, 2) % 2 == 1) refuse("the ZIP archive is encrypted");
  if (method != 0 && method != kDeflate) {
    refuse("ZIP compression method {} is not supported; save the file with NumPy or SciPy", method);
  }
  const ByteView local = record(file, offset, kLocalHeader);
  const ByteView packed =
      part(local, 30 + number(local, 26, 2) + number(local, 28, 2), packed_size);
  if (size > packed_size * (method == kDeflate ? kMaxInflation : 1)) {
    refuse("a ZIP member promises {} bytes, which its {} cannot hold", size, packed_size);
  }
  return {packed, method == kDeflate, size, static_cast<u32>(number(header, 16, 4))};
}

[[noreturn]] void refuse_short_member(i64 size) {
  refuse("the ZIP member holds less than the {} bytes that it promises", size);
}

void put(Bytes& bytes, ByteView more) { bytes.insert(bytes.end(), more.begin(), more.end()); }

// Pairs of a value and its width in bytes.
void put(Bytes& bytes, std::initializer_list<std::pair<u64, int>> numbers) {
  for (const auto& [value, width] : numbers) {
    if (value >> 8 * width != 0) fail("the ZIP archive would be over 4 GiB");
    for (int i = 0; i < width; ++i) bytes.push_back(value >> 8 * i);
  }
}

}  // namespace

bool is_zip(ByteView file) {
  return text_of(file).starts_with(kLocalHeader) || text_of(file).starts_with(kEnd);
}

void ZipMember::check_end() const {
  if (deflated) check_stream_end(packed, Wrapper::none);
}

void ZipMember::verify(const std::stop_token& stop) const {
  constexpr i64 kStep = i64{1} << 18;
  std::optional<Inflater> inflater;
  if (deflated) inflater.emplace(packed, Wrapper::none);
  Bytes buffer(deflated ? std::min(size, kStep) : 0);
  ByteView unread = packed;
  u32 found = 0;
  for (i64 left = size; left > 0; left -= kStep) {
    if (stop.stop_requested()) return;
    const i64 step = std::min(left, kStep);
    if (inflater && inflater->read(std::span(buffer).first(step)) < step) refuse_short_member(size);
    found = crc32_of((inflater ? ByteView(buffer) : unread).first(step), found);
    const i64 used = inflater ? std::ssize(unread) - std::ssize(inflater->unread()) : step;
    if (mapping != nullptr) mapping->release(unread.first(used));
    unread = unread.subspan(used);
  }
  if (found != crc) refuse("the ZIP member is damaged: its checksum is wrong");
}

Bytes ZipMember::read(i64 count) const {
  count = std::min(count, size);
  if (!deflated) return {packed.begin(), packed.begin() + count};
  Bytes data(count);
  if (Inflater(packed, Wrapper::none).read(data) < count) refuse_short_member(size);
  return data;
}

ZipDirectory parse_zip(ByteView file, const MappedFile* mapping) {
  constexpr i64 kHeaderBytes = 46;
  DirectoryPlace place = find_directory(file);
  if (place.members > kMaxMembers) {
    refuse("{} ZIP members are over the limit of {}", place.members, kMaxMembers);
  }
  ZipDirectory directory;
  for (i64 i = 0; i < place.members; ++i) {
    const ByteView header = record(file, place.offset, kDirectoryHeader);
    const std::string_view name = text_of(part(header, kHeaderBytes, number(header, 28, 2)));
    const ByteView extra = part(header, kHeaderBytes + std::ssize(name), number(header, 30, 2));
    ZipMember member = parse_member(file, header, extra);
    member.mapping = mapping;
    if (!directory.emplace(name, member).second) {
      refuse("the ZIP archive has two members named {}", excerpt(name));
    }
    place.offset += kHeaderBytes + std::ssize(name) + std::ssize(extra) + number(header, 32, 2);
  }
  return directory;
}

Bytes format_zip(const std::map<std::string, Bytes>& members) {
  constexpr u64 kVersion = 20;
  constexpr u64 kFirstOf1980 = 0x21;  // a fixed date, so that equal content gives equal files
  Bytes file;
  Bytes directory;
  for (const auto& [name, data] : members) {
    const Bytes packed = deflated(data, Wrapper::none);
    Bytes common;
    put(common, {{kVersion, 2}, {0, 2}, {kDeflate, 2}, {0, 2}, {kFirstOf1980, 2}});
    put(common,
        {{crc32_of(data), 4}, {packed.size(), 4}, {data.size(), 4}, {name.size(), 2}, {0, 2}});

    put(directory, bytes_of(kDirectoryHeader));
    put(directory, {{kVersion, 2}});
    put(directory, common);
    put(directory, {{0, 2}, {0, 2}, {0, 2}, {0, 4}, {file.size(), 4}});
    put(directory, bytes_of(name));
    for (const ByteView piece :
         {bytes_of(kLocalHeader), bytes_of(common), bytes_of(name), bytes_of(packed)}) {
      put(file, piece);
    }
  }
  const u64 offset = file.size();
  put(file, directory);
  put(file, bytes_of(kEnd));
  put(file, {{0, 4},
             {members.size(), 2},
             {members.size(), 2},
             {directory.size(), 4},
             {offset, 4},
             {0, 2}});
  return file;
}

}  // namespace maskforge
