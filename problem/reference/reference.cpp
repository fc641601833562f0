#include "problem/reference/reference.h"

#include <algorithm>
#include <cmath>
#include <thread>

#include "base/dtype.h"

namespace maskforge {

double last_place(DType dtype) {
  return 2 * unit_roundoff(dtype == DType::f64 ? dtype : DType::f32);
}

void share_out(i64 count, i64 cost, const std::function<void(i64, i64)>& work) {
  constexpr i64 kCostPerThread = 1 << 20;
  const i64 wanted = cost / kCostPerThread;
  if (wanted < 2) return work(0, count);
  const i64 threads = std::clamp<i64>(std::thread::hardware_concurrency(), 1, wanted);
  std::vector<std::jthread> others;
  for (i64 i = 1; i < threads; ++i)
    others.emplace_back(work, count * i / threads, count * (i + 1) / threads);
  work(0, count / threads);
}

// Each run of elements has a generator of its own, so that threads change nothing.
Bytes random_elements(DType dtype, i64 count, double scale, Random& seeds) {
  constexpr i64 kRun = 1 << 16;
  Bytes bytes(count * size_of(dtype));
  const u64 seed = seeds.next();
  share_out(ceil_div(count, kRun), count, [&](i64 begin, i64 end) {
    for (i64 run = begin; run < end; ++run) {
      Random random(Random(seed + run).next());
      for (i64 i = run * kRun; i < std::min(count, (run + 1) * kRun); ++i) {
        store_element(dtype, bytes.data(), i, scale * random.symmetric());
      }
    }
  });
  return bytes;
}

// Roundings in a sum of n terms grow like sqrt(n). Each may be a whole unit in the last place, as
// tensor cores truncate. The constant term covers the addend and the activation's approximations.
// For tf32, each factor may first lose its last 13 bits.
double accumulator_error(const SumOfProducts& sum) {
  const double roundings = std::sqrt(static_cast<double>(sum.terms)) + 8;
  return roundings * last_place(sum.result) * (sum.magnitude + std::abs(sum.addend)) +
         (sum.tf32 ? 0x1p-9 * sum.magnitude : 0);
}

// The result is rounded once to its type.
double error_bound(const SumOfProducts& sum, double result, double slope) {
  const DType dtype = sum.result;
  const double before_rounding =
      slope * accumulator_error(sum) + last_place(dtype) * std::abs(result);
  return before_rounding + unit_roundoff(dtype) * (std::abs(result) + before_rounding) +
         underflow_error(dtype);
}

}  // namespace maskforge
