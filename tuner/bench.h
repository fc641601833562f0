#pragma once

#include "problem/operation.h"
#include "runtime/device.h"

namespace maskforge {

// The tuner's own buffers for one problem, on which candidates are checked and timed.
class Bench {
 public:
  Bench(const Device& device, const Problem& problem, TestCase test);
  Bench(const Device& device, const Problem& problem)
      : Bench(device, problem, problem.operation->test_case(problem.batch)) {}

  // Runs once on poisoned outputs between guard bytes, and describes what is wrong, if anything.
  // `staging` is host memory that is grown as needed.
  struct Staging {
    Memory memory;
    i64 bytes = 0;
  };
  std::optional<std::string> find_error(const Plan& plan, const Executable& executable,
                                        Staging& staging);

  // The launches rotate through more memory than the caches hold, as a model's layers do. On a CPU
  // only the weights do, if there are any: a layer's input has just been written.
  std::unique_ptr<Replay> record(const Plan& plan, const Executable& executable);

 private:
  // Copies of one operand, with space for a guard before and after each.
  struct Copies {
    int buffer = 0;
    Memory memory;
    i64 bytes = 0;
    i64 count = 0;

    std::uint8_t* at(i64 set) const;
  };

  Copies allocate(int buffer, i64 bytes, i64 count) const;
  Copies upload(const TestInput& input, i64 count) const;
  void poison(const Copies& copies) const;
  Call call(const Plan& plan, i64 set);
  i64 sets_for(double bytes) const;

  const Device& device_;
  TestCase test_;
  bool only_weights_rotate_;
  i64 sets_;           // of the other operands
  i64 next_call_ = 0;  // of a CPU, in any replay
  std::vector<Copies> inputs_;
  std::vector<Copies> outputs_;
  std::map<Layout, Copies> weights_;
  Copies workspace_;
};

}  // namespace maskforge
