#include "problem/files.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <cctype>
#include <cerrno>
#include <system_error>

namespace maskforge {
namespace fs = std::filesystem;
namespace {

std::string shown(const fs::path& path) { return printable(path.string()); }

bool write_all(const Descriptor& file, ByteView bytes) {
  while (!bytes.empty()) {
    const ssize_t written = ::write(file.number(), bytes.data(), bytes.size());
    if (written < 0 && errno != EINTR) return false;
    if (written > 0) bytes = bytes.subspan(written);
  }
  return true;
}

// A device or a pipe, such as /dev/stdout, must be written to and not replaced.
bool is_stream(const fs::path& path) {
  std::error_code ignored;
  return fs::is_other(fs::status(path, ignored));
}

}  // namespace

Descriptor::~Descriptor() {
  if (number_ >= 0) ::close(number_);
}

MappedFile::MappedFile(const fs::path& path) {
  const Descriptor file(::open(path.c_str(), O_RDONLY | O_CLOEXEC | O_NONBLOCK));
  struct stat status {};
  if (file.number() < 0 || ::fstat(file.number(), &status) != 0) {
    refuse("cannot read {}: {}", shown(path), system_error_text());
  }
  if (!S_ISREG(status.st_mode)) {
    refuse("cannot read {}: it is {}", shown(path),
           S_ISDIR(status.st_mode) ? "a folder" : "not a regular file");
  }
  size_ = status.st_size;
  if (size_ == 0) return;
  void* const address = ::mmap(nullptr, size_, PROT_READ, MAP_PRIVATE, file.number(), 0);
  if (address == MAP_FAILED) refuse("cannot read {}: {}", shown(path), system_error_text());
  mapping_ = {address, [size = size_](void* start) { ::munmap(start, size); }};
}

void MappedFile::release(ByteView part) const {
  // A page fault also maps neighbouring pages, among them some that were released before.
  constexpr i64 kNeighbourhood = i64{4} << 20;
  const i64 offset = part.data() - bytes().data();
  const i64 start = std::max<i64>(0, offset / kNeighbourhood - 1) * kNeighbourhood;
  ::madvise(static_cast<char*>(mapping_.get()) + start, offset - start + part.size(),
            MADV_DONTNEED);
}

void check_writable(const fs::path& path) {
  if (is_stream(path)) return;
  std::error_code ignored;
  if (fs::is_directory(path, ignored)) refuse("cannot write {}: it is a folder", shown(path));
  const fs::path folder = (path.has_parent_path() ? path.parent_path() : ".") / "";
  if (::access(folder.c_str(), W_OK | X_OK) != 0) {
    refuse("cannot write {}: {}", shown(path), system_error_text());
  }
}

void write_file(const fs::path& path, ByteView bytes) {
  check_writable(path);
  if (is_stream(path)) {
    if (write_all(Descriptor(::open(path.c_str(), O_WRONLY | O_CLOEXEC)), bytes)) return;
    fail("cannot write {}: {}", shown(path), system_error_text());
  }
  static std::atomic<int> serial;
  const fs::path target = fs::weakly_canonical(path);
  const fs::path partial =
      target.parent_path() / fmt::format(".maskforge-{}-{}.part", ::getpid(), ++serial);
  const Descriptor file(::open(partial.c_str(), O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, 0666));
  if (file.number() >= 0 && write_all(file, bytes) && ::fsync(file.number()) == 0 &&
      ::rename(partial.c_str(), target.c_str()) == 0) {
    return;
  }
  const std::string cause = system_error_text();
  ::unlink(partial.c_str());
  fail("cannot write {}: {}", shown(path), cause);
}

std::string lower_case_extension(const fs::path& path) {
  std::string extension = path.extension().string();
  for (char& letter : extension) {
    letter = static_cast<char>(std::tolower(static_cast<unsigned char>(letter)));
  }
  return extension;
}

std::string system_error_text() { return std::generic_category().message(errno); }

}  // namespace maskforge
