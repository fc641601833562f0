// What the passes of an attention kernel share: the scratch memory, the walk over tiles and runs,
// and the products of a run with a tile.
#pragma once

#include <array>

#include "generator/cpu/attention/attention_operands.h"
#include "generator/cpu/ir/elements.h"

namespace maskforge::cpu {

class AttentionTiles {
 public:
  AttentionTiles(const Attention& operation, const Target& target, const Config& config,
                 Binding binding);

 protected:
  using A = Attention;

  static constexpr i64 kLongestRun = 64;

  struct Tile {
    Routine& routine;
    const Sequence& sequence;
    Value first_head;
    Value block;  // its block row or column, except in decoding
    Value first;  // counts tokens, times the heads in a tile
    Value live;   // lanes within the sequence
    Value rows;   // lanes within the padding too
  };

  bool is(AttentionPass pass) const { return operation_.pass() == pass; }
  Type vector() const { return {elements_.accumulator(), lanes_}; }
  Value scale(Routine& routine) const;
  // The mod must have one.
  Value sink_of(Routine& routine, const Sequence& sequence, const Value& head) const;
  i64 size_like(A::Buffer tensor) const { return operation_.row_size(tensor); }

  // Areas of scratch memory are known by their offsets in accumulators.
  Pointer at(Routine& routine, const Value& offset) const;
  Pointer integers(Routine& routine, i64 area) const;
  void fill(Routine& routine, i64 area, i64 count, double value) const;
  static void put(const Pointer& to, const Value& integer);

  // Defines a routine that does the work for each tile of a task.
  void define_tiles(const std::string& name, bool of_keys,
                    const std::function<void(const Tile&)>& work);
  // Calls visit(lane, head, token). Spare lanes repeat the last live one.
  void for_each_lane(const Tile& tile,
                     const std::function<void(const Value&, const Value&, const Value&)>& visit);
  // Notes the positions of the tile's lanes, and calls visit() for each run that some
  // lane sees, with its positions noted too.
  void for_each_run(const Tile& tile, bool of_keys, const Value& head, const Value& block,
                    const Sequence::Visit& visit);

  Value token(const Tile& tile, const Value& lane) const;
  Value head(const Tile& tile, const Value& lane) const;
  Pointer row(const Tile& tile, A::Buffer tensor, const Value& head, const Value& token) const;
  void load_tile(const Tile& tile, A::Buffer tensor, i64 to, const Value& factor);
  void load_run(const Tile& tile, A::Buffer tensor, i64 to, const Value& head, const Value& first,
                const Value& count);
  // Rows in the padding are zeros.
  void store_tile(const Tile& tile, A::Buffer tensor, i64 from,
                  const std::function<Value(const Value& lane)>& factor_of);

  // Which of a vector of the tile's lanes see a row of the run.
  Value sees(const Tile& tile, bool of_keys, const Value& lane, const Value& i) const;
  // In decoding, which lanes lie in the current block row.
  Value takes_part(Routine& routine, const Value& lane) const;

  // Applies the mod to the run's scores, and makes those that it hides minus infinity. In the
  // backward pass it also leaves its slopes in `factors_`. Keys need the head of the run's queries.
  void modify(const Tile& tile, const std::optional<Value>& run_head, const Value& count,
              const Value& is_partial);

  // Defines the routines "score" and "accumulate". Each takes the areas of the result, a run and a
  // tile, and the run's length.
  void define_products();
  // The name of one of those, for rows like that tensor's.
  std::string product(std::string_view name, A::Buffer like) const;
  // Adds the weighted rows of a run to the accumulators.
  void accumulate(const Tile& tile, bool of_keys, A::Buffer like, i64 acc, i64 run, i64 weights,
                  const Value& count);

  const Attention& operation_;
  const AttentionParameters& options_;
  const Config& config_;
  const CpuArchitecture& architecture_;
  const Elements elements_;
  Module module_;
  const int lanes_;
  const i64 width_;  // lanes of a tile
  const i64 pitch_;  // of a run's rows, which so fall in different sets of the cache
  const Shape block_;
  const i64 group_;  // heads for each key head
  const i64 tile_heads_;

  // {head size, width}
  const std::array<i64, 2> inputs_{area(pitch_ * width_), area(pitch_* width_)};
  const std::array<i64, 2> acc_{area(pitch_ * width_), area(pitch_* width_)};
  // {run, pitch}
  const std::array<i64, 2> runs_{area(kLongestRun * pitch_), area(kLongestRun* pitch_)};
  // {run, width}
  const i64 scores_ = area(kLongestRun * width_);
  const i64 slopes_ = area(kLongestRun * width_);
  // One for each lane, or for each row of a run.
  const i64 largest_ = area(width_);
  const i64 totals_ = area(width_);
  const i64 decay_ = area(width_);
  const i64 lags_ = area(width_);  // of a query's block row behind the current one
  const i64 lses_ = area(std::max(width_, kLongestRun));
  const i64 deltas_ = area(std::max(width_, kLongestRun));
  const i64 tile_positions_ = area(width_);  // a query's position, or a key's number
  const i64 run_positions_ = area(kLongestRun);
  const i64 row_ = area(pitch_);
  const i64 lane_heads_ = area(options_.mod.empty() ? 0 : width_);
  const i64 factors_ = area(operation_.mod().slope() ? kLongestRun * width_ : 0);

 private:
  i64 area(i64 count);
  void multiply(Routine& routine, const Values& areas, const Value& rows, const Value& terms,
                i64 row_step, i64 term_step,
                const std::function<Value(const Pointer&, const Value&, const Value&)>& result);
  Value zero_if_finite(Routine& routine, i64 run, i64 size, const Value& count) const;
  Value may_hide(const Tile& tile, bool of_keys, const Value& count) const;
};

}  // namespace maskforge::cpu
