#include <sys/ioctl.h>
#include <unistd.h>

#include "cli/flags.h"
#include "cli/mask/mask_summary.h"
#include "cli/mask/picture.h"
#include "io/matrix_file.h"
#include "problem/mask/pruning.h"

namespace maskforge::cli {
namespace {

constexpr const char* kFileHelp = "A mask or weight file, FILE:TENSOR or MANIFEST:LAYER";

// These commands are asked about a block, so --block beats the one in a manifest.
LoadedLayer load(const std::string& file, const MaskFlags& flags,
                 Content content = Content::pattern) {
  return load_matrix(file, flags.parse(), content);
}

struct InfoFlags {
  std::string file;
  MaskFlags mask;
  bool json = false;
};

void info(const InfoFlags& flags) {
  print_mask_with_fill(load(flags.file, flags.mask), flags.json);
}

void add_info(const Command& command) {
  auto& flags = command.on_run<InfoFlags>(info);
  command.required("file", "FILE", flags.file, kFileHelp);
  flags.mask.add_to(command);
  add_json_flag(command, flags.json);
}

struct ShowFlags {
  std::string file;
  MaskFlags mask;
  Text output;
  Text size;
};

i64 terminal_width() {
  winsize window{};
  return ::ioctl(STDOUT_FILENO, TIOCGWINSZ, &window) == 0 && window.ws_col >= 8 ? window.ws_col
                                                                                : 80;
}

void show(const ShowFlags& flags) {
  i64 size = flags.output ? 1024 : terminal_width();
  if (flags.size) size = parse_integer("--size", *flags.size, 8, 8192);
  const std::string format = lower_case_extension(flags.output.value_or(""));
  if (flags.output && format != ".png" && format != ".svg") {
    refuse("{}: the name must end in .png or .svg", printable(*flags.output));
  }
  const Layer layer = load(flags.file, flags.mask);
  if (!flags.output) {
    fmt::print("{}", draw_text(layer.masks.front(), size));
  } else if (format == ".png") {
    write_file(*flags.output, draw_png(layer.masks.front(), size));
  } else {
    write_file(*flags.output, bytes_of(draw_svg(layer.masks.front(), size, layer.name)));
  }
}

void add_show(const Command& command) {
  auto& flags = command.on_run<ShowFlags>(show);
  command.required("file", "FILE", flags.file, kFileHelp);
  flags.mask.add_to(command);
  command.option("-o,--output", "FILE", flags.output,
                 "A .png or .svg file; by default the terminal");
  command.option("--size", "N", flags.size,
                 "The most pixels on a side (1024), or characters on a line");
}

// What convert and prune have in common.
struct RewriteFlags {
  std::string file;
  MaskFlags mask;
  std::string output;
  bool to_grid = false;
  bool json = false;

  void add_to(const Command& command) {
    command.required("file", "FILE", file, kFileHelp);
    mask.add_to(command);
    add_matrix_output_flag(command, output);
    command.flag("--to-grid", to_grid, "Write the mask with one entry for each block");
    add_json_flag(command, json);
  }
};

// `mask` is that of the matrix.
void write_values(const std::string& path, Matrix matrix, const Mask& mask, bool grid) {
  if (grid) {
    check_matrix_output(path, mask.shape(), stored_values(mask));
    const std::optional<DType> dtype = matrix.traits.dtype;
    matrix = matrix_of(weights_of(matrix, mask, true, dtype.value_or(DType::f64)));
    matrix.traits.dtype = dtype;
  }
  matrix.traits.block = mask.block();
  write_matrix(path, matrix);
  const i64 zeros = std::ranges::count(matrix.values, 0);
  if (zeros > 0 && !keeps_zeros(path)) {
    print_note(path, fmt::format("this format does not keep {} stored zeros apart from the "
                                 "others, so its mask may differ",
                                 zeros));
  }
}

struct ConvertFlags : RewriteFlags {
  bool pattern = false;
};

void convert(const ConvertFlags& flags) {
  check_matrix_output(flags.output);
  const bool values = !flags.pattern && !flags.to_grid;
  LoadedLayer layer = load(flags.file, flags.mask, values ? Content::values : Content::pattern);
  const Mask& mask = layer.masks.front();
  if (!values) {
    write_mask(flags.output, mask, flags.to_grid);
  } else {
    write_values(flags.output, std::move(layer.matrices.front()), mask, layer.settings.load.grid);
  }
  print_mask(mask, flags.json);
}

void add_convert(const Command& command) {
  auto& flags = command.on_run<ConvertFlags>(convert);
  flags.add_to(command);
  command.flag("--pattern", flags.pattern,
               "Write the mask, with 1 all over its blocks, and not the values");
}

struct PruneFlags : RewriteFlags {
  std::string density;
  bool values = false;
};

void prune(const PruneFlags& flags) {
  if (!flags.mask.block) refuse("--block is required; see 'maskforge mask prune --help'");
  if (flags.values && flags.to_grid)
    refuse("a grid cannot hold the values; leave out --to-grid or --values");
  const double density = parse_real("--density", flags.density, 0, 1);
  check_matrix_output(flags.output);
  const LoadedLayer layer = load(flags.file, flags.mask, Content::values);
  const bool grid = layer.settings.load.grid;
  const Mask pruned = naming(flags.file, [&] {
    return pruned_mask(layer.matrices.front(), layer.masks.front(), grid, density);
  });
  if (flags.values) {
    write_values(flags.output, entries_within(layer.matrices.front(), pruned, grid), pruned, grid);
  } else {
    write_mask(flags.output, pruned, flags.to_grid);
  }
  print_mask(pruned, flags.json);
}

void add_prune(const Command& command) {
  auto& flags = command.on_run<PruneFlags>(prune);
  flags.add_to(command);
  command.required("--density", "D", flags.density, "The share of blocks to keep");
  command.flag("--values", flags.values, "Write the pruned weights, and not the mask");
}

}  // namespace

void add_mask_commands(const Command& root) {
  const Command group = root.group("mask", "Inspect, convert and generate masks");
  add_info(group.command("info", "Print a mask's shape, blocks, density and hash"));
  add_show(group.command("show", "Draw a mask in the terminal, or to PNG or SVG"));
  add_convert(group.command("convert", "Write a mask or weights in another format"));
  add_mask_make_command(group);
  add_prune(group.command("prune", "Keep the largest blocks of dense weights"));
}

}  // namespace maskforge::cli
