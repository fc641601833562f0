// The flags that several commands share, and the parsing of values. `flag` names one in errors.
#pragma once

#include <filesystem>

#include "cli/command.h"
#include "io/manifest/manifest.h"

namespace maskforge::cli {

using Text = std::optional<std::string>;

i64 parse_integer(std::string_view flag, std::string_view text, i64 least, i64 most);
double parse_real(std::string_view flag, std::string_view text, double least, double most);
// RxC, or R for a square.
Shape parse_shape(std::string_view flag, std::string_view text);
// The items between commas, empty ones too.
std::vector<std::string_view> split_list(std::string_view text);
// A list with commas, as buckets.
std::vector<i64> parse_batches(std::string_view text);
// The same for a command that takes only one bucket.
i64 parse_batch(std::string_view command, std::string_view text);

struct MaskFlags {
  Text block;
  bool grid = false;
  bool transpose = false;

  void add_to(const Command& command);
  LoadOptions parse() const;
};

// The type, and the settings that manifests have too.
class OperationFlags {
 public:
  // Adds the flags of these kinds of layer, or of all, but for those with the `omitted` keys.
  void add_to(const Command& command, std::initializer_list<std::string_view> omitted = {},
              std::initializer_list<LayerKind> kinds = {});
  bool given() const;
  // Takes --op away, for a command in which it may also be a filter.
  Text take_op();
  LayerSettings parse() const;

 private:
  struct Flag {
    Text text;
    bool present = false;
  };

  Text dtype_;
  std::vector<Flag> flags_ = std::vector<Flag>(all_settings().size());
};

// Refuses a flag that is set, but does not apply to the operation.
void check_flags_apply(const LayerSettings& settings);

// With the type, which for a bare pattern is the one that suits the target.
LayerSettings settings_on(const Target& target, LayerSettings settings);

struct DatabaseFlag {
  Text path;

  void add_to(const Command& command);
  std::filesystem::path parse() const;
  // Refuses a name that no file has. The default database need not exist yet.
  void require_file() const;
};

void add_device_flag(const Command& command, Text& device);
void add_matrix_output_flag(const Command& command, std::string& output);
void add_json_flag(const Command& command, bool& json);

}  // namespace maskforge::cli
