#include "generator/cuda/attention/mask_parts.h"

#include "support/catch.h"

namespace maskforge::test {

TEST_CASE("common masks need no work for each score", "[generator][attention][mods]") {
  using kernels::Role;
  const auto [text, role, terms, edges, is_in_bits] =
      GENERATE(table<std::string, Role, std::size_t, std::size_t, bool>({
          {"and(ge(q, k), eq(t0_i64(q), t0_i64(k)))", Role::output, 1, 1, true},
          {"and(ge(q, k), eq(t0_i64(q), t0_i64(k)))", Role::key_gradient, 1, 1, true},
          {"or(lt(sub(q, k), n0_i32), lt(k, t0_i64(b)))", Role::output, 0, 2, true},
          {"t0_bool(b, k)", Role::output, 1, 0, true},
          {"t0_bool(b, k)", Role::key_gradient, 0, 0, true},
          {"t0_bool(row, k)", Role::output, 0, 0, false},
          {"eq(t0_f32(q), t0_f32(k))", Role::output, 0, 0, false},
          {"and(eq(floordiv(q, 9), floordiv(k, 9)), eq(mod(sub(q, k), 2), 0))", Role::output, 1, 0,
           false},
      }));
  const MaskParts parts(Mod("mask = " + text), role, false);
  INFO(text);
  CHECK(parts.terms.size() == terms);
  CHECK(parts.edges.size() == edges);
  CHECK(parts.is_in_bits == is_in_bits);
}

}  // namespace maskforge::test
