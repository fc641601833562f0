// The flags that several commands share, and the parsing of values. `flag` names one in errors.
#pragma once

#include <filesystem>

#include "base/fields.h"
#include "base/files.h"
#include "cli/command.h"
#include "io/manifest/manifest.h"

namespace maskforge::cli {

// RxC, or R for a square.
Shape parse_shape(std::string_view flag, std::string_view text);
// The items between commas, empty ones too.
std::vector<std::string_view> split_list(std::string_view text);
// A list with commas, as buckets.
std::vector<i64> parse_batches(std::string_view text);
// The same for a command that takes only one bucket.
i64 parse_batch(std::string_view command, std::string_view text);

struct MaskFlags : Command {
  const Text& block =
      option("--block", "R[xC]", "The block's shape; by default a BSR file's own, else detected");
  const bool& grid = flag("--grid", "Each entry of the file stands for a whole block");
  const bool& transpose = flag("--transpose", "The file is inputs x outputs");

  LoadOptions parse() const;
};

// The type, and the settings that manifests have too.
class OperationFlags {
 public:
  // The flags of these kinds of layer, but for those with the `omitted` keys.
  OperationFlags(const Command& command, const Words& omitted, unsigned layer_kinds);

  bool given() const;
  // Takes --op away, for a command in which it may also be a filter.
  Text take_op();
  LayerSettings parse() const;

 private:
  const Text& dtype_;
  std::map<const Setting*, const bool*> toggles_;
  std::map<const Setting*, const Text*> values_;
};

// Refuses a flag that is set, but does not apply to the operation.
void check_flags_apply(const LayerSettings& settings);

// With the type, which for a bare pattern is the one that suits the target.
LayerSettings settings_on(const Target& target, LayerSettings settings);

struct DatabaseFlag : Command {
  const Text& path =
      option("--db", "FILE",
             "The database; by default $MASKFORGE_DB, else maskforge/kernels.db in the XDG cache");

  std::filesystem::path parse() const;
  // Refuses a name that no file has. The default database need not exist yet.
  void require_file() const;
};

struct DeviceFlag : Command {
  const Text& spec =
      option("--device", "DEVICE", "cpu, cuda or cuda:N; by default the first GPU, else the CPU");

  std::shared_ptr<Device> open() const { return environment().open_device(spec.value_or("")); }
};

const std::string& matrix_output_flag(const Command& command);

// Refuses an output that cannot be written, or that would replace one of the command's inputs or
// its database. Only an output that `is_database` may replace another database.
void check_output(const std::filesystem::path& output, const Words& inputs,
                  const std::filesystem::path& database = {}, bool is_database = false);

}  // namespace maskforge::cli
