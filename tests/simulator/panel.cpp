// Runs the panel kernel's tables step by step, a cluster at a time.

#include <bit>
#include <set>

#include "simulator/kernel_text.h"
#include "templates/panel_config.cuh"

namespace maskforge::test {
namespace {

using kernels::Copy, kernels::CopyMode, kernels::PanelConfig, kernels::Sharing;
using kernels::kMaxStepBytes, kernels::kMaxStepCopies, kernels::kNoColumn, kernels::kRingAlignment;
using kernels::kStepHeadWords, kernels::kWindowWords, kernels::StepInfo, kernels::StepKind;
using Box = std::vector<double>;

PanelConfig config_of(const KernelText& kernel) {
  return {.tile_rows = kernel.field("tile_rows"),
          .tile_cols = kernel.field("tile_cols"),
          .tiles_across = kernel.field("tiles_across"),
          .panel_cols = kernel.field("panel_cols"),
          .group = kernel.field("group"),
          .tokens = kernel.field("tokens"),
          .sharing = kernel.field_is("sharing", "Sharing::x")   ? Sharing::x
                     : kernel.field_is("sharing", "Sharing::w") ? Sharing::w
                                                                : Sharing::none};
}

struct Step {
  u64 bits;
  StepInfo info;
  std::vector<Copy> copies;
};

struct Cta {
  i64 token = 0;
  std::size_t position = 0;
  Step step{};
  std::vector<Box> sums;
  int outputs = 0;  // since the sums were cleared
};

class Interpreter {
 public:
  explicit Interpreter(const KernelText& kernel) : kernel_(kernel), c_(config_of(kernel)) {}

  void run() {
    const std::vector<u32>& visits = kernel_.table("visits");
    const i64 per_cta = kernel_.number("visits_per_cta");
    expect(kernel_.grid(0) % c_.cluster() == 0, "whole clusters");
    expect(std::ssize(visits) == 2 * per_cta * kernel_.grid(0), "a list of visits for each CTA");
    for (i64 round = 0; round < batch_; round += kernel_.number("round_tokens")) {
      for (i64 first = 0; first < kernel_.grid(0); first += c_.cluster()) {
        for (i64 i = 0; i < per_cta; ++i) {
          const u32 token = visits[2 * (first * per_cta + i)];
          std::vector<Cta> cluster;
          for (int rank = 0; rank < c_.cluster(); ++rank) {
            const u32* const visit = &visits[2 * ((first + rank) * per_cta + i)];
            expect(visit[0] == token, "a cluster skips visits together");
            cluster.push_back(
                {round + token + (c_.sharing == Sharing::w ? rank * c_.tokens : 0), visit[1]});
            clear(cluster.back());
          }
          if (round + token < batch_) run_program(cluster);
        }
      }
    }
  }

 private:
  void clear(Cta& cta) const {
    cta.sums.assign(c_.group, Box(std::size_t{1} * c_.tokens * c_.tile_rows));
    cta.outputs = 0;
  }

  void read_step(Cta& cta) const {
    const std::vector<u32>& words = kernel_.table("programs");
    expect(cta.position + kWindowWords <= words.size(), "the read-ahead stays in the table");
    cta.step = {
        words[cta.position] | u64{words[cta.position + 1]} << 32, {words[cta.position + 2]}, {}};
    const u32 copies = cta.step.info.panels() + cta.step.info.tiles();
    expect(copies <= kMaxStepCopies && cta.step.info.span() <= kMaxStepBytes + kRingAlignment,
           "a step's size");
    cta.position += kStepHeadWords;
    for (u32 i = 0; i < copies; ++i) cta.step.copies.push_back({words.at(cta.position++)});
  }

  void run_program(std::vector<Cta>& cluster) {
    do {
      for (Cta& cta : cluster) read_step(cta);
      constexpr u32 kCounts = 0xffff00;
      expect(
          (cluster.front().step.info.word | kCounts) == (cluster.back().step.info.word | kCounts),
          "a cluster's steps have equal kinds, flags and spans");
      for (std::size_t rank = 0; rank < cluster.size(); ++rank) {
        if (cluster[rank].step.info.kind() == StepKind::multiply) {
          multiply(cluster[rank], cluster[cluster.size() - 1 - rank]);
        } else {
          output(cluster[rank]);
        }
      }
    } while (!cluster.front().step.info.ends_program());
    expect(cluster.front().step.info.clears_sums(), "a program leaves the sums cleared");
  }

  // What a copy brings to its place in the ring.
  Box fetch(const Cta& cta, const Cta& partner, u32 index) const {
    const Copy copy = cta.step.copies[index];
    const bool is_panel = index < cta.step.info.panels();
    if (copy.mode() != CopyMode::own) {
      const Step& other = partner.step;
      expect(&cta != &partner && other.copies.at(index).mode() != CopyMode::own &&
                 other.copies[index].mode() != copy.mode() &&
                 (is_panel ? index < other.info.panels()
                           : other.info.panels() == cta.step.info.panels()),
             "one CTA issues a shared copy, and it has one place in both");
      if (copy.mode() == CopyMode::by_partner) return fetch(partner, cta, index);
    }
    const std::string map = is_panel ? "x" : "w";
    const i64 row = is_panel ? cta.token : i64{copy.index() / c_.tiles_across} * c_.tile_rows;
    const i64 col =
        is_panel ? copy.index() * c_.panel_cols : copy.index() % c_.tiles_across * c_.tile_cols;
    const Shape shape = kernel_.box(map);
    expect(shape.rows * shape.cols * 2 == (is_panel ? c_.panel_bytes() : c_.tile_bytes()),
           "the expected bytes");
    Box box(shape.rows * shape.cols);
    for (i64 i = 0; i < std::ssize(box); ++i)
      box[i] = kernel_.load(map, row + i / shape.cols, col + i % shape.cols);
    return box;
  }

  void multiply(Cta& cta, const Cta& partner) const {
    const StepInfo info = cta.step.info;
    expect(cta.outputs == 0, "no product between a group's outputs");
    expect(std::popcount(cta.step.bits) == static_cast<int>(info.tiles()), "a bit for each tile");
    expect(info.panels() * c_.panel_bytes() + info.tiles() * c_.tile_bytes() <= info.span(),
           "copies fit the span");
    const i64 tokens = std::min<i64>(c_.tokens, batch_ - cta.token);
    u32 next = info.panels();
    for (u32 panel = 0; panel < info.panels(); ++panel) {
      const Box x = fetch(cta, partner, panel);
      for (int bit = 0; bit < c_.bits_per_panel(); ++bit) {
        if ((cta.step.bits >> (panel * c_.bits_per_panel() + bit) & 1) == 0) continue;
        const Box w = fetch(cta, partner, next++);
        for (i64 i = 0; i < tokens * c_.tile_rows; ++i) {
          const double* const from_x =
              &x[i / c_.tile_rows * c_.panel_cols + i64{bit / c_.group} * c_.tile_cols];
          const double* const from_w = &w[i % c_.tile_rows * c_.tile_cols];
          for (int k = 0; k < c_.tile_cols; ++k)
            cta.sums[bit % c_.group][i] += from_x[k] * from_w[k];
        }
      }
    }
  }

  void output(Cta& cta) {
    const auto column = static_cast<u32>(cta.step.bits);
    expect(static_cast<u32>(c_.output_bytes()) <= cta.step.info.span(), "an output fits its span");
    expect(column == kNoColumn || written_.emplace(cta.token, column).second,
           "one write of each output");
    const Box& sums = cta.sums.at(cta.outputs++);
    const i64 tokens = column == kNoColumn ? 0 : std::min<i64>(c_.tokens, batch_ - cta.token);
    for (i64 i = 0; i < tokens * c_.tile_rows; ++i) {
      const i64 token = cta.token + i / c_.tile_rows;
      const i64 row = column + i % c_.tile_rows;
      kernel_.store("y", token, row,
                    kernel_.finish(
                        sums[i], [&] { return kernel_.load("bias", 0, row); },
                        [&] { return kernel_.load("residual", token, row); }));
    }
    if (cta.step.info.clears_sums()) clear(cta);
  }

  const KernelText& kernel_;
  const PanelConfig c_;
  const i64 batch_ = kernel_.number("batch");
  std::set<std::pair<i64, u32>> written_;
};

}  // namespace

void interpret_panel(const KernelText& kernel) { Interpreter(kernel).run(); }

}  // namespace maskforge::test
