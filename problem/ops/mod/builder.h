// Makes the nodes of a mod, with PyTorch's promotion of types. Equal nodes are made once.
#pragma once

#include <map>

#include "problem/ops/mod/mod.h"

namespace maskforge {

class ModBuilder {
 public:
  explicit ModBuilder(std::vector<Mod::Node>& nodes) : nodes_(nodes) {}

  int add(Mod::Node node);
  int boolean(bool value);
  int integer(i64 value);
  int real(double value);
  int cast(int node, Mod::Type to);
  // Any function of the language. Most are made of a few primitive ones.
  int call(std::string_view name, const std::vector<int>& operands);

  // By the score, in forward mode.
  int derivative(int node);

 private:
  Mod::Type type(int node) const { return nodes_[node].type; }
  int make(Mod::Op op, std::vector<int> operands);
  std::optional<int> unary(std::string_view name, int a);
  std::optional<int> binary(std::string_view name, int a, int b);
  int times(int a, int b);

  std::vector<Mod::Node>& nodes_;
  std::map<Mod::Node, int> known_;
  std::map<int, int> derivatives_;
};

}  // namespace maskforge
