// The part of files.h that writes.
#include <fcntl.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <unistd.h>

#include <cerrno>
#include <fstream>
#include <optional>
#include <system_error>

#include "base/files.h"

namespace maskforge {
namespace fs = std::filesystem;
namespace {

using Status = struct stat;

bool write_all(const Descriptor& file, ByteView bytes) {
  while (!bytes.empty()) {
    const ssize_t written = ::write(file.number(), bytes.data(), bytes.size());
    if (written < 0 && errno != EINTR) return false;
    if (written > 0) bytes = bytes.subspan(written);
  }
  return true;
}

// A device, a pipe, or whatever a shell has opened for us must be written to and not replaced.
bool is_stream(const fs::path& path) {
  std::error_code ignored;
  return path == "/dev/stdout" || path == "/dev/stderr" || path.parent_path() == "/dev/fd" ||
         fs::is_other(fs::status(path, ignored));
}

bool is_database(const fs::path& path) {
  constexpr std::string_view kMagic = "SQLite format 3";
  std::string start(kMagic.size(), '\0');
  if (!is_stream(path)) std::ifstream(path).read(start.data(), std::ssize(start));
  return start == kMagic;
}

// The file that a symbolic link names, whether or not it exists yet.
fs::path target_of(const fs::path& path) {
  constexpr int kLongestChain = 40;
  fs::path target = path.has_parent_path() ? path : "." / path;
  for (int links = 0; links < kLongestChain; ++links) {
    std::error_code no_link;
    const fs::path next = fs::read_symlink(target, no_link);
    if (no_link) return target;
    target = target.parent_path() / next;
  }
  refuse("cannot write {}: its symbolic links form a loop", shown(path));
}

bool has_name(const Descriptor& file, const fs::path& name) {
  Status own{};
  Status named{};
  return ::fstat(file.number(), &own) == 0 && ::lstat(name.c_str(), &named) == 0 &&
         own.st_dev == named.st_dev && own.st_ino == named.st_ino;
}

bool lock(const Descriptor& file) { return ::flock(file.number(), LOCK_EX | LOCK_NB) == 0; }

// The new version of a file. Where the file system allows, it has no name until it is whole, and so
// vanishes with a killed writer. Otherwise, and just before the rename, it has a hidden name and
// is locked. The next writer of the same file removes a hidden one that nobody has locked.
class Draft {
 public:
  explicit Draft(fs::path target) : target_(std::move(target)) {
    if (Status status{}; ::stat(target_.c_str(), &status) == 0) old_ = status;
  }
  Draft(const Draft&) = delete;
  Draft& operator=(const Draft&) = delete;
  ~Draft() {
    if (!name_.empty()) ::unlink(name_.c_str());
  }

  // On failure, errno has the cause.
  bool replace_target(ByteView bytes) {
    const mode_t mode = old_ ? 0600 : 0666;
    // Only through /proc can a file without a name be given one.
    if (::access("/proc/self/fd", X_OK) == 0) {
      file_ =
          Descriptor(::open(target_.parent_path().c_str(), O_TMPFILE | O_WRONLY | O_CLOEXEC, mode));
    }
    if (file_.number() >= 0) {
      lock(file_);
      if (!fill(bytes)) return false;
      if (take_name([&](const fs::path& name) { return link_as(name); })) return publish();
    }
    return take_name([&](const fs::path& name) { return create_as(name, mode); }) && fill(bytes) &&
           publish();
  }

 private:
  bool link_as(const fs::path& name) const {
    const std::string self = fmt::format("/proc/self/fd/{}", file_.number());
    return ::linkat(AT_FDCWD, self.c_str(), AT_FDCWD, name.c_str(), AT_SYMLINK_FOLLOW) == 0;
  }

  bool create_as(const fs::path& name, mode_t mode) {
    file_ = Descriptor(::open(name.c_str(), O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, mode));
    if (file_.number() < 0) return false;
    // Until it is locked, another writer may take it for abandoned. Some file systems have no
    // locks.
    if ((lock(file_) || errno != EWOULDBLOCK) && has_name(file_, name)) return true;
    errno = EEXIST;
    return false;
  }

  static void remove_if_abandoned(const fs::path& name) {
    // NFS locks only what is open for writing.
    constexpr int kFlags = O_NOFOLLOW | O_NONBLOCK | O_CLOEXEC;
    Descriptor file(::open(name.c_str(), O_WRONLY | kFlags));
    if (file.number() < 0 && errno == EACCES) file = Descriptor(::open(name.c_str(), kFlags));
    if (file.number() >= 0 && lock(file) && has_name(file, name)) ::unlink(name.c_str());
  }

  template <class Create>
  bool take_name(Create create) {
    constexpr int kMaxWriters = 4096;
    constexpr std::size_t kLongestStem = 200;
    const std::string stem = target_.filename().native().substr(0, kLongestStem);
    for (int writer = 0; writer < kMaxWriters; ++writer) {
      fs::path name = target_.parent_path() / fmt::format(".{}.maskforge-{}.part", stem, writer);
      remove_if_abandoned(name);
      if (create(name)) {
        name_ = std::move(name);
        return true;
      }
      if (errno != EEXIST) break;
    }
    return false;
  }

  bool fill(ByteView bytes) const {
    if (!write_all(file_, bytes)) return false;
    if (old_) {
      // Only root may give a file away. If the group is lost too, ours must not gain its rights.
      const bool same_group = ::fchown(file_.number(), old_->st_uid, old_->st_gid) == 0 ||
                              ::fchown(file_.number(), static_cast<uid_t>(-1), old_->st_gid) == 0;
      const mode_t mode = old_->st_mode & ACCESSPERMS;
      const mode_t as_others = (mode & ~S_IRWXG) | (mode & S_IRWXO) << 3;
      ::fchmod(file_.number(), same_group ? mode : as_others);  // some file systems have no modes
    }
    return ::fsync(file_.number()) == 0;
  }

  bool publish() {
    if (::rename(name_.c_str(), target_.c_str()) != 0) return false;
    name_.clear();
    return true;
  }

  fs::path target_;
  std::optional<Status> old_;
  Descriptor file_;
  fs::path name_;  // while it has a hidden one
};

}  // namespace

void check_writable(const fs::path& path) {
  check_replaceable(path);
  if (is_database(path)) {
    refuse("writing {} would overwrite a database; name another file", shown(path));
  }
}

void check_replaceable(const fs::path& path) {
  if (is_stream(path)) return;
  std::error_code ignored;
  if (fs::is_directory(path, ignored)) refuse("cannot write {}: it is a folder", shown(path));
  if (::access((target_of(path).parent_path() / "").c_str(), W_OK | X_OK) != 0) {
    refuse("cannot write {}: {}", shown(path), system_error_text());
  }
}

void write_file(const fs::path& path, ByteView bytes) {
  check_writable(path);
  if (is_stream(path)) {
    const Descriptor stream(::open(path.c_str(), O_WRONLY | O_APPEND | O_CLOEXEC));
    if (stream.number() >= 0 && write_all(stream, bytes)) return;
    fail("cannot write {}: {}", shown(path), system_error_text());
  }
  Draft draft(target_of(path));
  if (!draft.replace_target(bytes)) fail("cannot write {}: {}", shown(path), system_error_text());
}

}  // namespace maskforge
