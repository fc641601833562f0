#include "runtime/engine/databases.h"

#include <fmt/format.h>
#include <unistd.h>

#include <algorithm>

#include "base/files.h"
#include "cache/eviction.h"
#include "runtime/engine/stored_winner.h"
#include "runtime/os/log.h"

namespace maskforge {
namespace fs = std::filesystem;
namespace {

constexpr std::chrono::milliseconds kReadTimeout{5000};
// A file that stayed locked all that time is left alone, or every read of a request would wait.
constexpr std::chrono::seconds kBackoffAfterLock{30};
// A write may wait for three locks in turn: to read the schema, to begin and to commit.
constexpr std::chrono::milliseconds kWriteTimeout{16};
constexpr std::chrono::seconds kPeerListLife{30};

// Whether another machine's database has anything for this one. One that holds only guesses and has
// long been unused is removed, since hosts come and go.
bool sift_peer(const fs::path& path) {
  constexpr std::chrono::days kAbandoned{30};
  try {
    const std::unique_ptr<Store> store = Store::open_peer(path, kWriteTimeout);
    if (store && store->has_tuning()) return true;
  } catch (const Error&) {
    return true;  // reading it names the cause
  }
  std::error_code error;
  const fs::file_time_type written = fs::last_write_time(path, error);
  if (!error && fs::file_time_type::clock::now() - written > kAbandoned) fs::remove(path, error);
  return false;
}

}  // namespace

Databases::Databases(const fs::path& writable, std::span<const fs::path> read_only,
                     const fs::path& miss_file)
    : writable_(database_path(writable)), miss_file_(miss_file) {
  guess_limit();  // refuses a bad value, which a write would only log
  sources_.push_back({writable_});
  for (const fs::path& path : read_only) {
    if (path.empty()) refuse("a read-only database has an empty path");
    sources_.push_back({fs::absolute(path)});
  }
}

Databases::~Databases() {
  std::error_code ignored;
  if (temporary_owner_ == ::getpid()) fs::remove_all(temporary_folder_, ignored);
}

Databases::Session::Session(Databases& databases) : databases_(databases) {
  const std::scoped_lock lock(databases_.mutex_);
  ++databases_.sessions_;
}

Databases::Session::~Session() {
  const std::scoped_lock lock(databases_.mutex_);
  if (--databases_.sessions_ > 0) return;
  for (auto* sources : {&databases_.sources_, &databases_.peers_}) {
    for (Source& source : *sources) source.store.reset();
  }
}

void Databases::list_peers() {
  if (std::chrono::steady_clock::now() < peers_valid_until_) return;
  peers_.clear();
  for (const fs::path& path : peer_databases(writable_)) {
    if (sift_peer(path)) peers_.push_back({.path = path, .is_peer = true});
  }
  peers_valid_until_ = std::chrono::steady_clock::now() + kPeerListLife;
}

// A file that is missing or bad is tried again next time.
template <class Read>
bool Databases::read_source(Source& source, Read read) {
  const auto began = std::chrono::steady_clock::now();
  if (began < source.backoff_until) return false;
  try {
    if (!source.store || source.store->is_replaced()) {
      source.store = source.is_peer ? Store::open_peer(source.path, kReadTimeout)
                                    : Store::open_to_read(source.path, kReadTimeout);
    }
    source.trouble =
        source.store ? "" : fmt::format("{} is missing or empty", printable(source.path.string()));
    return source.store && read(*source.store);
  } catch (const Error& error) {
    log_line("warning: {}", error.what());
    source.trouble = error.what();
    source.store.reset();
    const auto now = std::chrono::steady_clock::now();
    if (now - began > kReadTimeout / 2) source.backoff_until = now + kBackoffAfterLock;
    return false;
  }
}

// Stops when `read` returns true.
template <class Read>
void Databases::for_each_store(Read read) {
  const std::scoped_lock lock(mutex_);
  for (Source& source : sources_) {
    if (read_source(source, read)) return;
  }
  list_peers();
  for (Source& peer : peers_) {
    if (read_source(peer, read)) return;
  }
}

template <class Write>
bool Databases::try_write(Write write) {
  try {
    write(*Store::open_to_write(writable_, kWriteTimeout));
    return true;
  } catch (const Error& error) {
    log_line("warning: nothing was recorded: {}", error.what());
    return false;
  }
}

std::vector<Winner> Databases::winners(const Key& key,
                                       const std::shared_ptr<const Operation>& operation) {
  std::vector<std::pair<std::vector<Winner>, fs::path>> found;
  for_each_store([&](Store& store) {
    std::vector<Winner> own = store.winners(key);
    return !own.empty() && are_current(found.emplace_back(std::move(own), store.path()).first);
  });
  // Planning is slow, so it holds no lock.
  for (auto& each : found) {
    if (operation && revalidate(each.first, key, operation) && each.second == writable_)
      try_write([&](Store& store) { store.restamp(key, each.first); });
    if (are_current(each.first)) return std::move(each.first);
  }
  return found.empty() ? std::vector<Winner>() : std::move(found.front().first);
}

std::optional<Binary> Databases::binary(const std::string& key) {
  std::optional<Binary> found;
  for_each_store([&](Store& store) { return (found = store.binary(key)).has_value(); });
  return found;
}

// Another version's verdict stands until this one has passed the config.
std::set<std::string> Databases::rejected_configs(const Key& key) {
  std::set<std::string> found;
  for_each_store([&](Store& store) {
    const std::vector<Trial> trials = store.trials(key);
    std::set<std::string> passed;
    for (const Trial& trial : trials) {
      if (trial.status == TrialStatus::ok && trial.generator == generator_version())
        passed.insert(trial.config);
    }
    for (const Trial& trial : trials) {
      if (trial.status == TrialStatus::ok || trial.status == TrialStatus::failed) continue;
      if (!passed.contains(trial.config)) found.insert(trial.config);
    }
    return false;
  });
  return found;
}

std::vector<Key> Databases::nearest(const Key& key) {
  std::vector<Key> found;
  for_each_store([&](Store& store) {
    std::ranges::move(store.tuned_keys(key.mask_hash), std::back_inserter(found));
    return false;
  });
  std::erase(found, key);
  std::ranges::stable_sort(found, {}, [&](const Key& other) {
    return std::pair(key.differences(other).size(), std::abs(other.batch - key.batch));
  });
  return found;
}

std::vector<Key> Databases::unmeasured_keys(const Key& key) {
  std::vector<Key> found = nearest(key);
  std::erase_if(found, [&](const Key& other) { return !other.stands_in_for(key); });
  std::ranges::stable_sort(found, {}, [&](const Key& other) {
    return std::pair(other.processors > key.processors,
                     std::abs(other.processors - key.processors));
  });
  return found;
}

std::string Databases::describe_nearest(const Key& key) {
  const std::vector<Key> others = nearest(key);
  if (others.empty()) return "no database has this mask";
  return fmt::format("the nearest record has {}", fmt::join(key.differences(others[0]), "; "));
}

std::vector<std::string> Databases::troubles() {
  const std::scoped_lock lock(mutex_);
  std::vector<std::string> found;
  for (const auto* sources : {&sources_, &peers_}) {
    for (const Source& source : *sources) {
      if (!source.trouble.empty()) found.push_back(source.trouble);
    }
  }
  return found;
}

void Databases::record_miss(const Problem& problem, const Target& target, const std::string& name) {
  if (!try_write([&](Store& store) { store.put_miss(problem, target, name); })) {
    const std::scoped_lock lock(mutex_);
    std::erase_if(unrecorded_, [](const auto& each) { return each.second.operation.expired(); });
    unrecorded_.insert({Key::of(problem, target), {problem.operation, target, name}});
  }
  try {
    miss_file_.append(problem, target, name);
  } catch (const Error& error) {
    log_line("warning: {}", error.what());
  }
}

void Databases::retry_miss(const Key& key) {
  std::unique_lock lock(mutex_);
  while (const auto node = unrecorded_.extract(key)) {
    const Miss& miss = node.mapped();
    if (const auto operation = miss.operation.lock()) {
      lock.unlock();
      return record_miss({operation, key.batch}, miss.target, miss.name);
    }
  }
}

void Databases::keep(std::span<const Binary> binaries) {
  if (!binaries.empty()) try_write([&](Store& store) { store.put_binaries(binaries); });
}

fs::path Databases::path_for_tuning() {
  try {
    Store::open_to_write(writable_)->check_writable();
    return writable_;
  } catch (const Error& error) {
    log_line("warning: tuning into a temporary database: {}", error.what());
  }
  const std::scoped_lock lock(mutex_);
  if (temporary_owner_ != ::getpid()) {
    std::error_code ignored;
    std::string pattern = fs::temp_directory_path(ignored) / "maskforge-XXXXXX";
    if (::mkdtemp(pattern.data()) == nullptr) {
      fail("cannot make a temporary folder to tune into: {}", system_error_text());
    }
    temporary_folder_ = pattern;
    temporary_owner_ = ::getpid();
    sources_.insert(sources_.begin(), {temporary_folder_ / "kernels.db"});
  }
  return temporary_folder_ / "kernels.db";
}

}  // namespace maskforge
