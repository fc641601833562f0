#pragma once

#include <stdexcept>

#include "maskforge/export.h"

namespace maskforge {

// The base of every error that maskforge raises.
class MASKFORGE_API Error : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

// The caller's file, shape, type or argument is wrong. Nothing was changed.
class MASKFORGE_API InputError : public Error {
 public:
  using Error::Error;
};

// Under MissPolicy::fail, the database has no kernel that can run as it is.
class MASKFORGE_API MissError : public Error {
 public:
  using Error::Error;
};

}  // namespace maskforge
