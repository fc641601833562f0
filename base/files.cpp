#include "base/files.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <system_error>

#include "base/fields.h"

namespace maskforge {
namespace fs = std::filesystem;

std::optional<FileId> FileId::of(const fs::path& path) {
  struct stat status {};
  if (::stat(path.c_str(), &status) != 0) return std::nullopt;
  return FileId{status.st_dev, status.st_ino};
}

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

std::string lower_case_extension(const fs::path& path) {
  return lower_case(path.extension().native());
}

std::string system_error_text() { return std::generic_category().message(errno); }

}  // namespace maskforge
