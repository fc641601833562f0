#include "generator/cpu/linear/quantized.h"

#include <limits>

#include "generator/cpu/linear/linear_parts.h"
#include "problem/weights/quantized.h"

namespace maskforge::cpu {
namespace {

constexpr int kChunk = 8;

Value load_e4m3(const LinearProblem& problem, const Pointer& from, int count, int lanes) {
  const CpuArchitecture& architecture = cpu_architecture(problem.target.arch);
  return from_e4m3(load_first(from, count, lanes, architecture), architecture);
}

Pointer array_at(Routine& f, i64 offset, Scalar element) {
  return {(f.buffer(Linear::kW, Scalar::i8) + offset).address, element};
}

// One row of a subblock.
struct SubblockRow {
  Value block, row, col;  // the last two within the block
  i64 cols;
  Pointer to;
};

void dequantize_fp8(Routine& f, const LinearProblem& problem, const SubblockRow& at) {
  const Shape block = problem.mask.block();
  const int lanes = elements_of(problem).lanes();
  const i64 scales = quantized_layout(problem.operation).scales_offset();
  const Value scale = (array_at(f, scales, Scalar::f32) + at.block).broadcast(lanes);
  const Pointer codes =
      array_at(f, 0, Scalar::i8) + ((at.block * block.rows + at.row) * block.cols + at.col);
  const auto copy = [&](const Value& col, int count) {
    (at.to + col).store(resize(load_e4m3(problem, codes + col, count, lanes) * scale, count));
  };
  const i64 whole = at.cols / lanes * lanes;
  const i64 looped = whole > 4 * lanes ? whole : 0;
  f.loop(0, looped, lanes, [&](const Value& col) { copy(col, lanes); });
  for (i64 col = looped; col < at.cols; col += lanes)
    copy(col, static_cast<int>(std::min<i64>(lanes, at.cols - col)));
}

// A chunk's codes, in the order of their columns.
Value load_codes(Routine& f, Quantization kind, const Value& chunk) {
  if (kind == Quantization::int8)
    return cast("zext", (array_at(f, 0, Scalar::i8) + chunk * kChunk).load(kChunk), Scalar::i32);
  const Value shifts(f, {Scalar::i32, kChunk},
                     "<i32 0, i32 16, i32 4, i32 20, i32 8, i32 24, i32 12, i32 28>");
  return (array_at(f, 0, Scalar::i32) + chunk).broadcast(kChunk) >> shifts & 15;
}

void dequantize_integers(Routine& f, const LinearProblem& problem, const SubblockRow& at) {
  const LinearParameters& options = problem.options();
  const QuantizedLayout layout = quantized_layout(problem.operation);
  const Elements elements = elements_of(problem);
  const Shape block = problem.mask.block();
  const i64 height = layout.strip_rows();
  const Value strip = at.block * (block.rows / height) + at.row / height;
  const Value place = at.row % 8 * (height / 8) + at.row % height / 8;
  const auto index_of = [&](const Value& col, i64 run) {
    return (strip * (block.cols / run) + col / run) * height + place;
  };
  const Value first_chunk = index_of(at.col, kChunk);
  const i64 sharing = std::gcd(layout.group(), at.cols);  // columns that surely share a scale
  for (i64 first = 0; first < at.cols; first += sharing) {
    const Value group = index_of(at.col + first, layout.group());
    const Value scale =
        repeat(elements.load(array_at(f, layout.scales_offset(), elements.stored()) + group, 1), 1,
               kChunk);
    Value zero = code_count(options.quantization) / 2;
    if (options.zero_points) {
      const Pointer zeros =
          array_at(f, layout.zero_points_offset(scale_bytes(options)), Scalar::i8);
      zero = repeat(cast("zext", (zeros + group).load(1), Scalar::i32), 1, kChunk);
    }
    for (i64 col = first; col < first + sharing; col += kChunk) {
      const Value codes = load_codes(f, options.quantization, first_chunk + col / kChunk * height);
      (at.to + col).store(elements.rounded(cast("sitofp", codes - zero, Scalar::f32) * scale));
    }
  }
}

}  // namespace

void dequantize_subblock(Routine& f, const LinearProblem& problem, const Strips& strips,
                         const Strips::Strip& strip, const Value& index, const Pointer& to) {
  const i64 subblocks = problem.mask.block().cols / strips.subblock();
  const Value block = index / subblocks;
  const Value col = index % subblocks * strips.subblock();
  const Value first = strip.part * strips.height();
  f.loop(0, strip.height, 1, [&](const Value& row) {
    const SubblockRow at{block, first + row, col, strips.subblock(), to + row * strips.subblock()};
    if (problem.is_integer()) {
      dequantize_integers(f, problem, at);
    } else {
      dequantize_fp8(f, problem, at);
    }
  });
}

Value load_fp8_inputs(Routine& f, const LinearProblem& problem, const Value& token,
                      const Value& col, int count, int lanes) {
  const Pointer codes =
      f.buffer(Linear::kX, Scalar::i8) + (token * f.scalar(Linear::kXStride) + col);
  const Pointer scale = f.buffer(Linear::kXScales, Scalar::f32) +
                        (col / Linear::kFp8Group * f.scalar(Linear::kXScalesStride) + token);
  return load_e4m3(problem, codes, count, lanes) * scale.broadcast(lanes);
}

void store_fp8_outputs(Routine& f, const LinearProblem& problem, const Pointer& outputs,
                       const Value& token, const Value& row, const Value& count) {
  const int lanes = elements_of(problem).lanes();
  const Type vector{Scalar::f32, lanes};
  Value largest =
      f.loop(0, count, lanes, {f.constant(vector, 0)}, [&](const Value& at, const Values& so_far) {
        const Value y = select(first_lanes(count - at, vector), (outputs + at).load(lanes), 0);
        return Values{max(max(y, 0 - y), so_far[0])};
      })[0];
  for (int apart = lanes / 2; apart > 0; apart /= 2)
    largest =
        max(largest, shuffle(largest, largest, lanes, [&](int lane) { return lane ^ apart; }));
  const Value minimum = double{std::numeric_limits<float>::min()};
  const Value scale = select(equal(largest, 0), 1.0, max(largest / kLargestE4m3, minimum));
  const Pointer scales = f.buffer(Linear::kYScales, Scalar::f32) +
                         (row / Linear::kFp8Group * f.scalar(Linear::kYScalesStride) + token);
  scales.store(slice(scale, 0, 1));
  const Pointer y = f.buffer(Linear::kY, Scalar::i8) + (token * f.scalar(Linear::kYStride) + row);
  f.loop_by_vectors(count, lanes, [&](const Value& at, int width) {
    (y + at).store(to_e4m3((outputs + at).load(width) / slice(scale, 0, width)));
  });
}

}  // namespace maskforge::cpu
