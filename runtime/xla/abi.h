// The part of the binary interface of XLA's FFI that the handler reads, so that a build needs no
// JAX. It is the same in versions 0.1 to 0.6. A test holds it against the header of jaxlib.
#pragma once

#include <cstddef>
#include <cstdint>

namespace maskforge::xla {

constexpr int kOldestMinor = 1;
constexpr int kNewestMinor = 6;

// The values that are used of XLA's enumerations.
constexpr int kMetadataExtension = 1;
constexpr int kExecuteStage = 3;
constexpr int kArrayAttribute = 1;
constexpr int kStringAttribute = 4;
constexpr int kInt64 = 5;
constexpr int kFailedPrecondition = 9;
constexpr std::uint32_t kCommandBufferCompatible = 1;

struct Status;  // null is success

struct Extension {
  std::size_t size;
  int type;
  Extension* next;
};

// Most structs start with it.
struct Head {
  std::size_t size;
  Extension* extension = nullptr;
};

struct Version {
  Head head;
  int major;
  int minor;
};

struct Metadata {
  std::size_t size;
  Version version;
  std::uint32_t traits;
};

struct MetadataQuery {
  Extension extension;
  Metadata* answer;
};

struct NewError {
  Head head;
  const char* message;
  int code;
};

template <class Answer>
struct Query {
  Head head;
  void* context;
  Answer answer;
};

struct Api {
  Head head;
  Version version;
  const void* internal;
  Status* (*make_error)(NewError*);
  const void* unused[3];
  Status* (*get_stream)(Query<void*>*);
  const void* more_unused[12];
  Status* (*get_device_ordinal)(Query<std::int32_t>*);
};

struct Buffer {
  Head head;
  int type;
  void* data;
  std::int64_t rank;
  const std::int64_t* shape;
};

struct Buffers {
  Head head;
  std::int64_t count;
  const int* kinds;
  const Buffer* const* items;
};

struct Text {
  const char* data;
  std::size_t size;
};

struct Array {
  int type;
  std::size_t count;
  const void* data;
};

struct Attributes {
  Head head;
  std::int64_t count;
  const int* kinds;
  const Text* const* names;
  const void* const* items;
};

struct Frame {
  Head head;
  const Api* api;
  void* context;
  int stage;
  Buffers inputs;
  Buffers outputs;
  Attributes attributes;
};

}  // namespace maskforge::xla
