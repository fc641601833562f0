// Runs the tables of attention_decode, query by query.

#include "simulator/attention/walk.h"

namespace maskforge::test {
namespace attention {
namespace {

class Decoder : public Walk {
 public:
  using Walk::Walk;

  void run_decode() {
    expect(
        kernel_.grid(0) * kStripRows >= i64{c_.heads} * c_.queries && kernel_.grid(1) == c_.splits,
        "a row for each query of each head, in each split");
    for_each_query([&](i64 head, i64 query) {
      const bool joins = c_.splits == 1 || c_.clustered;
      Mean whole{zeros()};
      for (int split = 0; split < c_.splits; ++split) {
        const Mean mean = decode(head, query, {split, c_.splits});
        if (!joins) leave(lse_index(head, query), split, mean);
        whole.include(mean.lse, mean.values);
      }
      if (joins) finish(0, head, query, whole);
    });
  }

  void run_join() {
    for_each_query(
        [&](i64 head, i64 query) { finish(0, head, query, joined(lse_index(head, query))); });
  }

 private:
  template <class Action>
  void for_each_query(Action action) {
    for (i64 sequence = 0; sequence < kernel_.grid(2); ++sequence) {
      enter(sequence);
      for (i64 i = 0; i < i64{c_.heads} * queries_.capacity; ++i)
        action(i % c_.heads, i / c_.heads);
    }
  }

  Mean decode(i64 head, i64 query, Share share) const {
    const i64 position = query + keys_.length - queries_.length - c_.first_position;
    Mean mean = before_keys(head, query, share);
    const Row q = read("q", head, query);
    expect(c_.page_size % c_.chunk == 0, "a chunk lies in one page");
    for (const Pair pair : pairs(head / c_.packed_heads() * c_.packed_heads(),
                                 std::clamp<i64>(position, 0, c_.own_tokens - 1), 0,
                                 queries_.length - 1, query, share, 0)) {
      const int key = pair.token;
      const i32 page = integers(
          "page_table")[sequence_ * kernel_.number("page_table_pitch") + key / c_.page_size];
      if (page < 0 || page >= kernel_.number("pages")) continue;
      const auto of_key = [&](const char* name) {
        const int token = key % c_.page_size;
        return read(name, page, head / c_.group(), 0, keys_.length - key + token, token);
      };
      mean.include(modified(head, query, key, dot(q, of_key("k")), pair.is_partial).score,
                   of_key("v"));
    }
    return mean;
  }
};

}  // namespace

void join_decoded(const SimulatedKernel& kernel) { Decoder(kernel).run_join(); }

}  // namespace attention

void interpret_attention_decode(const SimulatedKernel& kernel) {
  attention::Decoder(kernel).run_decode();
}

}  // namespace maskforge::test
