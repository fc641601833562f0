// Runs the panel kernel's tables step by step, a cluster at a time.

#include <bit>
#include <set>

#include "base/dtype.h"
#include "simulator/fused.h"
#include "simulator/window.h"
#include "templates/linear/panel_config.cuh"

namespace maskforge::test {
namespace {

using kernels::Copy, kernels::CopyMode, kernels::PanelConfig, kernels::Sharing;
using kernels::StepInfo, kernels::StepKind, kernels::ScheduleEntry;
using Box = std::vector<double>;

PanelConfig config_of(const SimulatedKernel& kernel) {
  PanelConfig c{};
  READ_FIELDS(kernel, c.epilogue.bias, c.epilogue.gated, c.tile_rows, c.tile_cols, c.tiles_across,
              c.panel_cols, c.group, c.tokens, c.sharing, c.w_transposed, c.fp8, c.fp8_output,
              c.rope.heads, c.rope.head_size, c.epilogue.norm, c.next_norm);
  return c;
}

struct Step {
  u64 bits;
  StepInfo info;
  std::vector<Copy> copies;  // or the columns of an output
};

struct Cta {
  i64 token = 0;
  Step step{};
  std::vector<Box> acc;
  int outputs = 0;  // steps since the accumulators were cleared
};

class Interpreter {
 public:
  explicit Interpreter(const SimulatedKernel& kernel) : kernel_(kernel), c_(config_of(kernel)) {}

  void run() {
    expect(kernel_.grid(0) % c_.cluster() == 0, "whole clusters");
    for (i64 first = 0; first < kernel_.grid(0); first += c_.cluster()) run_cluster(first);
  }

 private:
  void clear(Cta& cta) const {
    cta.acc.assign(c_.slots(), Box(std::size_t{1} * c_.tokens * c_.tile_rows));
    cta.outputs = 0;
  }

  ScheduleEntry entry_at(i64 cta, i64 position) const {
    const i64 at = 2 * (cta * kernel_.number("entries_per_cta") + position);
    return {kernel_.table("entries").at(at), kernel_.table("entries").at(at + 1)};
  }

  // Returns the bytes that the step takes in the ring.
  i64 read_step(Cta& cta, u32 start) const {
    const std::vector<u32>& words = kernel_.table("steps");
    expect(start + kernels::kWarpSize <= words.size(), "a warp's read stays in the table");
    const StepInfo info{words[start + 2]};
    const bool product = info.kind() == StepKind::multiply;
    const int length = product ? info.panels() + info.tiles() : info.stores();
    expect(length <= kernels::kMaxStepList, "a step fits a warp");
    cta.step = {words[start] | u64{words[start + 1]} << 32, info, {}};
    for (int i = 0; i < length; ++i)
      cta.step.copies.push_back({words[start + kernels::kStepHeadWords + i]});
    return product ? info.panels() * c_.panel_bytes() + info.tiles() * c_.tile_bytes()
                   : info.rows() * (c_.output_bytes() + c_.addends_pitch());
  }

  void check_head(i64 cta, i64 entry, i64 step) const {
    const i64 first = (cta * kernels::kProducerWarps + entry) * kernels::kWarpSize;
    for (int i = 0; i < kernels::kWarpSize; ++i) {
      expect(kernel_.table("heads").at(first + i) == kernel_.table("steps").at(step + i),
             "heads repeat the first steps");
    }
  }

  void run_cluster(i64 first) {
    const i64 count = kernel_.table("entry_counts").at(first);
    expect(entry_at(first, count).token_tile() == ScheduleEntry::kNoTokenTile,
           "a list ends with ScheduleEntry::end()");
    std::vector<Cta> cluster(c_.cluster());
    for (Cta& cta : cluster) clear(cta);
    std::vector<std::pair<i64, i64>> used;  // the ring's bytes, by step
    bool busy = false;
    for (i64 n = 0;; ++n) {
      const ScheduleEntry entry = entry_at(first, n % count);
      const i64 token = n / count * kernel_.number("round_tokens") +
                        i64{entry.token_tile()} * c_.cluster_tokens();
      if (token >= batch_ || entry.token_tile() == ScheduleEntry::kNoTokenTile) break;
      i64 bytes = 0;
      for (int rank = 0; rank < c_.cluster(); ++rank) {
        const ScheduleEntry own = entry_at(first + rank, n % count);
        expect(own.word == entry.word, "the CTAs of a cluster move in step");
        if (n < kernels::kProducerWarps) check_head(first + rank, n, own.step);
        cluster[rank].token = token + (c_.sharing == Sharing::w ? rank * c_.tokens : 0);
        bytes = std::max(bytes, read_step(cluster[rank], own.step));
      }
      check_ring(used, entry, bytes);
      for (int rank = 0; rank < c_.cluster(); ++rank) {
        if (cluster[rank].step.info.kind() == StepKind::multiply) {
          multiply(cluster[rank], cluster[c_.cluster() - 1 - rank]);
        } else {
          output(cluster[rank]);
        }
      }
      const StepKind kind = cluster.front().step.info.kind();
      if (kind != StepKind::zeros) busy = kind != StepKind::last_output;
    }
    expect(!busy, "a CTA stops between jobs");
  }

  static void check_ring(std::vector<std::pair<i64, i64>>& used, ScheduleEntry entry, i64 bytes) {
    const i64 begin = entry.offset();
    expect(begin + bytes <= kernels::kRingBytes, "a step lies in the ring");
    for (i64 back = 1; back < kernels::kMaxWaitDistance && back <= std::ssize(used); ++back) {
      if ((entry.wait_mask() >> (back - 1) & 1) != 0) continue;
      const auto [other_begin, other_end] = used[used.size() - back];
      expect(other_end <= begin || begin + bytes <= other_begin, "no step overwrites one in use");
    }
    used.emplace_back(begin, begin + bytes);
  }

  // What a copy brings to its place in the ring.
  Box fetch(const Cta& cta, const Cta& partner, int index) const {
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
    if (!is_panel) return tile(copy.index());
    expect(kernel_.box("x_boxes") == Shape{c_.tokens, c_.panel_cols}, "a box is a panel");
    if (window_.exists()) {
      return window_.load_box("x_boxes", cta.token, std::min<i64>(c_.tokens, batch_ - cta.token),
                              i64{copy.index()} * c_.panel_cols);
    }
    Box box(std::size_t{1} * c_.tokens * c_.panel_cols);
    for (i64 i = 0; i < std::ssize(box); ++i) {
      box[i] = kernel_.load("x_boxes", cta.token + i / c_.panel_cols,
                            i64{copy.index()} * c_.panel_cols + i % c_.panel_cols);
      if (c_.fp8) {
        box[i] *= kernel_.load("x_scales", copy.index() * c_.panel_cols / kernels::kFp8Group,
                               cta.token + i / c_.panel_cols);
      }
    }
    return box;
  }

  Box tile(i64 index) const {
    const kernels::TileShape shape = c_.tile();
    expect(kernel_.box("w") == Shape{shape.value_rows(), shape.box_cols()}, "boxes make a tile");
    const double scale = c_.fp8 ? static_cast<const float*>(kernel_.pointer(
                                      "values"))[kernel_.number("scales_offset") / 4 +
                                                 index / kernel_.field("tiles_per_block")]
                                : 1;
    Box box(std::size_t{1} * shape.rows * shape.cols);
    for (i64 i = 0; i < std::ssize(box); ++i) {
      const Shape at = shape.transposed ? Shape{i % shape.cols, i / shape.cols}
                                        : Shape{i / shape.cols, i % shape.cols};
      box[i] = kernel_.load("w", index / c_.tiles_across * shape.value_rows() + at.rows,
                            index % c_.tiles_across * shape.value_cols() + at.cols) *
               scale;
    }
    return box;
  }

  void multiply(Cta& cta, const Cta& partner) const {
    const StepInfo info = cta.step.info;
    expect(cta.outputs == 0, "no product between a group's outputs");
    expect(std::popcount(cta.step.bits) == info.tiles(), "a bit for each tile");
    const i64 tokens = std::min<i64>(c_.tokens, batch_ - cta.token);
    int next = info.panels();
    for (int panel = 0; panel < info.panels(); ++panel) {
      const Box x = fetch(cta, partner, panel);
      for (int bit = 0; bit < c_.bits_per_panel(); ++bit) {
        if ((cta.step.bits >> (panel * c_.bits_per_panel() + bit) & 1) == 0) continue;
        const Box w = fetch(cta, partner, next++);
        for (i64 i = 0; i < tokens * c_.tile_rows; ++i) {
          const double* const from_x =
              &x[i / c_.tile_rows * c_.panel_cols + i64{bit / c_.slots()} * c_.tile_cols];
          const double* const from_w = &w[i % c_.tile_rows * c_.tile_cols];
          for (int k = 0; k < c_.tile_cols; ++k)
            cta.acc[bit % c_.slots()][i] += from_x[k] * from_w[k];
        }
      }
    }
  }

  // One token's outputs of a row of the group, or of none.
  Box finished(const Cta& cta, int row, i64 token, i64 column) const {
    Box y(c_.outputs());
    for (int i = 0; i < c_.outputs(); ++i) {
      const auto sum = [&](int layer) {
        return row < 0
                   ? 0
                   : cta.acc.at(layer * c_.group + row)[token * c_.tile_rows + i % c_.tile_rows];
      };
      y[i] = kernel_.visit_output(
          cta.token + token, [&](int side) { return sum(side + i / c_.tile_rows); },
          [&](int side) { return kernel_.load("bias", side, column + i); },
          [&] { return kernel_.load("residual", cta.token + token, column + i); });
    }
    return y;
  }

  void store_outputs(Box y, i64 token, i64 column) const {
    if (c_.rope.exists()) rotate_head(kernel_, token, column / c_.outputs(), y);
    double scale = 1;
    if (c_.fp8_output) {
      const double largest = std::max(std::ranges::max(y), -std::ranges::min(y));
      if (largest > 0) scale = largest / kLargestE4m3;
      static_cast<float*>(kernel_.pointer(
          "y_scales"))[column / kernels::kFp8Group * kernel_.number("y_scales_stride") + token] =
          static_cast<float>(scale);
    }
    for (int i = 0; i < c_.outputs(); ++i) kernel_.store("y", token, column + i, y[i] / scale);
    for (int i = 0; c_.next_norm != Norm::none && i < c_.outputs(); ++i)
      kernel_.leave_for_next_norm(token, column + i, y[i]);
  }

  void output(Cta& cta) {
    const StepInfo info = cta.step.info;
    const bool zeros = info.kind() == StepKind::zeros;
    expect(info.rows() <= c_.output_rows(), "an output's rows");
    expect(!zeros || cta.outputs == 0, "no zeros between a group's outputs");
    const i64 tokens = std::min<i64>(c_.tokens, batch_ - cta.token);
    for (int store = 0; store < info.stores(); ++store) {
      const int source = std::min(store, info.rows() - 1);
      const u32 column = cta.step.copies[store].word;
      expect(written_.emplace(cta.token, column).second, "one write of each output");
      const int row = zeros ? -1 : cta.outputs * c_.output_rows() + source;
      for (i64 token = 0; token < tokens; ++token)
        store_outputs(finished(cta, row, token, cta.step.copies[source].word), cta.token + token,
                      column);
    }
    if (!zeros) ++cta.outputs;
    if (info.kind() == StepKind::last_output) clear(cta);
  }

  const SimulatedKernel& kernel_;
  const PanelConfig c_;
  const SimulatedWindow window_{kernel_, "window"};
  const i64 batch_ = kernel_.number("batch");
  std::set<std::pair<i64, u32>> written_;
};

}  // namespace

void interpret_panel(const SimulatedKernel& kernel) { Interpreter(kernel).run(); }

}  // namespace maskforge::test
