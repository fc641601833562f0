// An operation is all that the runtime, the tuner and the cache know of a computation.
#pragma once

#include <array>
#include <memory>

#include "problem/operands.h"
#include "problem/test_case.h"
#include "problem/weights/layout.h"

namespace maskforge {

struct Target;

class Operation {
 public:
  virtual ~Operation() = default;

  virtual std::string name() const = 0;
  // Canonical JSON: sorted keys, no spaces, and defaults left out, so that adding a parameter
  // leaves the keys of stored winners as they are.
  virtual std::string parameters() const = 0;
  virtual std::vector<Mask> masks() const = 0;

  // Whether a loaded plan must be able to take the tables of another mask's. All else in the two
  // plans is then equal, and on a GPU so are the tables' lengths.
  virtual bool is_live() const { return false; }

  // Whether its launches will be chained, and so are timed that way.
  virtual bool is_chained() const { return false; }

  // The weight layouts that are tuned, each of which gets its own winner.
  virtual std::vector<Layout> layouts() const = 0;
  // Whether the layout holds the whole matrix, or has been filled up to nearly that.
  virtual bool is_dense(Layout layout) const { return layout == Layout::dense; }
  // A hash that changes with the way in which weights are packed for the layout.
  virtual std::string weight_format(Layout /*layout*/) const { return ""; }

  // Refuses, and names the limit, if the target has no kernels for this.
  virtual void check_target(const Target& /*target*/) const {}

  virtual std::vector<Operand> operands() const = 0;
  // Checks a caller's operands, and fills in defaults. Returns whether there is anything to do.
  virtual bool check_call(Call& call, const OperandChecks& check) const = 0;
  // Of an unchecked call, the scalars that decide the workspace.
  virtual Call sizes(const Call& call) const;
  virtual i64 batch_of(const Call& call) const { return call.scalars[0]; }
  // What the host does before a launch on the CPU, whose operands it can read.
  virtual void prepare_on_host(const Call& /*call*/) const {}

  // Inputs, and the result of a reference that shares no code with the kernels.
  virtual TestCase test_case(i64 batch) const = 0;
  // Whether making that takes many times the operands' memory for a while.
  virtual bool has_large_reference() const { return false; }

  // The least that any kernel must compute and move.
  virtual double flop(i64 batch) const = 0;
  virtual double bytes(i64 batch) const = 0;
};

// The inverse of name(), parameters() and masks().
std::shared_ptr<const Operation> make_operation(std::string_view name, std::string_view parameters,
                                                const std::vector<Mask>& masks);

// For handing an operation to another process.
Bytes encode_operation(const Operation& operation);
std::shared_ptr<const Operation> decode_operation(ByteView bytes);

// One tuning point of an operation.
struct Problem {
  std::shared_ptr<const Operation> operation;
  i64 batch = 1;
};

// Each batch rounded up to a power of two, ascending and without repeats.
std::vector<i64> buckets(std::span<const i64> batches);

}  // namespace maskforge
