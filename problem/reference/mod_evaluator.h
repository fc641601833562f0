// Computes a mod for one score, for references and for the plans' interpreter.
#pragma once

#include "problem/ops/mod/mod.h"

namespace maskforge {

class ModEvaluator {
 public:
  struct Place {
    i64 b, h, q, k, row;
  };
  struct Result {
    double score;
    double slope;
    bool is_shown;
    double sink;
    double error;  // how far a kernel's score and slope may be from these
  };

  // Reals are rounded as in the kernels for that type. The spans must outlive it.
  ModEvaluator(const Mod& mod, DType dtype, std::span<const void* const> tensors,
               std::span<const i64> words);

  Result operator()(const Place& place, double score);

 private:
  struct Value {
    i64 whole = 0;
    double real = 0;
  };

  Value compute(const Mod::Node& node) const;
  Value load(const Mod::Node& node) const;

  const Mod& mod_;
  bool is_wide_;
  double relative_error_;
  std::span<const void* const> tensors_;
  std::span<const i64> words_;
  std::vector<int> order_;
  std::vector<Value> values_;
};

}  // namespace maskforge
