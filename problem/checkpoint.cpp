#include "problem/checkpoint.h"

#include <fmt/format.h>

#include <algorithm>
#include <cstring>

#include "problem/formats/pickle.h"

namespace maskforge {
namespace fs = std::filesystem;
namespace {

bool is_index(const fs::path& path) {
  return lower_case_extension(path) == ".json" && lower_case_extension(path.stem()) == ".index";
}

std::vector<Tensor> tensors_in(const MappedFile& file, const fs::path& path) {
  check_not_pickled(file.bytes(), path);
  return parse_safetensors(file.bytes());
}

// The first few of the matrices whose names hold `part`.
std::string matrices_like(std::span<const Checkpoint::Entry> entries, std::string_view part) {
  constexpr std::size_t kLongestList = 5;
  std::vector<std::string> names;
  for (const auto& [tensor, file] : entries) {
    if (tensor.shape.size() != 2 || tensor.name.find(part) == std::string::npos) continue;
    names.push_back(names.size() == kLongestList ? "..." : printable(tensor.name.substr(0, 200)));
    if (names.size() > kLongestList) break;
  }
  return fmt::format("{}", fmt::join(names, ", "));
}

}  // namespace

bool is_checkpoint(const fs::path& path) {
  return lower_case_extension(path) == ".safetensors" || is_index(path);
}

Checkpoint::Checkpoint(const fs::path& path) {
  const MappedFile file(path);
  naming_file(path, [&] {
    if (is_index(path)) {
      for (const auto& [shard, names] : parse_shard_index(text_of(file.bytes()))) {
        add_shard(path.parent_path() / shard, names);
      }
    } else {
      for (Tensor& tensor : tensors_in(file, path)) entries_.push_back({std::move(tensor), path});
    }
  });
  std::ranges::sort(entries_, [](const Entry& a, const Entry& b) {
    return ::strverscmp(a.tensor.name.c_str(), b.tensor.name.c_str()) < 0;
  });
}

void Checkpoint::add_shard(const fs::path& file, const std::vector<std::string>& names) {
  const MappedFile shard(file);
  naming_file(file.filename(), [&] {
    std::map<std::string, Tensor> tensors;
    for (const Tensor& tensor : tensors_in(shard, file)) tensors.emplace(tensor.name, tensor);
    for (const std::string& name : names) {
      auto node = tensors.extract(name);
      if (!node) refuse("the index lists the tensor '{}', which is not there", printable(name));
      entries_.push_back({std::move(node.mapped()), file});
    }
    if (!tensors.empty()) {
      refuse("the index does not list the tensor '{}' for this shard",
             printable(tensors.begin()->first));
    }
  });
}

const Checkpoint::Entry& Checkpoint::find(const std::optional<std::string>& name) const {
  const auto meant = [&](const Entry& entry) {
    return name ? entry.tensor.name == *name : entry.tensor.shape.size() == 2;
  };
  const i64 count = std::ranges::count_if(entries_, meant);
  if (count == 1) return *std::ranges::find_if(entries_, meant);
  const std::string all = matrices_like(entries_, "");
  if (all.empty()) refuse("the checkpoint has no matrix");
  if (!name)
    refuse("the checkpoint has {} matrices; name one as FILE:NAME, such as {}", count, all);
  const std::string similar = matrices_like(entries_, *name);
  refuse("there is no such tensor; the checkpoint has {}", similar.empty() ? all : similar);
}

}  // namespace maskforge
