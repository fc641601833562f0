// The tensors of a safetensors file, or of all the shards that an index lists.
#pragma once

#include <filesystem>

#include "base/files.h"
#include "io/formats/safetensors.h"

namespace maskforge {

// By the name: *.safetensors, or *.index.json.
bool is_checkpoint(const std::filesystem::path& path);

// Holds headers only. A tensor's bytes are mapped while it is being visited.
class Checkpoint {
 public:
  struct Entry {
    Tensor tensor;
    std::filesystem::path file;

    template <class Visit>
    auto visit(Visit action) const {
      const MappedFile mapped(file);
      return action(tensor.view(mapped.bytes()));
    }
  };

  explicit Checkpoint(const std::filesystem::path& path);

  // By name, with numbers in their natural order.
  const std::vector<Entry>& entries() const { return entries_; }

  // Null if there is none.
  const Entry* named(const std::string& name) const;

  // Whether the tensor is the values of a StoredLayer, by its shape and the names beside it.
  bool holds_blocks(const Entry& entry) const;

  // The tensor of that name, or the only matrix. The error lists what could be meant.
  const Entry& find(const std::optional<std::string>& name) const;

 private:
  bool is_matrix(const Entry& entry) const;
  // The first few of the matrices whose names hold `part`.
  std::string matrices_like(std::string_view part) const;

  std::vector<Entry> entries_;
  std::map<std::string, std::size_t> places_;
};

}  // namespace maskforge
