// Norms and RoPE against values that were worked out by hand, and what their layers refuse.
#include "maskforge/library.h"
#include "support/catch.h"
#include "support/scratch.h"

namespace maskforge::test {
namespace {

using Floats = std::vector<float>;

bool is_close(const Floats& got, const Floats& wanted) {
  return std::ranges::equal(got, wanted, [](float a, float b) { return std::abs(a - b) < 1e-5F; });
}

// Its product leaves two tokens as they are.
struct Identity {
  Identity(i64 size, LinearOptions options)
      : layer(request(size, std::move(options))), y(2 * size), normed(2 * size) {
    Floats values(size * size);
    for (i64 i = 0; i < size; ++i) values[i * size + i] = 1;
    weights = layer.pack({values.data(), DType::f32, {size, size}});
  }

  LinearLayer request(i64 size, LinearOptions options) const {
    options.dtype = DType::f32;
    options.batches = {2};
    return Library({.database = scratch / "kernels.db", .device = "cpu"})
        .linear(Mask({size, size}, {size, size}, {0, 1}, {0}), options);
  }

  const Floats& run(const Floats& x, const NormOperands& norm, const RopeOperands& rope = {},
                    const float* residual = nullptr) {
    layer.run({.x = x.data(),
               .weights = weights,
               .residual = residual,
               .y = y.data(),
               .batch = 2,
               .norm = norm,
               .rope = rope},
              layer.make_workspace(2));
    return y;
  }

  Scratch scratch;
  LinearLayer layer;
  Weights weights;
  Floats y;
  Floats normed;
};

}  // namespace

TEST_CASE("an RMSNorm divides each token by the root of its mean square and epsilon", "[cpu]") {
  Identity identity(4, {.norm = Norm::rms});
  const Floats x{1, -1, 1, -1, 1, 5, 5, 1};
  const Floats weight{2, 4, 8, 16};
  const NormOperands norm{.weight = weight.data(), .epsilon = 3, .normed = identity.normed.data()};
  CHECK(is_close(identity.run(x, norm), {1, -2, 4, -8, 0.5, 5, 10, 4}));
  CHECK(identity.normed == identity.y);

  const auto with = [&](auto field, auto value) {
    NormOperands changed = norm;
    changed.*field = value;
    return identity.run(x, changed);
  };
  CHECK_REFUSED(with(&NormOperands::epsilon, std::nullopt), "a norm needs its epsilon");
  CHECK_REFUSED(with(&NormOperands::epsilon, 0.0), "epsilon is 0");
  CHECK_REFUSED(with(&NormOperands::weight, nullptr), "norm_weight is null");
  CHECK_REFUSED(with(&NormOperands::normed, nullptr), "normed is null");
  CHECK_REFUSED(with(&NormOperands::normed, identity.y.data()), "overlap");
  CHECK_REFUSED(with(&NormOperands::bias, weight.data()), "needs a layer with the norm 'layer'");
  CHECK_REFUSED(identity.run(x, norm, {.cos = x.data()}), "needs a layer with rope_heads");
}

TEST_CASE("a LayerNorm after the product sees the residual", "[cpu]") {
  Identity identity(4, {.residual = true, .norm = Norm::layer, .norm_after = true});
  const Floats residual{2, 0, 2, 0, 9, 9, 9, 9};
  const Floats weight{2, 4, 8, 16};
  const Floats bias{10, 20, 30, 40};
  const NormOperands norm{.weight = weight.data(), .bias = bias.data(), .epsilon = 3};
  CHECK(is_close(identity.run({1, 1, 1, 1, 1, -1, 5, -5}, norm, {}, residual.data()),
                 {11, 18, 34, 32, 10.5, 19, 40, 20}));
}

TEST_CASE("a deferred norm gives what the whole one gives", "[cpu]") {
  constexpr i64 kSize = 40;  // with a short last group
  const Norm kind = GENERATE(Norm::rms, Norm::layer);
  Floats x(2 * kSize);
  Floats weight(kSize);
  Floats bias(kSize);
  for (i64 i = 0; i < 2 * kSize; ++i) x[i] = static_cast<float>(i * i % 13) - 2;
  for (i64 i = 0; i < kSize; ++i) {
    weight[i] = static_cast<float>(i % 3) - 0.5F;
    bias[i] = kind == Norm::layer ? static_cast<float>(i % 4) : 0;
  }
  Identity whole(kSize, {.norm = kind});
  whole.run(x, {.weight = weight.data(),
                .bias = kind == Norm::layer ? bias.data() : nullptr,
                .epsilon = 0.5,
                .normed = whole.normed.data()});

  Identity first(kSize, {.next_norm = kind});
  Identity second(kSize, {.bias = true, .norm = kind, .norm_deferred = true});
  Floats weighted(2 * kSize);
  Floats statistics(2 * statistics_of(kind, kSize));
  const auto write = [&](const DeferredOperands& deferred) {
    first.layer.run({.x = x.data(),
                     .weights = first.weights,
                     .y = first.y.data(),
                     .batch = 2,
                     .deferred = deferred},
                    first.layer.make_workspace(2));
  };
  bias.insert(bias.end(), weight.begin(), weight.end());  // W is the identity
  const auto read = [&](const NormOperands& norm, const float* given) {
    second.layer.run({.x = weighted.data(),
                      .weights = second.weights,
                      .bias = bias.data(),
                      .y = second.y.data(),
                      .batch = 2,
                      .norm = norm,
                      .deferred = {.x_statistics = given}},
                     second.layer.make_workspace(2));
  };
  write({weight.data(), weighted.data(), statistics.data()});
  read({.epsilon = 0.5}, statistics.data());
  CHECK(first.y == x);
  CHECK(is_close(second.y, whole.y));

  CHECK_REFUSED(write({weight.data(), weighted.data()}), "y_statistics is null");
  CHECK_REFUSED(write({weight.data(), x.data(), statistics.data()}), "overlap");
  CHECK_REFUSED(write({weight.data(), first.y.data(), statistics.data()}), "overlap");
  CHECK_REFUSED(read({.epsilon = 0.5}, nullptr), "x_statistics is null");
  CHECK_REFUSED(read({.weight = weight.data(), .epsilon = 0.5}, statistics.data()),
                "a norm that is not deferred");
  CHECK_REFUSED(Identity(4, {.norm = Norm::layer, .norm_deferred = true}), "needs a bias");
  CHECK_REFUSED(Identity(4, {.norm_deferred = true}), "norm_deferred needs a norm");
}

TEST_CASE("RoPE rotates Q and K, and each token's K and V go to its slot", "[cpu]") {
  Identity identity(6, {.rope_heads = 1, .rope_key_heads = 1});
  const Floats x{1, 2, 3, 4, 5, 6, 6, 5, 4, 3, 2, 1};
  const Floats cos{2, 3, 0, 0};
  const Floats sin{5, 7, 1, 1};
  std::array<i32, 2> slots{1, -1};
  Floats keys(4);
  Floats values(4);
  const RopeOperands rope{.cos = cos.data(),
                          .sin = sin.data(),
                          .slots = slots.data(),
                          .key_cache = keys.data(),
                          .value_cache = values.data(),
                          .cache_slots = 2};
  CHECK(identity.run(x, {}, rope) == Floats{-8, 13, -14, 33, 5, 6, -5, 6, -3, 4, 2, 1});
  CHECK(keys == Floats{0, 0, -14, 33});
  CHECK(values == Floats{0, 0, 5, 6});

  slots = {0, 2};
  CHECK_REFUSED(identity.run(x, {}, rope), "got the slot 2, but the cache has 2");
  CHECK(keys == Floats{0, 0, -14, 33});
  RopeOperands changed = rope;
  changed.value_cache = keys.data();
  CHECK_REFUSED(identity.run(x, {}, changed), "overlap");
  changed.cache_slots = 0;
  CHECK_REFUSED(identity.run(x, {}, changed), "needs cache_slots");
}

TEST_CASE("heads that do not divide the outputs are refused", "[cpu]") {
  CHECK_REFUSED(Identity(6, {.rope_heads = 2, .rope_key_heads = 1}), "not 2 + 2 x 1 heads");
  CHECK_REFUSED(Identity(6, {.rope_heads = 1}), "both rope_heads and rope_key_heads");
  CHECK_REFUSED(Identity(6, {.norm_after = true}), "norm_after needs a norm");
}

}  // namespace maskforge::test
