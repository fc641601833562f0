#pragma once

#include <map>

#include "generator/cpu/ir/ir.h"
#include "generator/family.h"

namespace maskforge::cpu {

// One kernel in the making: its functions, its tables and the recipes for its arguments.
class Module {
 public:
  Module(const Config& config, Binding binding) : plan_{.config = config}, binding_(binding) {}

  // A function of the kernel, with access to the launch's operands.
  class Routine : public Function {
   public:
    Pointer buffer(int slot, Scalar element);
    Value scalar(int slot);
    Pointer table(const std::string& name);
    Pointer scratch(i64 offset, Scalar element);
    void call(std::string_view routine, Values arguments);

   private:
    friend Module;
    explicit Routine(Module& module) : Function(module.declarations_), module_(module) {}
    Value argument(const std::string& name, const Argument& recipe, Scalar type);

    Module& module_;
  };

  // Entries take 16 bits where `limit`, which none of them exceeds, allows.
  void add_table(const std::string& name, std::span<const u32> entries, i64 limit);
  // Returns the offset of so many more bytes in each thread's scratch memory.
  i64 add_scratch(i64 bytes);

  // Its parameters are i64. Routines are not inlined, so that each has all registers to itself.
  using Body = std::function<void(Routine& routine, const Values& parameters)>;
  void define(const std::string& name, const std::vector<std::string>& parameters,
              const Body& body);

  // `entry` is the kernel itself. Its parameters are the task and the number of tasks, which the
  // knobs of vary_threads() decide.
  Plan finish(const Body& entry) &&;

 private:
  struct Table {
    Scalar element;
    std::optional<int> live;  // its index in the plan, unless it is baked
  };

  struct Definition {
    std::string head;
    std::string body;
  };

  std::string load_arguments();

  Plan plan_;
  Binding binding_;
  KernelLaunch launch_;
  // In the order of their names. That of their first uses depends on the C++ compiler.
  std::map<std::string, std::pair<Argument, Type>> arguments_;
  std::map<std::string, Table> tables_;
  i64 scratch_bytes_ = 0;
  std::set<std::string> declarations_;
  std::vector<Definition> functions_;
  std::string constants_;
};

using Routine = Module::Routine;

}  // namespace maskforge::cpu
