// What the LLVM module offers the runtime. Only plain data crosses, so the two may be built with
// different compilers and sanitizers. Every function is thread-safe.
#pragma once

#include <cstddef>

namespace maskforge::jit {

struct Span {
  const char* data;
  std::size_t size;
};

// Takes a function's result, or the text of its error.
struct Sink {
  void* context;
  void (*write)(void* context, Span bytes);
};

struct Linked;

struct Interface {
  const char* identity;  // LLVM's version and options
  // From the text of a module to an object file that uses the features of `arch` and no others.
  bool (*compile)(Span source, const char* arch, Sink object_or_error);
  // Makes an object file executable, and finds a function in it. Null on failure.
  Linked* (*link)(Span object, const char* entry, void** address, Sink error);
  void (*unlink)(Linked* linked);
};

// The module's one symbol, a function that returns its Interface. The number in it changes
// whenever this file does.
constexpr const char* kEntry = "maskforge_jit_2";

}  // namespace maskforge::jit
