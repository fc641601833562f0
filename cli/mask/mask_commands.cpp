#include <sys/ioctl.h>
#include <unistd.h>

#include "cli/mask/mask_summary.h"
#include "cli/mask/picture.h"
#include "io/matrix_file.h"
#include "problem/mask/pruning.h"

namespace maskforge::cli {
namespace {

struct SourceFlags : Command {
  const std::string& file =
      required("file", "FILE", "A mask or weight file, FILE:TENSOR or MANIFEST:LAYER");
  MaskFlags mask{*this};

  // These commands are asked about a block, so --block beats the one in a manifest.
  LoadedLayer load(Content content = Content::pattern) const {
    return load_matrix(file, mask.parse(), content);
  }
};

struct InfoFlags : SourceFlags {
  const bool& json = json_flag();
};

void info(const InfoFlags& flags) { print_mask_with_fill(flags.load(), flags.json); }

struct ShowFlags : SourceFlags {
  const Text& output =
      option("-o,--output", "FILE", "A .png or .svg file; by default the terminal");
  const Text& size =
      option("--size", "N", "The most pixels on a side (1024), or characters on a line");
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
  const Layer layer = flags.load();
  if (!flags.output) {
    fmt::print("{}", draw_text(layer.masks.front(), size));
  } else if (format == ".png") {
    write_file(*flags.output, draw_png(layer.masks.front(), size));
  } else {
    write_file(*flags.output, bytes_of(draw_svg(layer.masks.front(), size, layer.name)));
  }
}

// What convert and prune have in common.
struct RewriteFlags : Command {
  SourceFlags source{*this};
  const std::string& output = matrix_output_flag(*this);
  const bool& to_grid = flag("--to-grid", "Write the mask with one entry for each block");
  const bool& json = json_flag();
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
  const bool& pattern =
      flag("--pattern", "Write the mask, with 1 all over its blocks, and not the values");
};

void convert(const ConvertFlags& flags) {
  check_matrix_output(flags.output);
  const bool values = !flags.pattern && !flags.to_grid;
  LoadedLayer layer = flags.source.load(values ? Content::values : Content::pattern);
  const Mask& mask = layer.masks.front();
  if (!values) {
    write_mask(flags.output, mask, flags.to_grid);
  } else {
    write_values(flags.output, std::move(layer.matrices.front()), mask, layer.settings.load.grid);
  }
  print_mask(mask, flags.json);
}

struct PruneFlags : RewriteFlags {
  const std::string& density = required("--density", "D", "The share of blocks to keep");
  const bool& values = flag("--values", "Write the pruned weights, and not the mask");
};

void prune(const PruneFlags& flags) {
  if (!flags.source.mask.block) refuse("--block is required; see 'maskforge mask prune --help'");
  if (flags.values && flags.to_grid)
    refuse("a grid cannot hold the values; leave out --to-grid or --values");
  const double density = parse_real("--density", flags.density, 0, 1);
  check_matrix_output(flags.output);
  const LoadedLayer layer = flags.source.load(Content::values);
  const bool grid = layer.settings.load.grid;
  const Mask pruned = naming(flags.source.file, [&] {
    return pruned_mask(layer.matrices.front(), layer.masks.front(), grid, density);
  });
  if (flags.values) {
    write_values(flags.output, entries_within(layer.matrices.front(), pruned, grid), pruned, grid);
  } else {
    write_mask(flags.output, pruned, flags.to_grid);
  }
  print_mask(pruned, flags.json);
}

}  // namespace

void add_mask_commands(const Command& root) {
  const Command group = root.group("mask", "Inspect, convert and generate masks");
  group.add("info", "Print a mask's shape, blocks, density and hash", info);
  group.add("show", "Draw a mask in the terminal, or to PNG or SVG", show);
  group.add("convert", "Write a mask or weights in another format", convert);
  add_mask_make_command(group);
  group.add("prune", "Keep the largest blocks of dense weights", prune);
}

}  // namespace maskforge::cli
