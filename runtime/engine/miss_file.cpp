#include "runtime/engine/miss_file.h"

#include <fcntl.h>
#include <fmt/format.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <unistd.h>

#include <charconv>
#include <nlohmann/json.hpp>
#include <thread>

#include "base/json.h"
#include "base/limits.h"
#include "base/text_decoder.h"
#include "problem/mask/mask_codec.h"

namespace maskforge {
namespace {

constexpr std::string_view kLineStart = R"({"mask_hash":)";
constexpr std::string_view kLineEnd = R"("]})";

// Whether the text begins as a line does, as far as it goes.
bool starts_as_line(std::string_view text) {
  return kLineStart.starts_with(text.substr(0, kLineStart.size()));
}

std::string format_line(const Key& key, const Operation& operation, const std::string& name) {
  naming("cannot log a miss under its name", [&] { decode_text(name); });
  using Json = nlohmann::ordered_json;
  Json masks = Json::array();
  for (const Mask& mask : operation.masks())
    masks.push_back(fmt::format("{:02x}", fmt::join(encode_mask(mask), "")));
  const Json line{{"mask_hash", key.mask_hash},
                  {"name", name},
                  {"op", key.operation},
                  {"parameters", Json::parse(key.parameters)},
                  {"batch", key.batch},
                  {"arch", key.arch},
                  {"device", key.device},
                  {"processors", key.processors},
                  {"masks", masks}};
  // In ASCII, so that a line that is cut short anywhere is still valid text.
  return line.dump(-1, ' ', /*ensure_ascii=*/true) + "\n";
}

Mask parse_mask(const JsonValue& value) {
  const std::string& digits = value.string();
  Bytes bytes(digits.size() / 2);
  for (std::size_t i = 0; i < digits.size(); i += 2) {
    const char* const pair = digits.data() + i;
    if (i + 1 == digits.size() || std::from_chars(pair, pair + 2, bytes[i / 2], 16).ptr != pair + 2)
      refuse("a mask is not written as pairs of hexadecimal digits");
  }
  return decode_mask(bytes);
}

LoggedMiss parse_line(std::string_view text) {
  const JsonValue line = JsonValue::parse(text);
  std::vector<Mask> masks;
  for (const JsonValue& mask : line.at("masks").items()) masks.push_back(parse_mask(mask));
  if (Key::hash_of(masks) != line.at("mask_hash").string())
    refuse("its masks do not match its 'mask_hash'");
  line.at("parameters").members();
  // Only now that the nesting is known to be within the limit.
  const std::string parameters =
      nlohmann::json::parse(text, nullptr, true, true)["parameters"].dump();
  const Problem problem{make_operation(line.at("op").string(), parameters, masks),
                        buckets(std::array{line.at("batch").integer(1, kMaxTuningBatch)}).front()};
  const Target target{line.at("arch").string(), line.at("device").string(),
                      static_cast<int>(line.at("processors").integer(0, 1 << 20))};
  return {line.at("name").string(), problem, Key::of(problem, target)};
}

bool lock_briefly(const Descriptor& file) {
  constexpr int kMilliseconds = 50;
  for (int waited = 0; ::flock(file.number(), LOCK_EX | LOCK_NB) != 0; ++waited) {
    if (errno != EWOULDBLOCK) return true;  // the file system has no locks
    if (waited == kMilliseconds) return false;
    std::this_thread::sleep_for(std::chrono::milliseconds(1));
  }
  return true;
}

std::string read_at(const Descriptor& file, i64 offset, std::size_t bytes) {
  std::string text(bytes, '\0');
  text.resize(std::max<ssize_t>(0, ::pread(file.number(), text.data(), bytes, offset)));
  return text;
}

// Returns what went wrong, or "".
std::string append_line(const std::filesystem::path& path, std::string line) {
  constexpr const char* kForeign = "it holds something else";
  std::error_code ignored;
  if (is_other(status(path, ignored))) return "it is not a regular file";
  const Descriptor file(::open(path.c_str(), O_RDWR | O_CREAT | O_APPEND | O_CLOEXEC, 0666));
  if (file.number() < 0) return system_error_text();
  if (!lock_briefly(file)) return "it is locked";
  const i64 size = ::lseek(file.number(), 0, SEEK_END);
  if (size > 0 && read_at(file, 0, kLineStart.size()) != kLineStart) return kForeign;
  if (size > 0 && read_at(file, size - 1, 1) != "\n") line.insert(line.begin(), '\n');
  for (std::string_view left = line; !left.empty();) {
    const ssize_t written = ::write(file.number(), left.data(), left.size());
    if (written < 0 && errno == EINTR) continue;
    if (written <= 0) {
      const std::string cause = system_error_text();
      return ::ftruncate(file.number(), size) == 0 ? cause : cause + ", and a line is cut short";
    }
    left.remove_prefix(written);
  }
  return "";
}

}  // namespace

MissFile::MissFile(const std::filesystem::path& given) : path_(given) {
  const char* const named = std::getenv("MASKFORGE_MISS_FILE");
  if (path_.empty() && named != nullptr) path_ = named;
  if (!path_.empty()) path_ = std::filesystem::absolute(path_);
}

void MissFile::append(const Problem& problem, const Target& target, const std::string& name) {
  if (path_.empty()) return;
  const Key key = Key::of(problem, target);
  const std::scoped_lock lock(mutex_);
  if (written_.contains({key, name})) return;
  const std::string cause = append_line(path_, format_line(key, *problem.operation, name));
  if (!cause.empty()) fail("cannot add a miss to {}: {}", printable(path_.string()), cause);
  written_.insert({key, name});
}

LoggedMisses parse_misses(Lines lines) {
  LoggedMisses found;
  while (const std::optional<std::string_view> line = lines.next()) {
    try {
      found.misses.push_back(lines.naming_line([&] { return parse_line(*line); }));
    } catch (const InputError&) {
      if (!starts_as_line(*line) || line->ends_with(kLineEnd)) throw;
      found.cut_lines.push_back(lines.number());
    }
  }
  if (found.misses.empty() && !found.cut_lines.empty())
    refuse("line {} is cut short, and no line is whole", found.cut_lines.front());
  return found;
}

}  // namespace maskforge
