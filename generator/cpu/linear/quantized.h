// Reading a quantized layer's operands in the accumulators' type.
#pragma once

#include "generator/cpu/linear/strips.h"

namespace maskforge::cpu {

// Writes the weights of a strip's subblock to `to`, row after row.
void dequantize_subblock(Routine& f, const LinearProblem& problem, const Strips& strips,
                         const Strips::Strip& strip, const Value& index, const Pointer& to);

// `count` of a token's FP8 inputs, which share a scale, filled up with zeros to `lanes`.
Value load_fp8_inputs(Routine& f, const LinearProblem& problem, const Value& token,
                      const Value& col, int count, int lanes);

// Writes a token's outputs from `row`, a multiple of 128, as FP8 with one scale. Whole vectors are
// read from `outputs`.
void store_fp8_outputs(Routine& f, const LinearProblem& problem, const Pointer& outputs,
                       const Value& token, const Value& row, const Value& count);

}  // namespace maskforge::cpu
