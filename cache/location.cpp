#include "cache/location.h"

#include <sys/vfs.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cstdlib>

#include "base/basics.h"

namespace maskforge {
namespace fs = std::filesystem;
namespace {

fs::path from_environment(const char* name) {
  const char* const value = std::getenv(name);
  return value == nullptr ? "" : value;
}

fs::path default_folder() {
  fs::path cache = from_environment("XDG_CACHE_HOME");
  if (!cache.is_absolute()) cache = from_environment("HOME") / ".cache";
  return fs::absolute(cache / "maskforge");
}

// A folder that is not made yet will lie where its nearest parent does.
bool is_on_network(fs::path folder) {
  constexpr std::array<u32, 13> kTypes{
      0x6969,      // NFS
      0x517b,      // SMB
      0xff534d42,  // CIFS
      0xfe534d42,  // SMB 2
      0x5346414f,  // OpenAFS
      0x6b414653,  // the kernel's AFS
      0x00c36400,  // CephFS
      0x0bd00bd0,  // Lustre
      0x47504653,  // GPFS
      0x19830326,  // BeeGFS
      0xaad7aaea,  // PanFS
      0x18031977,  // WekaFS
      0x65735546,  // FUSE, such as GlusterFS and sshfs
  };
  struct statfs system {};
  while (::statfs(folder.c_str(), &system) != 0) {
    if (!folder.has_relative_path()) return false;
    folder = folder.parent_path();
  }
  return std::ranges::count(kTypes, static_cast<u32>(system.f_type)) > 0;
}

std::string own_file_name() {
  std::array<char, 128> host{};
  ::gethostname(host.data(), host.size() - 1);
  std::ranges::replace(host, '/', '_');
  return fmt::format("kernels.{}.db", host.data());
}

}  // namespace

fs::path database_path(const fs::path& given) {
  if (!given.empty()) return fs::absolute(given);
  const fs::path named = from_environment("MASKFORGE_DB");
  if (!named.empty()) return fs::absolute(named);
  const fs::path folder = default_folder();
  return folder / (is_on_network(folder) ? own_file_name() : "kernels.db");
}

std::vector<fs::path> peer_databases(const fs::path& database) {
  std::vector<fs::path> found;
  if (database != default_folder() / own_file_name()) return found;
  std::error_code error;
  for (fs::directory_iterator each(database.parent_path(), error), end; each != end;
       each.increment(error)) {
    const std::string name = each->path().filename();
    if (name.starts_with("kernels.") && name.ends_with(".db") && each->path() != database)
      found.push_back(each->path());
  }
  std::ranges::sort(found);
  return found;
}

}  // namespace maskforge
