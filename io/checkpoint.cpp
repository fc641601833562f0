#include "io/checkpoint.h"

#include <fmt/format.h>

#include <algorithm>
#include <cstring>

#include "io/formats/pickle.h"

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

using Entry = Checkpoint::Entry;

bool are_equal(const Entry& a, const Entry& b) {
  const MappedFile first(a.file);
  const MappedFile second(b.file);
  const auto bytes = [](const MappedFile& file, Range range) {
    return text_of(file.bytes()).substr(range.begin, range.end - range.begin);
  };
  return a.tensor.type == b.tensor.type && a.tensor.shape == b.tensor.shape &&
         bytes(first, a.tensor.bytes) == bytes(second, b.tensor.bytes);
}

// All tensors of the shards. Where several have one of a name, the index says which counts.
std::vector<Entry> entries_of_shards(const MappedFile& index, const fs::path& folder) {
  std::map<std::string, Entry> found;
  std::multimap<std::string, Entry> unlisted;
  for (const auto& listing : parse_shard_index(text_of(index.bytes()))) {
    const fs::path file = folder / listing.first;
    const MappedFile shard(file);
    naming_file(file.filename(), [&] {
      std::map<std::string, Entry> own;
      for (const Tensor& tensor : tensors_in(shard, file))
        own.emplace(tensor.name, Entry{tensor, file});
      for (const std::string& name : listing.second) {
        auto node = own.extract(name);
        if (!node) refuse("the index lists the tensor '{}', which is not there", printable(name));
        found.insert(std::move(node));
      }
      unlisted.merge(own);
    });
  }
  std::erase_if(unlisted, [&](const auto& item) { return found.contains(item.first); });
  for (const auto& [name, entry] : unlisted) {
    const auto [earlier, is_new] = found.emplace(name, entry);
    if (is_new || are_equal(earlier->second, entry)) continue;
    refuse("the tensor '{}' differs between {} and {}; name its shard in the index",
           printable(name), printable(earlier->second.file.filename().native()),
           shown(entry.file.filename()));
  }
  std::vector<Entry> entries;
  entries.reserve(found.size());
  for (auto& item : found) entries.push_back(std::move(item.second));
  return entries;
}

}  // namespace

bool is_checkpoint(const fs::path& path) {
  return lower_case_extension(path) == ".safetensors" || is_index(path);
}

Checkpoint::Checkpoint(const fs::path& path) {
  const MappedFile file(path);
  naming_file(path, [&] {
    if (is_index(path)) {
      entries_ = entries_of_shards(file, path.parent_path());
    } else {
      for (Tensor& tensor : tensors_in(file, path)) entries_.push_back({std::move(tensor), path});
    }
  });
  std::ranges::sort(entries_, [](const Entry& a, const Entry& b) {
    return ::strverscmp(a.tensor.name.c_str(), b.tensor.name.c_str()) < 0;
  });
  for (std::size_t i = 0; i < entries_.size(); ++i) places_.emplace(entries_[i].tensor.name, i);
}

const Checkpoint::Entry* Checkpoint::named(const std::string& name) const {
  const auto found = places_.find(name);
  return found == places_.end() ? nullptr : &entries_[found->second];
}

bool Checkpoint::holds_blocks(const Entry& entry) const {
  return entry.tensor.shape.size() == 3 && places_.contains(entry.tensor.name + "_row_start");
}

bool Checkpoint::is_matrix(const Entry& entry) const {
  return entry.tensor.shape.size() == 2 || holds_blocks(entry);
}

std::string Checkpoint::matrices_like(std::string_view part) const {
  constexpr std::size_t kLongestList = 5;
  std::vector<std::string> names;
  for (const Entry& entry : entries_) {
    const std::string& name = entry.tensor.name;
    if (!is_matrix(entry) || name.find(part) == std::string::npos) continue;
    names.push_back(names.size() == kLongestList ? "..." : printable(name.substr(0, 200)));
    if (names.size() > kLongestList) break;
  }
  return fmt::format("{}", fmt::join(names, ", "));
}

const Checkpoint::Entry& Checkpoint::find(const std::optional<std::string>& name) const {
  const auto meant = [&](const Entry& entry) {
    return name ? entry.tensor.name == *name : is_matrix(entry);
  };
  const i64 count = std::ranges::count_if(entries_, meant);
  if (count == 1) return *std::ranges::find_if(entries_, meant);
  const std::string all = matrices_like("");
  if (all.empty()) refuse("the checkpoint has no matrix");
  if (!name)
    refuse("the checkpoint has {} matrices; name one as FILE:NAME, such as {}", count, all);
  const std::string similar = matrices_like(*name);
  refuse("there is no such tensor; the checkpoint has {}", similar.empty() ? all : similar);
}

}  // namespace maskforge
