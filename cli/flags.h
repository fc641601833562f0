// The flags that several commands share, and the parsing of values. `flag` names one in errors.
#pragma once

#include <filesystem>

#include "cli/command.h"
#include "problem/manifest.h"
#include "runtime/layout_choice.h"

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

struct OperationFlags {
  Text op;
  Text dtype;
  Text activation;
  Text sm_limit;
  Text threads;
  bool tf32 = false;
  bool live = false;
  bool f32_gradient = false;
  bool bias = false;
  bool residual = false;

  // A command that takes the bias and the residual as files adds those flags itself.
  void add_to(const Command& command, bool with_switches = true);
  void add_training_to(const Command& command);
  LinearParameters parse() const;
};

struct LayoutFlags {
  bool compact = false;
  Text layouts;

  void add_to(const Command& command);
  LayoutRules parse() const;
};

LayerSettings settings_from(const MaskFlags& mask, const OperationFlags& operation = {},
                            const LayoutFlags& layout = {}, const Text& batches = {});

// With the type, which for a bare pattern is the one that suits the target.
LinearParameters parameters_on(const Target& target, LayerSettings settings);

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
