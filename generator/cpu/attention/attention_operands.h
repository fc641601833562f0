// How an attention kernel finds its rows, its blocks, and its causal and window masking. Whatever
// it reads from the caller's integers is clamped, so that no value leads outside the operands.
#pragma once

#include "generator/cpu/ir/module.h"
#include "problem/ops/attention.h"

namespace maskforge::cpu {

// Adds the stored blocks of all masks, or of their transposes, unless each call brings its own.
void add_block_tables(Module& module, const Attention& operation, bool is_transposed);

// The queries or the keys of one sequence.
struct Side {
  Value start;   // the first token
  Value length;  // of the sequence
  Value extent;  // with its padding
};

// One sequence of a call.
class Sequence {
 public:
  Sequence(Routine& routine, const Attention& operation, const Value& index);

  const Side& queries() const { return queries_; }
  const Side& keys() const { return keys_; }
  const Value& index() const { return index_; }
  Value position(const Value& query) const { return query + shift_; }

  Pointer row(Attention::Buffer tensor, Scalar element, const Value& head,
              const Value& token) const;
  Pointer statistic(Attention::Buffer buffer, Scalar element, const Value& head,
                    const Value& query) const;
  Value has(Attention::Buffer buffer) const;

  // Whether a query at some position from `first` to `last` sees some key of a range. With vectors,
  // each range has one member.
  Value shows(const Value& first, const Value& last, const Value& first_key,
              const Value& last_key) const;

  // False only if all of those queries see all of those keys.
  Value may_hide(const Value& first, const Value& last, const Value& first_key,
                 const Value& last_key) const;

  // Calls visit(first, count, is_partial) for the runs of up to `step` keys in the stored blocks of
  // a block row, or if `is_transposed`, of queries in those of a block column. Keys without a page
  // are left out.
  using Visit =
      std::function<void(const Value& first, const Value& count, const Value& is_partial)>;
  void for_each_run(bool is_transposed, const Value& head, const Value& block, i64 step,
                    const Visit& visit) const;

 private:
  Side side(Attention::Buffer lengths, Attention::Scalar maximum, Attention::Scalar tokens) const;
  Pointer own_integer(Attention::Buffer buffer) const;
  // Where a token lies. The padding ahead of a start counts as the last.
  Value place(const Side& side, const Value& token) const;
  Value page_of(const Value& key) const;

  Routine& routine_;
  const Attention& operation_;
  Value index_;
  Value is_packed_;
  Side queries_;
  Side keys_;
  Value shift_;
};

}  // namespace maskforge::cpu
