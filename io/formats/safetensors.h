// The safetensors format, and the index of a checkpoint in several such files.
#pragma once

#include <map>

#include "io/formats/array.h"

namespace maskforge {

bool is_safetensors(ByteView file);

struct Tensor {
  std::string name;
  std::string type;
  std::optional<Scalar> scalar;  // absent for a type that is not read, such as F8_E4M3
  std::vector<i64> shape;
  Range bytes;  // in the file

  // Refuses a type that is not read.
  ArrayView view(ByteView file) const;
};

// Reads the header only.
std::vector<Tensor> parse_safetensors(ByteView file);

// For each shard's file name, the names of its tensors.
std::map<std::string, std::vector<std::string>> parse_shard_index(std::string_view json);

}  // namespace maskforge
