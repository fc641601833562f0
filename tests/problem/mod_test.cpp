#include "problem/ops/mod/mod.h"

#include <cmath>

#include "problem/reference/mod_evaluator.h"
#include "support/attention.h"
#include "support/catch.h"

namespace maskforge::test {

TEST_CASE("a mod's canonical text reads as itself, and ignores how it was written", "[mods]") {
  for (const std::string_view text : sample_mods())
    CHECK(Mod(Mod(text).text()).text() == Mod(text).text());
  CHECK(Mod("unused = t0_f32(q);\n d = sub(q, k); mask = gt(d, 0);").text() ==
        Mod("mask=lt(0,sub(q,k))").text());
  CHECK(Mod("score = score; mask = true").text().empty());
}

TEST_CASE("what is no mod is refused", "[mods]") {
  std::string deep = "score = ";
  for (int i = 0; i < 10000; ++i) deep += "neg(";
  for (const std::string& text : std::vector<std::string>{
           "score", "score =", "score = add(q)", "score = sin(q)", "score = q k", "score = nan",
           "mask = lt(score, 0)", "sink = k", "score = t8_f32(q)", "score = t0_f8(q)",
           "score = t0_f32(score)", "score = add(t0_f32(q), t0_f32(q, k))", "score = n0_bool",
           "score = and(score, 1)", "score = 1; } //", "score = t0_f32(q, q, q, q, q)", deep}) {
    CAPTURE(text.substr(0, 50));
    CHECK_THROWS_AS(Mod(text), InputError);
  }
}

TEST_CASE("a mod's slope is the derivative of its score", "[mods]") {
  const Mod mod(GENERATE("score = mul(3, tanh(div(score, 3)))",
                         "score = div(q, add(exp(score), 1))",
                         "score = sub(sqrt(abs(score)), log2(add(mul(score, score), 1)))",
                         "score = add(floor(score), log(max(score, 0.5)))"));
  ModEvaluator evaluate(mod, DType::f64, {}, {});
  for (const double score : {-2.3, -0.4, 0.7, 1.9}) {
    const auto at = [&](double step) { return evaluate({.q = 5}, score + step); };
    CHECK(std::abs(at(0).slope - (at(1e-6).score - at(-1e-6).score) / 2e-6) < 1e-7);
  }
}

}  // namespace maskforge::test
