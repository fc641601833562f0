// Runs the table of the band kernel, and checks what its ring and its cluster rely on.

#include <bit>
#include <cstring>

#include "simulator/factors.h"
#include "templates/linear/band/config.cuh"

namespace maskforge::test {
namespace {

using kernels::BandHead;
using kernels::BandStep;
using kernels::Sharing;

struct Cta {
  BandHead head;
  std::vector<BandStep> steps;
};

class Bands {
 public:
  explicit Bands(const SimulatedKernel& kernel) : kernel_(kernel), factors_(kernel) {
    READ_FIELDS(kernel, c_.block_rows, c_.block_cols, c_.epilogue.gated, c_.tile_rows, c_.tile_cols,
                c_.step_panels, c_.tokens, c_.token_parts, c_.row_parts, c_.rows, c_.splits,
                c_.sharers, c_.sharing, c_.piece_outputs);
    const Shape tile =
        c_.pairs_rows() ? Shape{c_.tile_rows / 2, 64} : Shape{c_.tile_rows, c_.tile_cols};
    expect(kernel.box("x_boxes") == Shape{c_.tokens, kernels::kBandPanelCols} &&
               kernel.box("w_boxes") == tile,
           "the boxes are panels and tiles");
    expect(kernel.grid(0) % c_.cluster() == 0 && c_.cluster() <= kernels::kMaxCluster,
           "the grid is whole clusters");
    expect(kernel.number("steps_per_cta") <= kernels::kMaxBandSteps &&
               c_.row_parts * c_.lines() <= kernels::kWarpSize &&
               c_.row_parts * c_.columns() * c_.lines() <= 64,
           "a CTA has room for its steps, lines and bits");
    expect(kernel.number("rows") % 8 == 0, "outputs are whole vectors");
  }

  void run() const {
    const i64 members = c_.sharing == Sharing::x ? c_.sharers : 1;
    for (i64 band = 0; band < kernel_.grid(0) / c_.cluster(); ++band) {
      for (i64 member = 0; member < members; ++member) {
        std::vector<Cta> splits;
        for (int split = 0; split < c_.splits; ++split) {
          splits.push_back(cta_at((band * members + member) * c_.splits + split));
          check_ring(splits.back());
          expect(std::ranges::equal(splits.back().steps,
                                    cta_at(band * members * c_.splits + split).steps, {},
                                    &BandStep::word, &BandStep::word),
                 "the sharers of X take the same steps");
          expect(std::ranges::equal(splits.back().head.first_output, splits[0].head.first_output),
                 "the splits have the same rows");
        }
        for (int row = 0; row < c_.rows * c_.row_parts; ++row) store_row(splits, row);
      }
    }
  }

 private:
  Cta cta_at(i64 index) const {
    const i64 steps = kernel_.number("steps_per_cta");
    const std::size_t words = (sizeof(BandHead) + steps * sizeof(BandStep)) / 4;
    expect((index + 1) * words <= kernel_.table("bands").size(), "each CTA has a table");
    const ByteView bytes = maskforge::bytes_of(kernel_.table("bands")).subspan(4 * index * words);
    Cta cta{.steps = std::vector<BandStep>(steps)};
    std::memcpy(&cta.head, bytes.data(), sizeof(BandHead));
    std::memcpy(cta.steps.data(), &bytes[sizeof(BandHead)], steps * sizeof(BandStep));
    const auto last = std::ranges::find_if(cta.steps, &BandStep::is_last);
    expect(last != cta.steps.end(), "the steps end");
    cta.steps.erase(last + 1, cta.steps.end());
    return cta;
  }

  Range bytes_of(const BandStep& step) const {
    return {step.offset(), step.offset() + i64{step.panels()} * c_.panel_bytes() +
                               i64{std::popcount(step.bits)} * c_.tile_bytes()};
  }

  void check_ring(const Cta& cta) const {
    i64 awaited = -1;
    for (i64 i = 0; i < std::ssize(cta.steps); ++i) {
      const BandStep& step = cta.steps[i];
      const Range own = bytes_of(step);
      const i64 gone = step.wait() == 0 ? -1 : i - step.wait();
      expect(own.end <= kernels::kRingBytes && std::cmp_less_equal(step.panels(), c_.step_panels),
             "a step fits");
      expect(gone >= awaited && i - gone <= kernels::kMaxBandWait, "no phase is mistaken");
      awaited = gone;
      for (const BandStep& earlier : std::span(cta.steps).subspan(gone + 1, i - gone - 1)) {
        expect(bytes_of(earlier).end <= own.begin || own.end <= bytes_of(earlier).begin,
               "a step waits for all that is in its way");
      }
    }
    const auto frees = std::ranges::find_if(cta.steps, &BandStep::frees_inboxes);
    expect(frees != cta.steps.end(), "a step frees the inboxes");
    for (const BandStep& step : std::span(frees + 1, cta.steps.end())) {
      expect(!step.frees_inboxes() && bytes_of(step).end <= c_.inboxes_offset(),
             "later steps keep out of the inboxes");
      expect(!step.is_awaited(), "no producer waits for a consumer that has met the cluster");
    }
    for (i64 i = 0; i < std::ssize(cta.steps); ++i)
      expect(cta.steps[i].is_awaited() == (i <= awaited), "just what is awaited is released");
  }

  // Of the row that lies so far down in the line's tiles.
  void add_line(const Cta& cta, int line, i64 row, Terms& terms) const {
    i64 tile = cta.head.first_tile[line];
    for (const BandStep& step : cta.steps) {
      for (int column = 0; column < c_.columns(); ++column) {
        const int bit =
            (line / c_.lines() * c_.columns() + column) * c_.lines() + line % c_.lines();
        if ((step.bits >> bit & 1) == 0) continue;
        const int panel = column / c_.panel_columns();
        expect(std::cmp_less(panel, step.panels()), "a tile's panel is loaded");
        const i64 col = i64{step.panel(panel)} * kernels::kBandPanelCols +
                        i64{column % c_.panel_columns()} * c_.tile_cols;
        factors_.add_run(col, tile * c_.tile_cols / c_.block_cols, row,
                         tile * c_.tile_cols % c_.block_cols, c_.tile_cols, terms);
        ++tile;
      }
    }
  }

  void store_row(std::span<const Cta> splits, int row) const {
    const i64 first = splits[0].head.first_output[row];
    expect(first == BandHead::kNoOutput || row % c_.rows == 0 ||
               splits[0].head.first_output[row - 1] != BandHead::kNoOutput,
           "a warpgroup's vacancies come last");
    const i64 tokens =
        std::min(kernel_.number("batch"), kernel_.grid(1) * kernel_.grid(2) * c_.cluster_tokens());
    for (i64 output = first; output < std::min(first + c_.tile_rows, kernel_.number("rows"));
         ++output) {
      std::array<Terms, 2> sides;
      for (const Cta& cta : splits) {
        for (int side = 0; side < kernel_.sides(); ++side)
          add_line(cta, row * kernel_.sides() + side, output % c_.block_rows, sides.at(side));
      }
      for (i64 token = 0; token < tokens; ++token) {
        kernel_.store_output(0, token, output,
                             {factors_.dot(token, sides[0]), factors_.dot(token, sides[1])});
      }
    }
  }

  const SimulatedKernel& kernel_;
  Factors factors_;
  kernels::BandConfig c_{};
};

}  // namespace

void interpret_band(const SimulatedKernel& kernel) { Bands(kernel).run(); }

}  // namespace maskforge::test
