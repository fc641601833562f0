#include "cli/flags.h"
#include "cli/layers.h"
#include "cli/output.h"
#include "problem/matrix_file.h"

namespace maskforge::cli {
namespace {

Json describe(const Mask& mask) {
  i64 empty_rows = 0;
  i64 longest_row = 0;
  for (i64 row = 0; row < mask.grid().rows; ++row) {
    empty_rows += mask.columns(row).empty() ? 1 : 0;
    longest_row = std::max(longest_row, std::ssize(mask.columns(row)));
  }
  return {{"rows", mask.shape().rows},        {"cols", mask.shape().cols},
          {"block", to_json(mask.block())},   {"blocks", mask.blocks()},
          {"density", mask.density()},        {"empty_block_rows", empty_rows},
          {"longest_block_row", longest_row}, {"hash", mask.hash()}};
}

struct InfoFlags {
  std::string file;
  MaskFlags mask;
  bool json = false;
};

void info(const InfoFlags& flags) {
  print_result(describe(load_layer(flags.file, flags.mask.parse()).mask), flags.json);
}

struct MakeFlags {
  std::string pattern;
  std::string shape;
  std::string block;
  Text density;
  Text seed;
  std::string output;
  bool grid = false;
  bool json = false;
};

void make(const MakeFlags& flags) {
  if (flags.pattern != "uniform") refuse("unknown pattern {}; use uniform", excerpt(flags.pattern));
  const Mask mask = Mask::uniform(
      parse_shape("--shape", flags.shape), parse_shape("--block", flags.block),
      parse_real("--density", flags.density.value_or("0.25"), 0, 1),
      parse_integer("--seed", flags.seed.value_or("0"), 0, std::numeric_limits<i64>::max()));
  write_mask(flags.output, mask, flags.grid);
  print_result(describe(mask), flags.json);
}

void add_info(const Command& command) {
  auto& flags = command.on_run<InfoFlags>(info);
  command.required("file", "FILE", flags.file, "A mask or weight file");
  flags.mask.add_to(command);
  add_json_flag(command, flags.json);
}

void add_make(const Command& command) {
  auto& flags = command.on_run<MakeFlags>(make);
  command.required("pattern", "NAME", flags.pattern, "uniform");
  command.required("--shape", "NxK", flags.shape, "Outputs x inputs, in elements");
  command.required("--block", "R[xC]", flags.block, "The block's shape");
  command.option("--density", "D", flags.density, "The share of blocks to store; 0.25 by default");
  command.option("--seed", "S", flags.seed, "0 by default");
  command.required("-o,--output", "FILE", flags.output, "A .npy, .txt, .csv or .tsv file to write");
  command.flag("--grid", flags.grid, "Write one entry for each block");
  add_json_flag(command, flags.json);
}

}  // namespace

void add_mask_commands(const Command& root) {
  const Command group = root.group("mask", "Inspect and generate masks");
  add_info(group.command("info", "Print a mask's shape, blocks, density and hash"));
  add_make(group.command("make", "Generate a mask"));
}

}  // namespace maskforge::cli
