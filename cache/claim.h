#pragma once

#include "cache/store.h"

namespace maskforge {

// The sole right to tune one problem of a database, among all threads and processes of a machine.
// It is a lock that the kernel keeps, so it ends with this object or the moment its process dies.
class Claim {
 public:
  // Null if it is someone else's.
  static std::unique_ptr<Claim> take(const std::filesystem::path& database, const Key& key);

  Claim(const Claim&) = delete;
  Claim& operator=(const Claim&) = delete;
  ~Claim();

 private:
  Claim(int file, i64 byte) : file_(file), byte_(byte) {}

  int file_;
  i64 byte_;
};

}  // namespace maskforge
