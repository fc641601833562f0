// MASKFORGE_TEST_HOST names the command's machine, and makes all its files seem to lie on NFS.
// These functions take the place of the C library's.

#include <linux/magic.h>
#include <sys/syscall.h>
#include <sys/utsname.h>
#include <sys/vfs.h>
#include <unistd.h>

#include <cstdio>
#include <cstdlib>

// NOLINTBEGIN(readability-inconsistent-declaration-parameter-name)
extern "C" int statfs(const char* path, struct statfs* system) noexcept {
  if (::syscall(SYS_statfs, path, system) != 0) return -1;
  if (std::getenv("MASKFORGE_TEST_HOST") != nullptr) system->f_type = NFS_SUPER_MAGIC;
  return 0;
}

extern "C" int gethostname(char* name, std::size_t size) noexcept {
  utsname machine{};
  ::uname(&machine);
  const char* const host = std::getenv("MASKFORGE_TEST_HOST");
  std::snprintf(name, size, "%s", host == nullptr ? machine.nodename : host);
  return 0;
}
// NOLINTEND(readability-inconsistent-declaration-parameter-name)
