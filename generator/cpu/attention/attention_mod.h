// A mod as LLVM IR. A value that is the same in all lanes has only one.
#pragma once

#include "generator/cpu/ir/module.h"
#include "problem/ops/attention.h"
#include "problem/target.h"

namespace maskforge::cpu {

class ModWriter {
 public:
  // `variables` are vectors in the order of Mod::Op: five of i32, and then the score. Those that
  // the results do not need may be anything.
  ModWriter(Routine& routine, const Attention& operation, const CpuArchitecture& architecture,
            Values variables);

  // Writes what the node needs, and spreads it over so many lanes.
  Value result(int node, int lanes);

 private:
  Scalar scalar(Mod::Type type) const;
  Value compute(const Mod::Node& node);
  Value word(int index) const;
  Value load(const Mod::Node& node, const Values& indices, int lanes) const;

  Routine& routine_;
  const Mod& mod_;
  const CpuArchitecture& architecture_;
  Scalar real_;
  Values variables_;
  std::map<int, Value> values_;
};

// Of an i64, which may be a literal: an i32 in a vector of one lane.
Value mod_variable(Routine& routine, const Value& number);

}  // namespace maskforge::cpu
