#pragma once

#include <filesystem>
#include <memory>
#include <optional>

#include "base/basics.h"

namespace maskforge {

// For a message.
inline std::string shown(const std::filesystem::path& path) { return printable(path.native()); }

// What stays the same under all of a file's names.
struct FileId {
  u64 device = 0;
  u64 inode = 0;

  static std::optional<FileId> of(const std::filesystem::path& path);
  auto operator<=>(const FileId&) const = default;
};

// A regular file's bytes, mapped, so that only the parts that are looked at cost memory.
class MappedFile {
 public:
  explicit MappedFile(const std::filesystem::path& path);
  ByteView bytes() const { return {static_cast<const std::uint8_t*>(mapping_.get()), size_}; }

  // Gives back the memory of a part of bytes(), and of some before it. All stays readable.
  void release(ByteView part) const;

 private:
  std::shared_ptr<void> mapping_;
  std::size_t size_ = 0;
};

// Owns a file descriptor.
class Descriptor {
 public:
  explicit Descriptor(int number = -1) : number_(number) {}
  Descriptor(Descriptor&& other) noexcept : number_(std::exchange(other.number_, -1)) {}
  Descriptor& operator=(Descriptor&& other) noexcept {
    std::swap(number_, other.number_);
    return *this;
  }
  ~Descriptor();
  int number() const { return number_; }

 private:
  int number_;
};

// Replaces a file whole or not at all, but never a database.
void write_file(const std::filesystem::path& path, ByteView bytes);

// Refuses a path that write_file could not write, before any work is done for it.
void check_writable(const std::filesystem::path& path);
// The part of that which also holds for writing a database.
void check_replaceable(const std::filesystem::path& path);

std::string lower_case_extension(const std::filesystem::path& path);

// Runs `action`, and puts `place` in front of an InputError that it throws.
template <class Action>
auto naming(std::string_view place, Action action) {
  try {
    return action();
  } catch (const InputError& error) {
    refuse("{}: {}", printable(place), error.what());
  }
}

template <class Action>
auto naming_file(const std::filesystem::path& path, Action action) {
  return naming(path.native(), action);
}

// The text of errno.
std::string system_error_text();

}  // namespace maskforge
