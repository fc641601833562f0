#include "cli/tune/tune_inputs.h"

namespace maskforge::cli {
namespace {

bool is_miss_file(const std::string& path) { return lower_case_extension(path) == ".jsonl"; }

std::vector<LoggedMiss> load_misses(const std::string& path) {
  const MappedFile file(path);
  LoggedMisses logged = naming_file(path, [&] { return parse_misses(Lines(file)); });
  for (const i64 line : logged.cut_lines)
    print_note(path, fmt::format("line {} is cut short, and was passed over", line));
  return std::move(logged.misses);
}

// One for each problem and name, whichever devices missed it.
std::vector<Request> requests_of(std::span<const LoggedMiss> misses, const Target& target) {
  std::map<Key, i64> lines;
  std::set<std::pair<Key, std::string>> seen;
  std::vector<std::pair<Key, const LoggedMiss*>> distinct;
  for (const LoggedMiss& miss : misses) {
    const Key key = Key::of(miss.problem, target);
    ++lines[key];
    if (seen.insert({key, miss.name}).second) distinct.emplace_back(key, &miss);
  }
  std::ranges::stable_sort(distinct, std::greater(),
                           [&](const auto& each) { return lines.at(each.first); });
  std::vector<Request> requests;
  for (const auto& [key, miss] : distinct)
    requests.push_back({miss->problem.operation, {key.batch}, {}, miss->name});
  return requests;
}

}  // namespace

std::vector<Request> Inputs::requests_on(const Target& target) const {
  std::vector<Request> requests;
  for (const Layer& layer : model.layers) {
    const LayerSettings& settings = layer.settings;
    for (const auto& operation : layer.operations_on(target)) {
      requests.push_back(
          {operation, settings.batches, {settings.compact, settings.layouts}, layer.name});
    }
  }
  std::ranges::move(requests_of(misses, target), std::back_inserter(requests));
  return requests;
}

Inputs InputFlags::load(Batches need) const {
  const LayerSettings settings = layers.settings(batches);
  const double densest = parse_real("--max-density", max_density, 0, 1);
  Words paths = layers.paths;
  std::erase_if(paths, is_miss_file);
  const bool described = layers.mask.block || layers.mask.transpose || layers.operation.given() ||
                         (batches && need == Batches::required);
  if (paths.empty() && !layers.shape && described) {
    refuse("flags such as --block, --dtype and --batch describe a model, but no path names one");
  }
  const bool in_manifests = !layers.shape && std::ranges::all_of(paths, names_manifest);
  if (need == Batches::required && !batches && !in_manifests) {
    refuse("--batch is required; see 'maskforge tune --help'");
  }
  Inputs inputs;
  for (const std::string& path : layers.paths) {
    if (is_miss_file(path)) std::ranges::move(load_misses(path), std::back_inserter(inputs.misses));
  }
  if (layers.shape || (settings.op != LayerKind::linear && !in_manifests)) {
    inputs.model.layers.push_back(load_layer(paths, layers.shape, settings));
  } else if (!paths.empty()) {
    inputs.model = load_model(paths, settings, densest);
  }
  for (const Layer& layer : inputs.model.layers) {
    if (need == Batches::required && layer.settings.batches.empty()) {
      refuse("the layer {} has no 'batches'; add them, or give --batch", excerpt(layer.name));
    }
  }
  return inputs;
}

// N/N stands for 0/N, so that an array's tasks may count from 0 or from 1.
Slice Slice::parse(std::string_view text) {
  constexpr i64 kMaxSlices = 1'000'000;
  const std::size_t stroke = text.find('/');
  if (stroke == std::string_view::npos)
    refuse("--shard takes I/N, such as 0/8, not {}", excerpt(text));
  const i64 count = parse_integer("the N of --shard I/N", text.substr(stroke + 1), 1, kMaxSlices);
  return {parse_integer("the I of --shard I/N", text.substr(0, stroke), 0, count) % count, count};
}

std::set<Key> Slice::of(std::vector<Key> keys) const {
  std::ranges::sort(keys, [](const Key& a, const Key& b) {
    return std::tie(a.batch, a.operation, a) < std::tie(b.batch, b.operation, b);
  });
  keys.erase(std::unique(keys.begin(), keys.end()), keys.end());
  std::set<Key> own;
  for (i64 i = index; i < std::ssize(keys); i += count) own.insert(keys[i]);
  return own;
}

void Slice::narrow(std::vector<Request>& requests, const Target& target) const {
  if (count == 1) return;
  std::vector<Key> keys;
  for (const Request& request : requests) {
    for (const i64 batch : request.batches)
      keys.push_back(Key::of({request.operation, batch}, target));
  }
  const std::set<Key> own = of(std::move(keys));
  for (Request& request : requests) {
    std::erase_if(request.batches, [&](i64 batch) {
      return !own.contains(Key::of({request.operation, batch}, target));
    });
  }
  std::erase_if(requests, [](const Request& request) { return request.batches.empty(); });
}

}  // namespace maskforge::cli
